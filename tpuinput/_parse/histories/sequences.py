"""The numbers that `data.sequences` takes of each event, and their type."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from tpuinput._batch.id_batch import Array, IdBatch, select, uniform, width_of
from tpuinput._config.columns import name_in_log, one_word
from tpuinput._config.histories.requests import FLOAT32_EXACT, may_be_rounded
from tpuinput._config.model import TIME_UNITS, Config, Data, with_sequence_types
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import Walk
from tpuinput._parse.derived.times import nanoseconds_in
from tpuinput._parse.faults import BadCells, rows_holding
from tpuinput._parse.ids import integers_in
from tpuinput._parse.numbers import fixed_numbers
from tpuinput._sources.layouts import TEXT_TYPES, ArrowColumn, matches, taken
from tpuinput._spec.rules import Fault

NO_TIME = "the time is missing."
_FRACTION = r"[.,]\d|\d[.,eE]"


def with_types_of(chunk: Chunk | None, config: Config) -> Config:
    """Returns the config with a type for each of its sequences. A chunk's cells decide it."""
    types = {}
    for name in (k for k in config.data.sequences if k not in (config.data.sequence_types or ())):
        column = name_in_log(name)
        is_whole = column == config.data.time or (chunk and _are_integers(chunk.cells(column)))
        types[name] = "int64" if is_whole else "float32"
    return with_sequence_types(config, types)


def refuse_rounded(chunk: Chunk, name: str, numbers: Array) -> None:
    """Refuses numbers that float32 may have rounded. Their rows are valid, so none is skipped."""
    if (large := np.abs(numbers) >= FLOAT32_EXACT).any():
        raise chunk.error(Fault(int(large.argmax()), [may_be_rounded(name)]), [name_in_log(name)])


def _are_integers(column: ArrowColumn) -> bool:
    """A number that is written as 4.0, or stored as a float, is no integer here."""
    found = {True} if pa.types.is_integer(column.type) else set()

    def read(values: pa.Array, lists: bytes) -> IdBatch:
        if values.type.id not in TEXT_TYPES:
            found.add(pa.types.is_integer(values.type) or pa.types.is_boolean(values.type))
        elif matches(values := values.cast(pa.large_binary()), r"\d").any():
            found.add(not matches(values, _FRACTION).any())
        return uniform(np.zeros(len(values), np.int32), len(values), 1)

    Walk(read, null=0).rows(column)
    return found == {True}


def numbers_of(chunk: Chunk, name: str, kind: str) -> Array:
    """Returns a column under `sequences`, for a chunk of events. A missing number is 0."""
    return chunk.read_rows(name_in_log(name), sequence_in, name, kind).values.astype(
        kind, copy=False
    )


def sequence_in(column: ArrowColumn, data: Data, name: str, kind: str) -> IdBatch:
    """Like `numbers_of`, for a column of cells, such as a side table's."""
    if name_in_log(name) == data.time:
        units = TIME_UNITS["ns"] // TIME_UNITS[data.time_unit or "s"]
        return uniform(_times(column, data)[0] // units, len(column), 1)
    if kind == "float32":
        return fixed_numbers(column, data, 1, False, "a sequence")
    return uniform(_integers(column, data, name), len(column), 1)


def times_of(chunk: Chunk) -> Array:
    """Returns each row's `data.time` in nanoseconds since 1970. A row with none is bad."""
    assert chunk.data.time
    times, is_missing = chunk.read(chunk.data.time, _times)
    if is_missing.any():
        chunk.refuse(BadCells(np.flatnonzero(is_missing), [NO_TIME]), [chunk.data.time])
    return times


def _times(column: ArrowColumn, data: Data) -> tuple[Array, Array]:
    source = replace(one_word(""), parse="time", time_unit=data.time_unit)
    return _one_a_row(nanoseconds_in(column, data, source), "time")


def _integers(column: ArrowColumn, data: Data, name: str) -> Array:
    try:
        rows = integers_in(column, data, replace(one_word(name), parse="int"))
        if rows.values.dtype.kind == "i":
            return _one_a_row(rows, "number")[0]
        suspects = rows_holding(rows.offsets, rows.values >= 2**63)
    except BadCells as fault:
        suspects = fault.rows
    try:
        fixed_numbers(taken(column, suspects), data, 1, False, "a sequence")
    except BadCells as fault:  # It is no number of any type.
        raise BadCells(suspects[fault.rows], [fault.reason], fault.value) from None
    # The row is valid, so it must not be skipped.
    raise Fault(int(suspects[0]), [no_int64(name)])


def no_int64(name: str) -> str:
    advice = f'Under [data], set sequence_types = {{ "{name}" = "float32" }}.'
    return f'"{name}" is read as int64, which cannot hold this. {advice}'


def several_in_event(what: str) -> str:
    return f"an event must have one {what}, but this is a list."


def _one_a_row(rows: IdBatch, what: str) -> tuple[Array, Array]:
    """Returns int64 with 0 for a missing value, and which rows have none."""
    rows = rows if rows.weights is None else select(rows, rows.weights > 0)
    if width_of(rows) == 1:
        return rows.values.astype(np.int64, copy=False), np.zeros(len(rows), bool)
    if len(several := np.flatnonzero((lengths := np.diff(rows.offsets)) > 1)):
        raise BadCells(several, [several_in_event(what)])
    values = np.zeros(len(rows), np.int64)
    values[lengths > 0] = rows.values
    return values, lengths == 0
