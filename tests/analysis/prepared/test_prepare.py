"""`prepare`: the same rows, shuffled, in a folder that is whole or absent."""

import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import tpuinput
from tests.analysis import simulation
from tests.analysis.offline.logs import shop_rows, write_shop
from tpuinput import BatchError, SpecError, prepare

ROWS = shop_rows(4001)
NO_LIMITS = "v5e-4"  # It has no SparseCores. Fitting limits is most of the time of a small run.


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    files = write_shop(tmp_path_factory.mktemp("shop"), ROWS, files=3)
    tpuinput.build_vocabularies(*files)
    return files


def rows_by_request(config, files):
    found, features = {}, tpuinput.load_config(config).features
    for batch in tpuinput.read(config, files, per_host_batch_size=1000):
        ids = tpuinput.to_ids(features, batch["features"])
        seen = ids["item"]["seen"]
        columns = [one.tolist() for one in (ids["user"], ids["town"], ids["item"]["now"], seen)]
        columns.append([part.tolist() for part in np.split(seen.weights, seen.offsets[1:-1])])
        columns += [batch[key].tolist() for key in ("dense", "label", "sample_weight")]
        for row in np.flatnonzero(batch["mask"]):
            name = batch["keep"]["request"][row]
            name = name.decode() if isinstance(name, bytes) else name
            assert name not in found
            found[name] = [column[row] for column in columns]
    return found


@pytest.fixture(scope="module")
def raw_rows(shop):
    return rows_by_request(*shop)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("format", ["arrow", "parquet", "tfrecord"])
def test_holds_the_same_rows_shuffled_in_even_shards(shop, raw_rows, tmp_path, format):
    found = prepare(*shop, out := tmp_path / "out", format=format, shards=7)
    assert (found["rows"], found["shards"]) == (4001, 7)
    assert sorted(os.listdir(out)) == ["config.toml", "data", "limits.json", "vocabularies"]
    assert rows_by_request(out / "config.toml", out / "data") == raw_rows
    for shard in (out / "data").iterdir():
        (batch,) = tpuinput.read(out / "config.toml", shard, per_host_batch_size=572)
        numbers = [int(name[1:]) for name in batch["keep"]["request"][batch["mask"]]]
        assert len(numbers) in (571, 572)
        assert abs(np.corrcoef(numbers, range(len(numbers)))[0, 1]) < 0.2
        assert 0.4 < np.mean(np.array(numbers) > 2000) < 0.6  # The log is sorted by label.


def test_only_the_seed_decides_the_bytes(shop, tmp_path):
    for name, seed, threads in [("a", 0, 1), ("b", 0, 5), ("c", 1, 1)]:
        prepare(*shop, tmp_path / name, seed=seed, shards=3, num_threads=threads, tpu=NO_LIMITS)
    a, b, c = (contents(tmp_path / name / "data") for name in "abc")
    assert a == b != c


def test_its_limits_hold_in_every_order(tmp_path):
    config, log = simulation.synthetic_log(tmp_path, 30_000)
    prepare(config, log, out := tmp_path / "out", tpu="v5p-16", shards=4)
    config = tpuinput.load_config(out / "config.toml")
    plan = tpuinput.load_limits(config.plan(), out / "limits.json")
    assert all(finding.ok and not finding.warning for finding in tpuinput.check(plan, "v5p-16"))
    needs = simulation.needs_of_run(config, out / "data", plan, simulation.every_order(plan, 6))
    simulation.assert_hold(plan, needs)


def test_tensorflow_reads_its_records_with_no_python(shop, tmp_path):
    import tpuinput.tf
    from tests import tf_devices  # noqa: F401

    prepare(*shop, out := tmp_path / "out", format="tfrecord", shards=2, tpu=NO_LIMITS)
    arguments = out / "config.toml", out / "data"
    dataset = tpuinput.tf.read_dataset(*arguments, per_host_batch_size=4001, allow_python=False)
    (theirs,) = dataset
    (ours,) = tpuinput.read(*arguments, per_host_batch_size=4001)
    assert (
        theirs["features"][0]["item"]["seen"].to_list() == ours["features"]["item"]["seen"].tolist()
    )
    np.testing.assert_array_equal(theirs["dense"], ours["dense"])


def test_a_bad_row_names_its_line_and_leaves_nothing(shop, tmp_path):
    rows = [*ROWS[:50], ROWS[50] | {"weight": -1.0}]
    log = write_shop(tmp_path, rows)[1]
    with pytest.raises(BatchError, match=r"0\.csv, line 52"):
        prepare(shop[0], log, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["config.toml", "log"]


def test_a_folder_with_anything_in_it_is_kept(shop, tmp_path):
    (tmp_path / "mine").write_text("x")
    with pytest.raises(SpecError, match="not an empty folder"):
        prepare(*shop, tmp_path)
    assert os.listdir(tmp_path) == ["mine"]


def test_a_full_disk_is_an_error_and_leaves_nothing(shop, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "tpuinput", "prepare", *shop, "--out", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "cannot be written" in done.stderr
    assert "Traceback" not in done.stderr and not os.listdir(tmp_path)


def test_a_run_killed_at_its_last_step_leaves_no_folder_and_can_be_run_again(shop, tmp_path):
    code = (
        "import os, sys, tpuinput\n"
        "move = os.replace\n"
        "os.replace = lambda a, b: os.kill(os.getpid(), 9) if os.path.isdir(a) else move(a, b)\n"
        "tpuinput.prepare(*sys.argv[1:])"
    )
    done = subprocess.run([sys.executable, "-c", code, *shop, out := tmp_path / "out"])
    assert done.returncode == -signal.SIGKILL
    assert [name.startswith("_out.unfinished-") for name in os.listdir(tmp_path)] == [True]
    assert prepare(*shop, out, tpu=NO_LIMITS)["rows"] == 4001
