"""Reads TFRecord files with TensorFlow ops, to the same batches as `tpuinput.read`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tpuinput._config import model
from tpuinput._config.columns import input_columns, needed_columns, split_sources, used_joins
from tpuinput._config.model import Config, FeatureSource, sources_of
from tpuinput._order.epoch import Epoch
from tpuinput._order.workers import thread_pool
from tpuinput._parse import faults
from tpuinput._parse.chunks import Chunk
from tpuinput._sources.formats import open_source
from tpuinput._sources.layouts import has_steps
from tpuinput._sources.tfrecord import TfrecordSource
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import Parts
from tpuinput._storage.files import File, cached_by_file
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._ids.graph_rules import Place
from tpuinput.tf._passes import ReadPass
from tpuinput.tf._read import features, skipping
from tpuinput.tf._read.columns import Column
from tpuinput.tf._read.order.batches import batches_of_records
from tpuinput.tf._read.pinning import PinnedRecords, RecordFile

_PREFIXES = {"local": "", "gcs": "gs://"}  # Arrow's file systems that TensorFlow has too.
_DTYPES = {pa.int64(): tf.int64, pa.float32(): tf.float32, pa.large_binary(): tf.string}
# For each of the config's columns: its name, a file's name for it, and its type there.
_Schema = tuple[tuple[str, str, tf.DType | None], ...]


def records_dataset(
    epochs: Sequence[Epoch], passes: Callable[[ReadPass], tf.data.Dataset]
) -> tf.data.Dataset | None:
    """Returns the batches of each pass, or None unless TensorFlow ops can make them.

    Args:
        epochs: The first pass, and then the later ones if they have other rows.
        passes: Gives each pass its number.
    """
    epoch = epochs[0]
    corpus, size = epoch.corpus, epoch.settings.batch_size
    config = corpus.config
    if not epoch.settings.shuffle and epoch.settings.window:
        return None
    # A side table would stay on the client of a pod, as a vocabulary would.
    if used_joins(config) or not all(map(_has_client_for, corpus.files)):
        return None
    config = model.detached(config)  # It is the key of a cache.
    sources = []
    with thread_pool(corpus.files_at_once if corpus.is_remote else 1) as pool:
        for source in pool.map(corpus.source, range(len(corpus.files))):
            if type(source) is not TfrecordSource or source.compression not in (None, "gzip"):
                return None
            sources.append(source)
    # Counting also refuses a truncated file, which TensorFlow can take for a short one.
    for one in epochs:
        one.schedule.check_has_steps()
    if not epochs[1:] and epoch.num_steps > epoch.first_step:  # Finished files need no counting.
        unread = {file for part in epoch.schedule.parts for file in part.corpus.files}
        sources = [source for source in sources if source.file in unread]
        corpus = corpus.subset([source.file for source in sources])
    with thread_pool(corpus.files_at_once) as pool:
        files = list(pool.map(_stored, sources))
        filled = [number for number in range(len(sources)) if corpus.count(number)]
        schemas = list(pool.map(lambda n: _schema_of(corpus.files[n], config), filled))
    if not all(schemas):
        return None
    schemas = _completed(schemas)
    distinct = list(dict.fromkeys(schemas))
    kept = {(name, dtype) for one in distinct for name, _, dtype in one if name in config.data.keep}
    if len(kept) > len(config.data.keep) or not all(
        _needs_no_parsing(config, {name: dtype for name, _, dtype in one}) for one in distinct
    ):
        return None
    schema_numbers = np.zeros(len(sources), np.int64)
    schema_numbers[filled] = list(map(distinct.index, schemas))

    @plain_python
    def parse(serialized: tf.Tensor, file_numbers: tf.Tensor, numbers: tf.Tensor) -> Any:
        # An empty Example with the number 0 is a row of padding.
        serialized, file_numbers, numbers = (
            tf.ensure_shape(tf.concat([x, tf.zeros([size - tf.size(x)], x.dtype)], 0), [size])
            for x in (serialized, file_numbers, numbers)
        )
        paths = tf.constant([file.path for file in files])
        columns = _columns(config, serialized, distinct, tf.gather(schema_numbers, file_numbers))

        def place(row: tf.Tensor) -> Parts:
            return [paths[file_numbers[row]], ", record ", numbers[row]]

        skips = skipping.Skips(size) if config.data.skips_bad_rows else None
        element = _element(config, columns, place, numbers > 0, skips)
        return (element, skips.messages()) if skips else element

    records = PinnedRecords(corpus, files, epoch.joint)
    batches = passes(batches_of_records(epochs, corpus.files, records))
    batches = batches.map(parse, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    if not config.data.skips_bad_rows:
        return batches
    rows = epoch.schedule.epoch_rows
    return skipping.limited(batches, config.data, -(-rows // epoch.settings.num_hosts))


def _has_client_for(file: File) -> bool:
    """TensorFlow takes no endpoint, and would look for such a bucket at Google's."""
    kind = getattr(file.system, "type_name", "")
    settings = file.system.__reduce__()[1][0] if kind == "gcs" else {}
    return kind in _PREFIXES and not settings.get("endpoint_override")


def _stored(source: TfrecordSource) -> RecordFile:
    file = source.file
    codec = source.compression and ("GZIP" if file.sample(1) == b"\x1f" else "ZLIB")
    return RecordFile(_PREFIXES[file.system.type_name] + file.path, codec or "")


@cached_by_file
def _schema_of(file: File, config: Config) -> _Schema:
    """Returns none for a file whose first records show that it needs Python."""
    source = open_source(file, config)
    assert isinstance(source, TfrecordSource)
    chunk, names = Chunk(config, next(source.blocks(0, sys.maxsize))), source.stored_names
    if (errors := chunk.take_errors()) is not None:
        way_out = "TensorFlow ops cannot skip such a record. `tpuinput prepare` leaves it out."
        raise BatchError(f"{(first := next(filter(None, errors)))} {way_out}", row=first.row)
    columns = {name: chunk.columns[name] for name in names}
    if names.keys() != needed_columns(config).keys() or any(map(has_steps, columns.values())):
        return ()
    return tuple((name, names[name], _DTYPES.get(columns[name].type.value_type)) for name in names)


def _completed(schemas: Sequence[_Schema]) -> list[_Schema]:
    """Where a file's first records show no value of a column, another file's type stands in."""
    known = {name: dtype for one in schemas for name, _, dtype in one if dtype}
    return [tuple((name, key, kind or known.get(name)) for name, key, kind in x) for x in schemas]


def _needs_no_parsing(config: Config, dtypes: Mapping[str, tf.DType | None]) -> bool:
    """Python is faster at numerals and separators, so those are left to it."""
    data, sources = config.data, sources_of(config)
    numeric = [*data.labels, *data.dense, data.sample_weight, *(one.weights for one in sources)]
    others = [] if config.prepared_from else filter(None, split_sources(config).values())

    def is_plain(source: FeatureSource, dtype: tf.DType | None) -> bool:
        if source.vocabulary:  # A table in the graph would stay on the client of a pod.
            return False
        if source.parse == "buckets":
            return dtype in (tf.int64, tf.float32)
        if dtype is not tf.string or source.parse == "int64_bytes":
            return dtype is (tf.string if source.parse == "int64_bytes" else tf.int64)
        return source.parse == "hash" and not source.separator

    return (
        all(dtypes[name] in (tf.int64, tf.float32) for name in numeric if name)
        and all(is_plain(one, dtypes[name]) for one in (*sources, *others) for name in one.columns)
        and all(dtypes[name] for name in data.keep)
    )


def _element(
    config: Config,
    lists: Mapping[str, tf.RaggedTensor],
    place: Place,
    mask: tf.Tensor,
    skips: skipping.Skips | None,
) -> dict[str, Any]:
    data, columns, checks = model.value_rules(config.data, is_text=False), {}, list[tf.Tensor]()
    for name, rows in lists.items():  # A value that is alone in its list is a cell.
        alone = rows.dtype == tf.string and tf.gather(rows.row_lengths() == 1, rows.value_rowids())
        columns[name] = Column(
            rows, alone, data, name=name, row_place=place, checks=checks, serving=False, skips=skips
        )
    several = {name: rows.row_lengths() > 1 for name, rows in lists.items()}
    for source in sources_of(config) if data.batched_records is None else ():
        for name in source.columns if source.parse == "int64_bytes" else ():
            columns[name].refuse(several[name], faults.SEVERAL_ROWS, skippable=False)
    size, others = mask.shape[0], {"mask": mask}
    if labels := [columns[name].fixed(1, "the label", mask) for name in data.labels]:
        others["label"] = labels[0][:, 0] if isinstance(data.label, str) else tf.concat(labels, 1)
    for name in model.binary_labels(config):
        label = labels[data.labels.index(name)][:, 0]
        columns[name].refuse((label < 0) | (label > 1), faults.NOT_BINARY)
    for name in filter(None, [data.sample_weight]):
        weights = others["sample_weight"] = columns[name].fixed(1, "the sample weight", mask)[:, 0]
        columns[name].refuse(weights < 0, faults.NEGATIVE_WEIGHT)
    if data.split_by:
        others["split"] = tf.where(mask, features.places(config, columns), 0.0)
    for name in data.keep:
        columns[name].refuse(
            several[name], "a column under keep holds one value here.", skippable=False
        )
        others.setdefault("keep", {})[name] = lists[name].to_tensor(shape=[size, 1])[:, 0]
    return features.parsed(config, columns, {}, size, **others)


def _merged(parts: Sequence[tf.RaggedTensor], is_hashed: bool) -> tf.RaggedTensor:
    """Joins one column's rows from several schemas, of which at most one fills each row."""
    if len({part.dtype for part in parts}) > 1:
        as_text = tf.strings.as_string
        parts = [
            (part if part.dtype == tf.string else part.with_values(as_text(part.values)))
            if is_hashed
            else tf.cast(part, tf.float32)
            for part in parts
        ]
    return tf.concat(parts, axis=1) if parts[1:] else parts[0]


def _columns(
    config: Config, serialized: tf.Tensor, schemas: Sequence[_Schema], schema_of_row: tf.Tensor
) -> dict[str, tf.RaggedTensor]:
    words = {name for one in sources_of(config) if one.reads_words for name in one.columns}
    words |= set(config.data.split_by) - set(input_columns(config))
    found: dict[str, list[tf.RaggedTensor]] = {}
    for number, schema in enumerate(schemas):
        # Each schema sees the records of the others as empty.
        records = tf.where(schema_of_row == number, serialized, "") if schemas[1:] else serialized
        spec = {key: tf.io.RaggedFeature(t, row_splits_dtype=tf.int64) for _, key, t in schema}
        parsed = tf.io.parse_example(records, spec)
        for name, key, _ in schema:
            found.setdefault(name, []).append(parsed[key])
    return {name: _merged(parts, name in words) for name, parts in found.items()}
