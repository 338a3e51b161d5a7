"""One shard as a file, in each of the three formats. All carry checksums."""

from collections.abc import Container

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from tpuinput._analysis.offline import _native
from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._sources.checksums import with_checksums
from tpuinput._sources.ipc.messages import BATCH_ROWS_KEY
from tpuinput._sources.layouts import buffers_of, list_offsets
from tpuinput._spec.errors import BatchError
from tpuinput._storage import objects
from tpuinput._storage.places import Place

NO_ID = -1
_BYTES, _FLOAT, _INT64 = 1, 2, 3  # The field numbers of tf.train.Feature.
_GROUP_ROWS = 16384
# Of an Arrow record batch, at most. A reader then takes it as one block, and in one request.
_BATCH_ROWS, _BATCH_BYTES = 2**15, 15 * 2**20


def write_shard(table: pa.Table, place: Place, format: str, padded: Container[str]) -> int:
    """Writes a table of one chunk, and returns the file's bytes.

    In the columns of `padded`, `NO_ID` may mean an empty row.
    """
    _write(table, stream := pa.BufferOutputStream(), format, padded)
    with objects.naming(place, " cannot be written"):
        objects.put(place, content := stream.getvalue())
    return len(content)


def _write(table: pa.Table, stream: pa.NativeFile, format: str, padded: Container[str]) -> None:
    if format == "tfrecord":
        for batch in table.to_batches(_GROUP_ROWS):
            columns = list(map(_as_lists, batch.schema.names, batch.columns))
            stream.write(_native.write_records(columns, len(batch)))
        return
    table = pa.table({k: _compact(table[k].chunk(0), k in padded) for k in table.column_names})
    sink = pa.BufferOutputStream()
    if format == "parquet":
        parquet.write_table(table, sink, _GROUP_ROWS, write_page_checksum=True)
    else:
        fitting = max(_BATCH_BYTES * len(table) // max(table.nbytes, 1), 1)
        batches = table.to_batches(min(2 ** (fitting.bit_length() - 1), _BATCH_ROWS))
        counts = {BATCH_ROWS_KEY: " ".join(str(len(batch)) for batch in batches)}
        with pa.ipc.new_file(sink, table.schema, metadata=counts) as writer:
            for batch in batches:
                writer.write_batch(batch)
    for part in with_checksums(sink.getvalue()):
        stream.write(part)


def _compact(column: pa.Array, is_padded: bool) -> pa.Array:
    """Rows of one length need no offsets, and are the fastest to read."""
    if not pa.types.is_large_list(column.type):
        return column
    lengths = np.diff(column.offsets.to_numpy())
    if is_padded and lengths.max() == 1:
        values = np.full(len(lengths), NO_ID, np.int32)
        values[lengths == 1] = column.flatten()
        return pa.array(values)
    if lengths.min() != lengths.max() or not lengths[0]:
        fits = lengths.sum() < 2**31
        return column.cast(pa.list_(column.type.value_type)) if fits else column
    flat = column.flatten()
    return flat if lengths[0] == 1 else pa.FixedSizeListArray.from_arrays(flat, int(lengths[0]))


def _as_lists(name: str, column: pa.Array) -> tuple[str, int, Array, Array, Array]:
    if hasattr(column, "value_lengths"):
        offsets, values = list_offsets(column), column.flatten()
    else:
        offsets, values = offsets_of(column.is_valid().to_numpy(False)), column.drop_null()
    kind = values.type
    try:
        if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or kind == pa.float32():
            is_float = kind == pa.float32()
            numbers = (values if is_float else values.cast(pa.int64())).to_numpy().view(np.uint8)
            return name, _FLOAT if is_float else _INT64, offsets, numbers, offsets[:1]
        is_bytes = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
        return name, _BYTES, offsets, *buffers_of(values if is_bytes else values.cast(pa.string()))
    except pa.ArrowException as error:
        raise BatchError(
            f'A record cannot hold column "{name}": {error}. Write another format.'
        ) from None
