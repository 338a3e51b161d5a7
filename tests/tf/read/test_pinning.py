"""TensorFlow ops give the records that were listed, or say that the file has changed."""

import gzip

import pytest
import tensorflow as tf

from tests import tf_devices  # noqa: F401
from tests.samples import example, one_feature, tfrecord, written
from tests.storage.versions import CHANGES, FIRST, OTHER, content, in_place, keeping_times
from tpuinput import BatchError
from tpuinput._order.corpus import Corpus
from tpuinput._sources import blocks
from tpuinput.tf import read_dataset
from tpuinput.tf._read import pinning
from tpuinput.tf._read.pinning import PinnedRecords, RecordFile

ROWS = 1000
RECORDS = [example(x=[FIRST + row]) for row in range(ROWS)]
CHANGED = "rows has changed since it was listed"


@pytest.fixture(autouse=True)
def small_reads(monkeypatch):
    monkeypatch.setattr(pinning, "_BUFFER_BYTES", 512)
    monkeypatch.setattr(blocks, "PIECE_BYTES", 3000)


def runs_of(path, *spans, codec=""):
    corpus = Corpus(one_feature(path.parent), path)
    records = PinnedRecords(corpus, [RecordFile(str(path), codec)])
    rows = [records.span(0, corpus.index(0).seek_points, *span) for span in spans]
    table = tuple(tf.constant(column, tf.int64) for column in zip(*rows, strict=True))
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return tf.data.Dataset.from_tensor_slices(table).flat_map(records.read).with_options(options)


def records_in(runs):
    return [record for run, _, _ in runs for record in run.numpy()]


def before_the_error(runs):
    kept = []
    with pytest.raises(tf.errors.InvalidArgumentError, match=CHANGED):
        kept.extend(runs)
    return records_in(kept)


@pytest.mark.parametrize(("codec", "most_runs"), [("", 2**20), ("GZIP", 2**20), ("", 2)])
def test_spans_give_their_records_and_numbers(tmp_path, monkeypatch, codec, most_runs):
    monkeypatch.setattr(pinning, "_MOST_RUNS", most_runs)
    stored, spans = tfrecord(RECORDS), [(700, 1000), (0, 1), (255, 513), (256, 512)]
    path = written(tmp_path, gzip.compress(stored) if codec else stored, "rows")
    runs, rows = list(runs_of(path, *spans, codec=codec)), [n for x in spans for n in range(*x)]
    assert records_in(runs) == [RECORDS[row] for row in rows]
    assert [number - 1 for _, _, numbers in runs for number in numbers.numpy()] == rows


def test_every_change_between_two_spans(tmp_path):
    path = written(tmp_path, old := tfrecord(RECORDS), "rows")
    dataset = runs_of(path, (0, 256), (300, ROWS))
    for how, (change, share) in CHANGES.items():
        path.write_bytes(old)
        first = records_in([next(runs := iter(dataset))])
        change(path, content("tfrecord", OTHER, int(ROWS * share)))
        if how == "appended to":
            assert first + records_in(runs) == RECORDS[:256] + RECORDS[300:]
        else:
            assert before_the_error(runs) == [], how

    # One record alone, and then records that have moved, while the file is open.
    for other in (example(x=[OTHER]), example(x=[1])):
        path.write_bytes(old)
        next(runs := iter(dataset))
        keeping_times(in_place)(path, tfrecord([*RECORDS[:800], other, *RECORDS[801:]]))
        assert before_the_error(runs) == RECORDS[300:768]


def test_it_needs_no_python_and_a_checkpoint_stays_pinned(tmp_path):
    path = written(tmp_path, tfrecord(RECORDS), "rows")
    dataset = runs_of(path, (0, ROWS))
    assert b"PyFunc" not in dataset._as_serialized_graph().numpy()
    next(runs := iter(dataset))
    saved = (checkpoint := tf.train.Checkpoint(runs=runs)).write(tmp_path / "saved")
    checkpoint.read(saved)
    assert records_in(runs) == RECORDS[256:]
    in_place(path, content("tfrecord", OTHER, ROWS))
    checkpoint.read(saved)
    assert before_the_error(runs) == []


def test_a_damaged_record_is_not_taken_for_a_change(tmp_path):
    stored = bytearray(tfrecord(RECORDS))
    stored[-6] ^= 1
    with pytest.raises(BatchError, match="record 1000 fails its checksum"):
        runs_of(written(tmp_path, bytes(stored), "rows"), (0, ROWS))


def test_read_dataset_refuses_a_file_replaced_between_epochs(tmp_path):
    path, config = written(tmp_path, tfrecord(RECORDS), "rows"), one_feature(tmp_path, size=2**22)
    dataset = read_dataset(config, path, per_host_batch_size=500, allow_python=False)
    ids = [x for batch in dataset for x in batch["features"]["x"].values.numpy()]
    assert ids == list(range(FIRST, FIRST + ROWS))
    CHANGES["renamed, times kept"][0](path, content("tfrecord", OTHER, ROWS))
    assert before_the_error(dataset) == []
