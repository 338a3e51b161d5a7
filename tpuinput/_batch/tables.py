"""Native objects that hold all the columns of some rows, so that Python has no work for each."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeAlias

import tpuinput._batch._rows as _rows
from tpuinput._batch.id_batch import IdBatch, holding, trimmed

DecodedBatch: TypeAlias = _rows.DecodedBatch  # Stored values, in Arrow's layout.
ColumnTable: TypeAlias = _rows.ColumnTable  # Parsed rows, which the kernel reads as they are.


class TableIds(Sequence[IdBatch]):
    """The first `count` columns of a table. They become `IdBatch`es only if one is asked for."""

    def __init__(self, table: ColumnTable, count: int) -> None:
        self.table, self._count = table, count

    @cached_property
    def _batches(self) -> list[IdBatch]:
        return [trimmed(holding(self.table.column(place))) for place in range(self._count)]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._batches[index]
