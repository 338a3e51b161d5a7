"""Parses a block into rows, and says where in the file a bad one is."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._batch.cleaning import first_fault
from tpuinput._batch.id_batch import Array, ragged
from tpuinput._config.model import Config, FeatureSource, dense_widths, needed_columns, sources_of
from tpuinput._parse.columns import Column
from tpuinput._parse.faults import Unreadable
from tpuinput._parse.features import ids_in, side_by_side, with_weights, without_padding
from tpuinput._parse.kept import kept_values
from tpuinput._parse.numbers import numbers_of, scalars_of, vectors_of
from tpuinput._parse.parsers import PARSERS, Origin
from tpuinput._parse.rows import Rows
from tpuinput._sources.blocks import SECOND_HEADER, Block, partitions_of, plain_name
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import Fault
from tpuinput._storage.encodings import narrow_text

_ODD_ROWS = 2048


class Chunk(NamedTuple):
    """A parsed block, which can still say where each row came from."""

    block: Block
    columns: Mapping[str, Any]
    rows: Rows
    unreadable: dict[str, tuple[int, str]]  # By path: how many items were no ids, and the first.
    config: Config

    def oddities(self, source: FeatureSource) -> Counter[str]:
        """Counts the words among the first rows that look like a null, or have stray spaces."""
        found: Counter[str] = Counter()
        for name in source.columns if source.reads_words else ():
            with suppress(Fault):  # Parsing has dealt with it.
                cells = Column.of(self.columns[name][:_ODD_ROWS])
                origin = origin_of(self.config, self.block, name)
                found.update(PARSERS[source.parse].oddities(cells, source, origin))
        return found

    def place(self, row: int, source: FeatureSource) -> str:
        return _place(self.block, self.columns, row, source.columns)


def columns_of(config: Config, block: Block) -> dict[str, Any]:
    """Loads a block's columns, with those that its folders name."""
    columns = dict(block.load())
    if block.file.partitions:
        for name in needed_columns(config).keys() - columns.keys():
            value = partitions_of(block.file)[plain_name(name)]
            columns[name] = pa.repeat(pa.scalar(value, pa.string()), len(block.numbers))
    return columns


def origin_of(config: Config, block: Block, column: str) -> Origin:
    return Origin(config.data, block.unit, column in block.integer_columns)


def parse_block(config: Config, block: Block, *, strict: bool, check_ids: bool = True) -> Chunk:
    """Parses a block. Unless `strict`, bad ids are left for the caller to count.

    Without `check_ids`, those that only cleaning refuses are left for the kernel to find.
    """
    data, columns = config.data, columns_of(config, block)
    ids, unreadable = [], dict[str, tuple[int, str]]()
    for source in sources_of(config):
        parts = []
        for name in source.columns:
            with locating(block, columns, [name], source.path):
                try:
                    parts.append(ids_in(columns[name], source, origin_of(config, block, name)))
                except Unreadable as error:
                    if strict:
                        raise
                    first = 0, _word(block, columns, [name], error)
                    count, example = unreadable.get(source.path, first)
                    unreadable[source.path] = count + error.count, example
                    parts.append(error.rest)
        batch = side_by_side(parts)
        if source.weights and source.path in unreadable:
            batch = ragged(batch.values, batch.offsets, np.ones(len(batch.values), np.float32))
        elif source.weights:
            with locating(block, columns, [source.weights], source.path):
                cells = Column.of(columns[source.weights])
                batch = with_weights(batch, numbers_of(cells, source.separator, data.decimal))
        ids.append(batch := without_padding(batch, source))
        if strict and check_ids and (fault := first_fault(source.spec, batch)):
            with locating(block, columns, source.columns, source.path):
                raise Fault(fault.row, [f'feature "{source.path}": ', fault.reason], fault.value)
    kept = tuple(kept_values(columns[name], block.unit) for name in data.keep)
    return Chunk(
        block, columns, Rows(ids, _numbers(config, block, columns), kept), unreadable, config
    )


def _numbers(config: Config, block: Block, columns: Mapping[str, Any]) -> Array:
    data, widths = config.data, dense_widths(config)
    wanted: list[tuple[str, int, str | None]] = [
        *((name, width, None) for name, width in zip(data.dense, widths, strict=True)),
        *((name, 1, "the label") for name in data.labels),
        *((name, 1, "the sample weight") for name in [data.sample_weight] if name),
    ]
    shape, at = (sum(one[1] for one in wanted), len(block.numbers)), 0
    # One vector is stored by rows, as the result is.
    numbers = np.empty(shape, np.float32, "F" if len(widths) == 1 else "C")
    for name, width, required in wanted:
        with locating(block, columns, [name]):
            cells = Column.of(columns[name])
            if width > 1:
                numbers[at : at + width] = vectors_of(cells, data.decimal, width)
            else:
                numbers[at] = scalars_of(cells, data.decimal, required)
        at += width
    if data.sample_weight and (negative := numbers[-1] < 0).any():
        with locating(block, columns, [data.sample_weight]):
            raise Fault(int(negative.argmax()), ["a sample weight cannot be negative."])
    dense = numbers[: sum(widths)]
    if data.dense_transform == "log1p":
        np.copysign(_log1p(np.abs(dense)), dense, out=dense)
    return np.ascontiguousarray(numbers.T)


def _log1p(values: Array) -> Array:
    # NumPy vectorises log on more CPUs than log1p. The second term is what the sum rounded off.
    sums = 1 + values
    logs: Array = np.log(sums) + (values - (sums - 1)) / sums
    return logs


@contextmanager
def locating(
    block: Block, columns: Mapping[str, Any], names: Sequence[str], path: str | None = None
) -> Iterator[None]:
    """Turns a fault in these columns into an error with its place in the file."""
    try:
        yield
    except Fault as fault:
        value = _cell(columns, fault.row, names[0]) if fault.value is None else fault.value
        message, number = _word(block, columns, names, fault), int(block.numbers[fault.row])
        raise BatchError(message, path=path, row=number, value=value) from None


def _word(block: Block, columns: Mapping[str, Any], names: Sequence[str], error: Fault) -> str:
    reason = error.reason
    cell = _cell(columns, error.row, names[0])
    if isinstance(cell, str) and plain_name(cell) == plain_name(names[0]):
        reason = SECOND_HEADER
    elif block.starts_file and error.row == 0:
        reason += " If the line is a title or a header, set skip_lines under [data]."
    return f"{_place(block, columns, error.row, names)}: {reason}"


def _cell(columns: Mapping[str, Any], row: int, column: str) -> Any:
    try:
        value = columns[column][row].as_py()
    except (ValueError, OverflowError):  # Text that is not UTF-8, or a time Python cannot hold.
        return "?"
    return narrow_text(value) if isinstance(value, bytes) else value


def _place(block: Block, columns: Mapping[str, Any], row: int, names: Sequence[str]) -> str:
    cell = ", ".join(repr(_cell(columns, row, name)) for name in names)
    listed = ", ".join(f'"{name}"' for name in names)
    return f"{block.place(row)}, column {listed}, cell {cell[:80]}{'...' * (len(cell) > 80)}"
