"""The functions in native/. derived.h gives the rules."""

from collections.abc import Sequence

from tpuinput._batch.id_batch import Array

def buckets(values: Array, boundaries: Sequence[float], /) -> Array: ...
def cross(
    features: Sequence[tuple[Array, Array | None]], rows: int, num_buckets: int, max_length: int, /
) -> tuple[Array, Array, Array]: ...
