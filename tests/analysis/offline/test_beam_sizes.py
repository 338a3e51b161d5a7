"""The sizes of jobs and elements, as Beam encodes them, against Dataflow's limits."""

import zlib
from functools import partial

import apache_beam as beam
import numpy as np
import pytest

import tpuinput
from tests.analysis.offline.clusters import before_the_shuffle, on_beam, watch_jobs
from tests.analysis.offline.logs import one_table
from tpuinput._analysis.runners import exchange
from tpuinput._analysis.runners.beam import BeamRunner

# From "Quotas and limits" in Dataflow's documentation. An element may have 2 GB in a batch job.
JOB, KEY, STREAMING_ELEMENT = 10_000_000, 1_500_000, 80_000_000
SEEN = []  # The sizes of each element of a shuffle, and of its key.


def measured(element):
    coder = beam.coders.FastPrimitivesCoder()
    SEEN.append((len(coder.encode(element)), len(coder.encode(element[0]))))
    return element


@pytest.fixture
def elements(monkeypatch):
    before_the_shuffle(monkeypatch, beam.Map(measured))
    SEEN.clear()
    return SEEN


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def checksum(held, task):
    return zlib.crc32(task, len(held))


@pytest.mark.parametrize("groups", [20, pytest.param(None, marks=pytest.mark.large)])
def test_a_job_is_no_larger_for_more_tasks_or_a_larger_function(monkeypatch, groups):
    if groups:
        monkeypatch.setattr(exchange, "MOST_GROUPS", groups)
    jobs, runner = watch_jobs(monkeypatch), BeamRunner("FnApiRunner", [])
    held, data = noise(2**20), noise(150 * 100_000, seed=1)
    tasks = [data[at : at + 150] for at in range(0, len(data), 150)]
    assert len(data) > JOB
    assert list(runner.map(partial(checksum, b""), [b""])) == [0]
    assert list(runner.map(partial(checksum, held), tasks)) == [checksum(held, x) for x in tasks]
    assert len(jobs[1]) < len(jobs[0]) + 200 < JOB / 100


def one_part(size):
    return [(0, noise(size))]


def checksums(key, parts):
    return sorted(map(zlib.crc32, parts))


def test_a_large_part_is_no_large_element(elements):
    sizes = [10, STREAMING_ELEMENT + 1]
    (found,) = BeamRunner("FnApiRunner", []).shuffle(one_part, sizes, checksums)
    assert found == sorted(zlib.crc32(noise(size)) for size in sizes)
    assert len(elements) == 2
    assert max(elements)[0] < 1000


def test_the_largest_part_that_is_an_element_fits(elements):
    size = exchange.MOST_PART_BYTES - 100
    list(BeamRunner("FnApiRunner", []).shuffle(one_part, [size], checksums))
    assert size < elements[0][0] < STREAMING_ELEMENT


@pytest.mark.large
def test_a_large_vocabulary_fits(tmp_path, monkeypatch, elements):
    config, log, count = one_table(tmp_path), tmp_path / "log.csv", 2_000_000
    words = noise(16 * count).hex("\n", 16)
    log.write_text(f"x\n{words}\n")
    jobs = watch_jobs(monkeypatch)
    tpuinput.build_vocabularies(config, log, **on_beam())
    assert set((tmp_path / "t.txt").read_text().split()) == set(words.split())
    found = tpuinput.prepare(config, log, tmp_path / "out", global_batch_size=2**14, **on_beam())
    assert found["rows"] == count
    assert max(map(len, jobs)) < JOB / 100
    assert max(element for element, _ in elements) < STREAMING_ELEMENT
    assert max(key for _, key in elements) < KEY
