"""The functions in native/. Its header gives the rules."""

from collections.abc import Sequence

from tpuinput._batch.id_batch import Array

def cut(
    parts: Sequence[Array], item_size: int, which: Array, starts: Array, stops: Array, width: int, /
) -> Array: ...
def first_not_before(times: Array, offsets: Array, users: Array, row_times: Array, /) -> Array: ...
def hashes(data: Array, offsets: Array, /) -> Array: ...
