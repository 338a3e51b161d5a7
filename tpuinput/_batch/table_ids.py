"""Each feature's ids in a native table, which the kernel reads with no work for each in Python."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tpuinput._batch.id_batch import IdBatch, holding, trimmed

if TYPE_CHECKING:
    from tpuinput._batch._rows import ColumnTable


class TableIds(Sequence[IdBatch]):
    """The first `count` columns of a table. They become `IdBatch`es only if one is asked for."""

    def __init__(self, table: "ColumnTable", count: int) -> None:
        self.table, self._count = table, count

    @cached_property
    def _batches(self) -> list[IdBatch]:
        return [trimmed(holding(self.table.column(place))) for place in range(self._count)]

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._batches[index]
