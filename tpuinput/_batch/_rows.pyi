from collections.abc import Callable

from _typeshed import WriteableBuffer

from tpuinput._batch.id_batch import Array, Held, IdBatch, RowsLike

def read_dense(leaves: list[RowsLike], kind: type[IdBatch], /) -> list[IdBatch] | None: ...
def join(columns: list[RowsLike], borrow: bool, /) -> list[tuple[Array, Array] | None]: ...
def gather(
    parts: list[tuple[Held, ...]],
    picks: Array,
    wide: bool,
    allocate: Callable[[int], WriteableBuffer],
    /,
) -> list[Held] | None: ...
