"""Reads TFRecord files with TensorFlow ops, and checks that they have not changed since listing.

No op tells a file's time or generation, and the graph may run on a machine with no Python. So the
graph carries a hash of each run of records, and hands out a run only if it has that hash. The
pass that makes the hashes also checks that each feature keeps one spelling, which no op can see.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import farmhash
import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._config.columns import needed_columns, position_in
from tpuinput._order.corpus import Corpus
from tpuinput._order.sharing import JointCounting
from tpuinput._order.workers import thread_pool
from tpuinput._parse.chunks import Chunk
from tpuinput._sources import _decoders, blocks
from tpuinput._sources.names import plain_name
from tpuinput._sources.tfrecord import TfrecordSource
from tpuinput._storage.files import File, cached_by_file
from tpuinput.tf._assertions import MessagePart, plain_python, require

RUN_RECORDS = 256  # At least. Hashing and numbering them one by one would take longer than reading.
_MOST_RUNS = 2**20  # Each adds 4 bytes to the graph.
_HASHES = 2**31 - 1
_BUFFER_BYTES = 2**20  # For each open file.
_CHANGED = " has changed since it was listed: the records from "
_UNREAD = " cannot be read. (Or the storage failed: the log has the reason.)"
_ADVICE = " Leave the files as they are while they are read, and write new rows to new files."


class RecordFile(NamedTuple):
    """A file as TensorFlow opens it."""

    path: str
    codec: str


class PinnedRecords:
    """The records of a corpus, whose files TensorFlow knows as `stored`.

    With `joint`, all hosts make it together, and each hashes its share of the files.
    """

    def __init__(
        self, corpus: Corpus, stored: Sequence[RecordFile], joint: JointCounting | None = None
    ) -> None:
        counts = list(map(corpus.count, range(len(stored))))
        self._size = size = RUN_RECORDS << (sum(counts) // (RUN_RECORDS * _MOST_RUNS)).bit_length()
        needed = needed_columns(corpus.config)
        columns = frozenset({*needed, *(position_in(name)[0] for name in needed)})

        def of_file(number: int) -> Array:
            hashes, spellings = _scan(corpus.files[number], stored[number].codec, size, columns)
            if not spellings <= columns:
                _refuse_respelling(corpus, number, spellings)
            return hashes

        if joint:
            hashes = joint.map(of_file, range(len(stored)), corpus.files_at_once)
        else:
            with thread_pool(corpus.files_at_once) as pool:
                hashes = list(pool.map(of_file, range(len(stored))))
        self._hashes = tf.constant(np.concatenate(hashes, dtype=np.int32))
        self._first_runs = tf.constant(offsets_of(list(map(len, hashes))))
        self._counts = tf.constant(counts, tf.int64)
        self._paths = tf.constant([one.path for one in stored], tf.string)
        self._codecs = tf.constant([one.codec for one in stored], tf.string)

    def span(self, file: int, seek_points: Array, start: int, stop: int) -> tuple[int, ...]:
        """Returns the five arguments of `read` for these records of a file."""
        (first, byte, _), _ = blocks.seek_points_around(seek_points, self.run_start(start), stop)
        return file, byte, first, start, stop

    def run_start(self, record: int | tf.Tensor) -> int | tf.Tensor:
        """Returns the first record of the run that holds this one, where reading must begin."""
        return record // self._size * self._size

    @plain_python
    def read(
        self, file: tf.Tensor, byte: tf.Tensor, first: tf.Tensor, start: tf.Tensor, stop: tf.Tensor
    ) -> tf.data.Dataset:
        """Yields runs of records, with each record's file and its number from 1."""
        size, path = self._size, self._paths[file]
        begin, end = start // size, -(-stop // size)
        stored = tf.raw_ops.TFRecordDatasetV2(
            filenames=path,
            compression_type=self._codecs[file],
            buffer_size=_BUFFER_BYTES,
            byte_offsets=byte,
        )
        records = tf.data.experimental.from_variant(stored, tf.TensorSpec([], tf.string))
        records = records.skip(begin * size - first).take(self._counts[file] - begin * size)

        @plain_python
        def checked(number: tf.Tensor, run: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            found = tf.strings.to_hash_bucket_fast(tf.strings.reduce_join(run), _HASHES)
            listed = tf.cast(self._hashes[self._first_runs[file] + number], tf.int64)
            row, is_read = number * size, tf.size(run) > 0

            def message() -> list[MessagePart]:
                how = tf.where(is_read, " are different.", _UNREAD)
                return [path, _CHANGED, row + 1, " on", how, _ADVICE]

            with tf.control_dependencies([require(is_read & (found == listed), message)]):
                wanted = tf.identity(run)[tf.maximum(start - row, 0) : stop - row]
            numbers = tf.maximum(start, row) + 1 + tf.range(tf.size(wanted, tf.int64))
            return wanted, tf.fill(tf.shape(wanted), file), numbers

        runs = _empty_on_failure(records.batch(size))
        return tf.data.Dataset.zip(tf.data.Dataset.range(begin, end), runs).map(checked)


def _empty_on_failure(runs: tf.data.Dataset) -> tf.data.Dataset:
    """Gives an empty run in place of an error or the end, since TensorFlow's would blame the data.

    `ignore_errors` alone would try a missing file for ever. So an empty run follows each try, and
    takes the place of one that fails.
    """
    empty = tf.data.Dataset.from_tensors(tf.zeros([0], tf.string)).repeat()
    both, turns = [runs.concatenate(empty), empty], tf.data.Dataset.range(2).repeat()
    tries = tf.data.Dataset.choose_from_datasets(both, turns)
    return tries.ignore_errors(log_warning=True).shard(2, 0)


def _refuse_respelling(corpus: Corpus, number: int, spellings: frozenset[str]) -> None:
    """Raises the error of `read` if a feature changes its spelling within the file.

    TensorFlow's parser would silently give an empty list for the records that spell it differently.
    """
    source = corpus.source(number)
    assert isinstance(source, TfrecordSource)
    if spellings.difference(source.stored_names.values()):
        for block in source.blocks(0, sys.maxsize):
            Chunk(corpus.config, block)


@cached_by_file
def _scan(
    file: File, codec: str, size: int, columns: frozenset[str]
) -> tuple[Array, frozenset[str]]:
    """Returns a hash of each `size` records, and the ways in which they spell these columns."""
    hashes, pending, count = [], b"", 0
    wanted, spellings = set(map(plain_name, columns)), set[str]()
    for data, offsets in _messages(file, codec):
        keys = _decoders.parse_examples(data, offsets, [])[1]
        names = (key.decode(errors="replace") for key in keys)
        spellings.update(name for name in names if plain_name(name) in wanted)
        cuts = offsets[size - count % size :: size].tolist()
        for start, stop in zip([0, *cuts], cuts, strict=False):
            hashes.append(farmhash.fingerprint64(pending + data[start:stop].tobytes()))
            pending = b""
        pending += data[cuts[-1] if cuts else 0 :].tobytes()
        count += len(offsets) - 1
    hashes += [farmhash.fingerprint64(pending)] * bool(count % size)
    return (np.array(hashes, np.uint64) % _HASHES).astype(np.int32), frozenset(spellings)


def _messages(file: File, codec: str) -> Iterator[tuple[Array, Array]]:
    """The file has been counted, so its records are known to be whole."""
    pending, count = b"", 0
    for piece in file.pieces("gzip" if codec else None, blocks.PIECE_BYTES):
        stored = np.frombuffer(pending := pending + piece, np.uint8)
        frames, _, _ = _decoders.find_records(stored, blocks.MAX_ROW_BYTES)
        data, offsets = _decoders.open_records(stored, frames)
        count, pending = count + len(offsets) - 1, pending[frames[-1] :]
        if len(offsets) < len(frames):
            raise file.damaged(f"record {count + 1} fails its checksum")
        yield data, offsets
