"""A prepared log with histories: its size, its spread, and what a reader holds and refuses."""

import gc
import shutil

import numpy as np
import pyarrow as pa
import pytest

import tpuinput
from tests.parse.histories import logs
from tpuinput import BatchError, CapacityError, SpecError, prepare
from tpuinput._analysis.prepared import log_shards
from tpuinput._parse.histories import store_files
from tpuinput._parse.histories.cutting import EventStore

pytestmark = pytest.mark.filterwarnings("ignore:.*have no match in")
PLAIN = """
global_batch_size = 256
tpu = "v5e-4"
data = { time = "at", time_unit = "s" }
tables.ids = { vocabulary_size = 1_000_000, dim = 8 }
features.user.table = "ids"
features.item.table = "ids"
"""
HISTORY = """
histories.seen = { by = "user", length = 8 }
features.past = { table = "ids", column = "seen.item", sequence = true }
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """It is sorted by user, and user 0 has a tenth of the events."""
    folder, random = tmp_path_factory.mktemp("large"), np.random.default_rng(0)
    users = np.append(np.zeros(20_000, int), np.repeat(np.arange(1, 901), 200))
    items, times = random.integers(10**6, size=(2, len(users)))
    for name, text in (("plain", PLAIN), ("ready", PLAIN + HISTORY)):
        (folder / "job.toml").write_text(text)
        log = pa.table({"user": users, "item": items, "at": times})
        prepare(folder / "job.toml", log, folder / name, shards=128)
    return folder


def test_histories_take_less_room_than_the_rows(large):
    plain, ready = (
        sum(file.stat().st_size for file in (large / name).rglob("*.arrow"))
        for name in ("plain", "ready")
    )
    assert plain < ready < 2 * plain


def test_a_reader_holds_few_stores_and_reads_each_about_once(large, monkeypatch):
    monkeypatch.setattr(store_files, "_KEPT_BYTES", 0)
    decoded, loads, most, users = store_files.decoded, [], 0, []
    monkeypatch.setattr(
        store_files, "decoded", lambda *x, **how: loads.append(x) or decoded(*x, **how)
    )
    job = large / "ready/config.toml", large / "ready/data"
    order = {"shuffle": True, "shuffle_buffer_size": 1024, "num_threads": 1}
    for step, batch in enumerate(tpuinput.read(*job, per_host_batch_size=256, **order)):
        users.append(np.bincount(batch["features"]["user"].values))
        if step % 200 == 100:
            most = max(most, sum(type(one) is EventStore for one in gc.get_objects()))
    assert 16 < most < 64
    assert len(loads) < 150
    assert np.median([np.count_nonzero(counts) for counts in users]) > 100
    assert np.mean([counts[0] > 0 for counts in users]) > 0.5
    assert max(counts[0] for counts in users) < 128


@pytest.fixture
def ready(tmp_path):
    config, log = logs.write_config(tmp_path), logs.random_log(0)
    prepare(config, pa.Table.from_pylist(log), tmp_path / "ready", tpu="v5e-4", shards=2)
    return tmp_path / "ready"


def rows_in(folder, data=None):
    config = tpuinput.load_config(folder / "config.toml")
    return logs.found_in(
        config, tpuinput.read(config, data or folder / "data", per_host_batch_size=64)
    )


def test_a_copy_of_data_is_whole(ready, tmp_path):
    copy = shutil.move(ready / "data", tmp_path / "elsewhere")
    assert rows_in(ready, copy) == logs.expected(logs.random_log(0))


def test_a_store_that_is_missing_damaged_or_anothers_is_refused(ready):
    first, second = (ready / "data/_events").iterdir()
    content = first.read_bytes()
    for wrong in (content[:-9], content[:99] + b"\xff" + content[100:], second.read_bytes(), b""):
        first.write_bytes(wrong)
        with pytest.raises(BatchError, match=f"_events/{first.name} is truncated or damaged"):
            rows_in(ready)
    first.unlink()
    with pytest.raises(SpecError, match=f"_events/{first.name} is missing.*Copy all"):
        rows_in(ready)


def test_renamed_rows_and_an_edited_history_are_refused(ready):
    next((ready / "data").glob("part-*")).rename(ready / "data/rows.arrow")
    with pytest.raises(BatchError, match=r"rows\.arrow does not have the name"):
        rows_in(ready)
    text = (ready / "config.toml").read_text()
    (ready / "config.toml").write_text(text.replace("\nlength = 3", "\nlength = 2", 1))
    with pytest.raises(SpecError, match="fixed by tpuinput prepare"):
        tpuinput.load_config(ready / "config.toml")


def test_what_prepare_cannot_do_with_histories(ready, tmp_path, monkeypatch):
    config, log = tmp_path / "job.toml", pa.Table.from_pylist(logs.random_log(0))
    with pytest.raises(SpecError, match="--framework=jax"):
        prepare(config, log, tmp_path / "out", format="tfrecord")
    with pytest.raises(SpecError, match="Prepare the raw files"):
        prepare(ready / "config.toml", ready / "data", tmp_path / "out")
    monkeypatch.setattr(log_shards, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(CapacityError, match="list it under missing"):
        prepare(config, log, tmp_path / "out")
    config.write_text(config.read_text().replace('["user", "shop"]', '"shop"'))
    with pytest.raises(SpecError, match="one column of by in common"):
        prepare(config, log, tmp_path / "out")
    assert not list(tmp_path.glob("*out*"))
    loaded = tpuinput.load_config(config)
    assert len(logs.found_in(loaded, tpuinput.read(loaded, log, per_host_batch_size=64))) == 150


def test_profile_on_beam_takes_a_prepared_log_only(ready, tmp_path):
    config = tpuinput.load_config(ready / "config.toml")
    job = config, ready / "data", config.plan()
    found = [tpuinput.profile(*job, runner=one).results for one in (None, "FnApiRunner")]
    seen = [row["seen"] for row in logs.expected(logs.random_log(0)).values()]
    assert [one["features"]["seen"]["ids"] for one in found] == [sum(map(len, seen))] * 2
    raw, files = (
        tpuinput.load_config(tmp_path / "job.toml"),
        logs.write_log(tmp_path, logs.random_log(0)),
    )
    with pytest.raises(SpecError, match="tpuinput prepare"):
        tpuinput.profile(raw, files, raw.plan(), runner="FnApiRunner")
