"""A reader gives the rows of the version that it listed, or says that the file has changed."""

import os
import pickle
import shutil
import socket
import time

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs

import tpuinput
from tests.samples import ids_in, one_feature, written
from tests.storage.versions import CHANGES, FIRST, OTHER, WRITERS, content, in_place, keeping_times
from tpuinput import BatchError, read
from tpuinput._analysis.runners import pieces
from tpuinput._order.corpus import Corpus
from tpuinput._sources.names import Fields
from tpuinput._storage import pins
from tpuinput._storage.listing import list_files

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")
ROWS = 160
CHANGED = "rows has changed since it was listed"


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return one_feature(tmp_path_factory.mktemp("config"), size=4_000_000)


@pytest.fixture
def as_if_large(monkeypatch):
    """The digest then covers only the first and last bytes, which both versions share."""
    monkeypatch.setattr(pins, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(pins, "_END_BYTES", 1)


def ids_until_refused(batches):
    """Reads the batches only at the end, so that a later change to them would show."""
    kept = []
    with pytest.raises(BatchError, match=CHANGED) as caught:
        kept.extend(batches)
    assert caught.value.row is None and "damaged" not in str(caught.value)
    return [int(x) for one in kept for x in one["features"]["x"].values]


def changing(batches, change, after=1):
    for step, batch in enumerate(batches, 1):
        yield batch
        if step == after:
            change()


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("format", WRITERS)
def test_a_change_in_mid_epoch(tmp_path, config, small_blocks, as_if_large, format, how):
    (change, share), path = CHANGES[how], written(tmp_path, content(format, FIRST, ROWS), "rows")
    new = content(format, OTHER, int(ROWS * share))
    if format == "csv gzip":  # Arrow reads so much of it at once.
        path.write_bytes(content(format, FIRST, 20_000))
    reader = read(config, path, per_host_batch_size=4, num_threads=1)
    ids = ids_until_refused(changing(reader, lambda: change(path, new)))
    assert ids == list(range(FIRST, FIRST + len(ids))) and ids


@pytest.mark.parametrize(
    ("format", "how"),
    [
        ("arrow", "renamed"),
        ("npz", "renamed"),
        ("arrow", "rewritten"),
        ("arrow", "smaller"),
        ("csv", "renamed"),
        ("parquet", "renamed"),
    ],
)
def test_a_change_under_a_shuffle_of_500_000_rows(tmp_path, config, format, how):
    (change, share), rows = CHANGES[how], 500_000
    path = written(tmp_path, content(format, FIRST, rows), "rows")
    new = content(format, OTHER, int(rows * share))
    reader = read(config, path, per_host_batch_size=4096, shuffle=True, shuffle_buffer_size=8192)
    ids = np.array(ids_until_refused(changing(reader, lambda: change(path, new))))
    assert len(np.unique(ids)) == len(ids) and ((ids >= FIRST) & (ids < FIRST + rows)).all()


@pytest.mark.parametrize("format", ["arrow", "csv", "tfrecord"])
def test_a_change_is_not_skipped_as_bad_rows(tmp_path, small_blocks, format):
    config = one_feature(tmp_path, data="on_bad_row='skip'\nmax_bad_rows=1", size=4_000_000)
    path = written(tmp_path, old := content(format, FIRST, ROWS), "rows")
    reader = read(config, path, per_host_batch_size=4, num_threads=1)
    ids_until_refused(changing(reader, lambda: in_place(path, old[::-1])))
    assert reader.bad_rows == 0


def test_feed_refuses_a_file_that_was_cut(tmp_path, config, small_blocks):
    path = written(tmp_path, content("arrow", FIRST, 4000), "rows")
    with tpuinput.feed(config, path, config.plan("v5e-4"), shuffle=False, num_threads=1) as batches:
        ids_until_refused(changing(batches, lambda: os.truncate(path, 0)))


@pytest.mark.parametrize("command", ["profile", "prepare"])
def test_an_offline_command_refuses_a_file_rewritten_under_it(
    tmp_path, config, small_blocks, monkeypatch, command
):
    path, pick = written(tmp_path, content("arrow", FIRST, ROWS), "rows"), Fields.pick
    new = content("arrow", OTHER, ROWS)
    last = tmp_path / "out" if command == "prepare" else config.plan()
    monkeypatch.setattr(Fields, "pick", lambda *rows: in_place(path, new) or pick(*rows))
    with pytest.raises(BatchError, match=CHANGED):
        getattr(tpuinput, command)(config, path, last)
    assert os.listdir(tmp_path) == ["rows"]


def _link_and_unlink(path):
    os.link(path, path.with_name("other"))
    path.with_name("other").unlink()


HARMLESS = {
    "a hard link": lambda path: os.link(path, path.with_name("other")),
    "chmod": lambda path: path.chmod(0o400),
    "a copy": lambda path: shutil.copy2(path, path.with_name("other")),
    "a file beside it": lambda path: path.with_name("other").touch(),
}
# A large file's status cannot tell these from a write whose time was put back.
DOUBTFUL = {
    "the same mode": lambda path: path.chmod(path.stat().st_mode),
    "a passing link": _link_and_unlink,
}


@pytest.mark.parametrize("how", HARMLESS | DOUBTFUL)
def test_what_leaves_the_bytes_alone_is_no_change(tmp_path, config, small_blocks, request, how):
    if how in HARMLESS:
        request.getfixturevalue("as_if_large")
    path = written(tmp_path, content("arrow", FIRST, ROWS), "rows")
    reader = read(config, path, per_host_batch_size=4, num_threads=1)
    ids = ids_in(changing(reader, lambda: (HARMLESS | DOUBTFUL)[how](path)))
    assert ids == list(range(FIRST, FIRST + ROWS))


def test_a_shard_of_any_size_is_known_by_its_checksums(tmp_path, config, small_blocks, monkeypatch):
    monkeypatch.setattr(pins, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(pins, "_END_BYTES", 34)
    path = written(tmp_path, content("csv", FIRST, ROWS))
    tpuinput.prepare(config, path, out := tmp_path / "out", tpu="v5e-4")
    (shard,) = (out / "data").iterdir()
    reader = read(out / "config.toml", shard, per_host_batch_size=4, num_threads=1)
    assert len(set(ids_in(changing(reader, lambda: _link_and_unlink(shard))))) == ROWS


def test_a_chmod_does_not_hide_a_write(tmp_path, config, small_blocks):
    path = written(tmp_path, content("csv", FIRST, ROWS), "rows")
    reader = read(config, path, per_host_batch_size=4)
    keeping_times(in_place)(path, content("csv", OTHER, ROWS))
    path.chmod(0o400)
    assert ids_until_refused(reader) == []


def test_a_write_in_the_tick_of_the_listing_is_seen(tmp_path, monkeypatch, as_if_large):
    """This disk may have finer times, so they are rounded down to a clock of 50 ms."""
    tick, status = 50_000_000, pins._status

    def coarse(path):
        one = status(path)
        return one._replace(modified_ns=1, changed_ns=one.changed_ns // tick * tick + 1)

    monkeypatch.setattr(pins, "_status", coarse)
    monkeypatch.setattr(pins, "_TICK", tick + 10_000_000)
    time.sleep((tick * 1.2 - time.time_ns() % tick) / 1e9)
    pin = pins.LocalPin(str(path := written(tmp_path, "x\n1\n")), 4, 1)
    in_place(path, b"x\n2\n")
    assert pin.change()


def test_a_new_reader_does_not_get_the_old_counts(tmp_path, config, as_if_large):
    path = written(tmp_path, "x\n1\n2\n")
    assert read(config, path, per_host_batch_size=1).num_rows == 2
    keeping_times(in_place)(path, b"x\n123\n")
    assert read(config, path, per_host_batch_size=1).num_rows == 1


@pytest.mark.parametrize("machine", ["this", "another"])
def test_a_worker_reads_the_listed_version(tmp_path, config, monkeypatch, as_if_large, machine):
    path = written(tmp_path, content("parquet", FIRST, ROWS), "rows")
    (sent,) = map(pickle.dumps, pieces.pieces_of(Corpus(config, path)))
    if machine == "another":  # There the same file has another inode.
        monkeypatch.setattr(socket, "gethostname", lambda: "worker")
        os.replace(shutil.copy2(path, tmp_path / "copy"), path)

    def work():
        return [x for one in pickle.loads(sent).blocks(config) for x in one.load()["x"].to_pylist()]

    assert work() == list(range(FIRST, FIRST + ROWS))
    (in_place if machine == "another" else keeping_times(in_place))(
        path, content("parquet", OTHER, ROWS)
    )
    with pytest.raises(BatchError, match=CHANGED):
        work()


def test_a_file_that_became_a_pipe_is_not_opened(tmp_path):
    (file,) = list_files(path := written(tmp_path, "x\n1\n", "rows"), None, None)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(BatchError, match=CHANGED):
        file.sample(4)


def test_a_store_with_no_times_is_pinned_by_content(config, small_ranges, tmp_path):
    store, path = MemoryFileSystem(), f"{tmp_path}/rows"
    store.pipe(path, content("csv", FIRST, 100 * ROWS))
    system = fs.PyFileSystem(fs.FSSpecHandler(store))
    reader = read(config, path, per_host_batch_size=4, filesystem=system, num_threads=1)
    ids_until_refused(changing(reader, lambda: store.pipe(path, content("csv", OTHER, 100 * ROWS))))
