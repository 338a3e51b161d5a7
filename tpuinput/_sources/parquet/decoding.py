"""Decodes a row group's blocks in order, on whichever thread first wants one."""

import threading
from collections import deque

import pyarrow as pa

from tpuinput._batch.id_batch import Array
from tpuinput._batch.tables import DecodedBatch
from tpuinput._sources.blocks import Block
from tpuinput._sources.layouts import Columns, PlacedBatch
from tpuinput._sources.parquet.arrow_decoding import ArrowDecoder
from tpuinput._sources.parquet.footer import GroupRun, is_at_hand
from tpuinput._sources.parquet.native_decoding import NativeDecoder, NativeLeaves


class GroupDecoder:
    """Making a block costs nothing, so one thread can keep many busy decoding."""

    def __init__(self, native: NativeLeaves, run: GroupRun) -> None:
        self.native, self._run, self._lock = native, run, threading.Lock()
        # A start and a stop in the group, and the list that takes those rows.
        self._waiting = deque[tuple[int, int, list[DecodedBatch | pa.Table]]]()
        # Two readers of one stream would drop each other's pieces.
        is_shareable = not native.other_names or is_at_hand(run.download)
        self._uses_native = bool(native.names) and is_shareable
        self._native: NativeDecoder | None = None
        self._arrow: ArrowDecoder | None = None

    def block(self, start: int, stop: int) -> Block:
        """Returns the next rows, which count from the group's first."""
        footer, result = self.native.footer, list[DecodedBatch | pa.Table]()
        first, fields = footer.firsts[self._run.group] + start, footer.fields
        self._waiting.append((start, stop, result))

        def load(rows: Array | None = None) -> Columns:
            if isinstance(decoded := self._filled(result), DecodedBatch):
                decoded = pa.record_batch(decoded)
            return fields.pick(decoded, first, rows)

        def load_batch() -> PlacedBatch | None:
            if isinstance(decoded := self._filled(result), DecodedBatch):
                return fields.placed(decoded, self.native.names)
            return fields.placed_table(decoded)

        numbers = range(first + 1, first + stop - start + 1)
        return Block(footer.file, "row", numbers, load, load_batch=load_batch)

    def _filled(self, result: list[DecodedBatch | pa.Table]) -> DecodedBatch | pa.Table:
        while not result:
            with self._lock:
                if result:
                    break
                start, stop, place = self._waiting[0]
                try:
                    with self.native.footer.file.reading():
                        rows = self._take(start, stop - start)
                    place.append(rows)
                    self._waiting.popleft()
                except BaseException:  # The next try starts anew.
                    self._native = self._arrow = None
                    raise
        return result[0]

    def _take(self, start: int, rows: int) -> DecodedBatch | pa.Table:
        native, decoded = self.native, None
        if self._uses_native:
            self._native = self._native or NativeDecoder(native, self._run, start)
            if (decoded := self._native.take(rows)) is None:
                self._uses_native, self._native, self._arrow = False, None, None
            elif not native.other_names:
                return decoded
        keys = native.other_names if decoded else native.footer.fields.tops
        self._arrow = self._arrow or ArrowDecoder(native.footer, self._run, keys, start)
        table = self._arrow.take(rows)
        if not decoded:
            return table
        columns = [*table.columns, *pa.record_batch(decoded).columns]
        return pa.table(columns, [*table.column_names, *native.names])
