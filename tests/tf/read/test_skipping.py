"""`on_bad_row = "skip"` in `read_dataset`, against `read`."""

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests.feed.test_bad_rows import FAULTS, JOB, SKIP, good_row, planted, stored
from tests.samples import config_of, example, one_feature, tfrecord, written
from tpuinput import BatchError
from tpuinput.tf import parse, read_dataset

pytestmark = pytest.mark.filterwarnings("ignore:Skipped a bad row")


def in_ops(config, path, **options):
    return read_dataset(config, path, per_host_batch_size=8, allow_python=False, **options)


def test_ops_give_the_batches_of_read(tmp_path, capfd):
    faults = dict(zip(range(0, 100, 3), (cells for cells, _ in FAULTS.values()), strict=False))
    faults[42] = {"w": []}  # At the end of a batch, no weight follows.
    path = stored(tmp_path, "tfrecord", [good_row(n) | faults.get(n, {}) for n in range(43)])
    config = config_of(tmp_path, f"{JOB}{SKIP}\nmax_bad_rows = 0.5")
    skipped = []
    plain = tpuinput.read(config, path, per_host_batch_size=8)
    for found, expected in zip(in_ops(config, path), plain, strict=True):
        (ids, weights), features = found.pop("features"), expected.pop("features")
        assert {k: x.to_list() for k, x in ids.items()} == {
            k: x.tolist() for k, x in features.items()
        }
        np.testing.assert_equal(weights["h"].values.numpy(), features["h"].weights)
        np.testing.assert_equal(tf.nest.map_structure(np.asarray, found), expected)
        skipped += expected["skipped"].tolist()
    assert np.flatnonzero(skipped).tolist() == list(faults)
    shown = [line for line in capfd.readouterr().err.splitlines() if "Skipped a bad row" in line]
    assert len(shown) == 5 and "label is missing" in shown[0] and "negative" in shown[4]
    assert all(f"record {3 * n + 1}," in line for n, line in enumerate(shown))


def test_the_limit_holds_through_a_checkpoint_and_in_a_copy_of_the_graph(tmp_path):
    config = one_feature(tmp_path, "parse = 'int64_bytes'", f"{SKIP}\nmax_bad_rows = 0.1")
    cells = [b"short" if n in (0, 1, 2, 15, 35) else n.to_bytes(8, "little") for n in range(40)]
    dataset = in_ops(config, written(tmp_path, tfrecord(example(x=[x]) for x in cells)))
    batches = iter(dataset)
    assert next(batches)["features"]["x"].to_list() == [[], [], [], [3], [4], [5], [6], [7]]
    saved = tf.train.Checkpoint(batches=batches).save(tmp_path / "saved")
    tf.train.Checkpoint(batches=(batches := iter(dataset))).restore(saved)
    graph = tf.raw_ops.DatasetFromGraph(graph_def=dataset._as_serialized_graph())
    copy = iter(tf.data.experimental.from_variant(graph, dataset.element_spec).skip(1))
    for rest in (batches, copy):
        assert [int(np.sum(next(rest)["skipped"])) for _ in range(3)] == [1, 0, 0]
        with pytest.raises(
            tf.errors.InvalidArgumentError, match=r"5 so far.*4 of the 40.*record 1,"
        ):
            next(rest)


def test_python_skips_the_records_that_stop_the_ops(tmp_path):
    config = config_of(tmp_path, JOB + SKIP)
    path = stored(tmp_path, "tfrecord", planted(tfrecord([b"\xff\xff"]), [3]))
    (batch,) = read_dataset(config, path, per_host_batch_size=40)
    assert (
        np.flatnonzero(batch["skipped"]).tolist() == np.flatnonzero(~batch["mask"]).tolist() == [3]
    )
    with pytest.raises(BatchError, match=r"record 4 .* cannot skip"):
        in_ops(config, path)


def test_the_error_names_the_setting(tmp_path):
    path = written(tmp_path, tfrecord(example(x=[x]) for x in (1, 1234)))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"record 2.* 1235 rows.*on_bad_row"):
        list(in_ops(one_feature(tmp_path), path))


def test_a_question_and_a_request_stay_errors(tmp_path):
    config = one_feature(tmp_path, "parse = 'hash'", SKIP)
    path = written(tmp_path, tfrecord(example(x=[x]) for x in [b"a"] * 5 + [b"260.0"]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="hash_floats"):
        list(in_ops(config, path))
    with pytest.raises(tf.errors.InvalidArgumentError, match="formula"):
        parse(config)({"x": ['="7"']})
