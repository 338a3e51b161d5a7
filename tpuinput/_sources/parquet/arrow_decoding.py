"""Decodes a row group's columns with Arrow, which knows every type and reports every fault."""

from collections.abc import Iterator, Set
from contextlib import ExitStack

import pyarrow as pa

from tpuinput._sources.parquet import pages
from tpuinput._sources.parquet.footer import GroupRun, ParquetFooter


class ArrowDecoder:
    """Gives the fields `keys` from the group's row `start` on."""

    def __init__(self, footer: ParquetFooter, run: GroupRun, keys: Set[str], start: int) -> None:
        self._left = footer.rows_in(run.group) - start
        self._tables = _tables(footer, run, keys, start)
        self._rest: pa.Table | None = None

    def take(self, rows: int) -> pa.Table:
        parts, self._left = [], self._left - rows
        while rows:
            table = self._rest or next(self._tables)
            parts.append(table[:rows])
            self._rest, rows = table[rows:], rows - len(parts[-1])
        if not self._left:
            next(self._tables, None)  # It checks that the group ends here.
        return pa.concat_tables(parts) if parts[1:] else parts[0]


def _tables(footer: ParquetFooter, run: GroupRun, keys: Set[str], start: int) -> Iterator[pa.Table]:
    group, download, _, step, _, use_threads = run
    rows, row = footer.rows_in(group), 0
    if start > step:  # With fewer before it, a row is in the first two steps.
        for table in _from_page(footer, run, keys, start):
            start += len(table)
            yield table
        if start == rows:
            return
    with footer.open(footer.streamed(group, download, ())) as reader:
        for batch in reader.iter_batches(step, [group], keys, use_threads):
            begin, row = row, row + len(batch)
            if max(start, begin) < row <= rows:
                yield pa.Table.from_batches([batch[max(start - begin, 0) :]])
    if row != rows:
        first, end = footer.firsts[group : group + 2]
        raise footer.file.damaged(f"row group {group} ends at row {first + row}, not {end}")


def _from_page(
    footer: ParquetFooter, run: GroupRun, keys: Set[str], start: int
) -> Iterator[pa.Table]:
    """Skips the pages before `start`. At any doubt it ends early."""
    group, download, stop, step, *_ = run
    # The name of another leaf may only start like one of ours.
    leaves = [leaf for leaf in footer.leaves if footer.tops[leaf] in keys]
    with footer.file.reading(), pages.ending_at_doubt(), ExitStack() as stack:
        if not (found := footer.entries(group, download, start, leaves)):
            return
        entries, gaps = dict[int, list[int]](), [gap for _, gap in found]
        for leaf, (entry, _) in zip(leaves, found, strict=True):
            entries.setdefault(entry, []).append(leaf)
        stream = stack.enter_context(footer.file.open(footer.streamed(group, download, gaps)))
        reader = footer.reader(pa.PythonFile(pages.GappedFile(stream, gaps), "r")).reader
        runs = [pages.ColumnRun(reader, group, together) for together in entries.values()]
        for entry, columns in zip(entries, runs, strict=True):
            for row in range(entry, start, step):
                columns.take(min(step, start - row))
        schema = reader.schema_arrow
        while start < stop:
            rows = min(step - start % step, stop - start)
            yield pages.joined([columns.take(rows) for columns in runs], schema)
            start += rows
