"""Chooses a step's minibatches, the same on every host."""

from collections.abc import Callable

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._pack import _kernel
from tpuinput._plan.limits import NUM_BUCKETS
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.errors import BatchError, CapacityError, Error, SpecError

Agree = Callable[[Array], Array]

_WHOLE = bytes([NUM_BUCKETS] * NUM_BUCKETS)  # The `max_ends` of a batch that needs no split.
_NO_ROOM, _BAD_BATCH = 1, 2


def all_reduce_failure(agree: Agree | None, failure: Exception) -> None:
    """Joins the other hosts' `all_reduce_split` after a failure, so that they raise too."""
    if agree is not None:
        _exchange(agree, _WHOLE, _NO_ROOM if isinstance(failure, CapacityError) else _BAD_BATCH)


def all_reduce_split(agree: Agree | None, max_ends: bytes = _WHOLE) -> int:
    """Combines this host's needs with the others', and returns the cuts between minibatches.

    Args:
        agree: Gives the element-wise maximum of an array over all hosts; None on one host.
        max_ends: For each bucket, the latest end of a minibatch that starts there.

    Returns:
        A number whose bit `b` is set if a minibatch ends after bucket `b`.
    """
    if agree is not None:
        max_ends, failure_code = _exchange(agree, max_ends, 0)
        if failure_code:
            error: type[Error] = CapacityError if failure_code == _NO_ROOM else BatchError
            raise error("Another host could not pack its part of this step. Its error says why.")
    return _kernel.fewest_cuts(max_ends)


def _exchange(agree: Agree, max_ends: bytes, failure_code: int) -> tuple[bytes, int]:
    # `agree` takes a maximum, so the ends are sent as distances from the last bucket.
    ours = np.array([*(NUM_BUCKETS - end for end in max_ends), failure_code], np.int32)
    *distances, failure_code = maximum_over_hosts(agree, ours, NUM_BUCKETS).tolist()
    return bytes(NUM_BUCKETS - distance for distance in distances), failure_code


def maximum_over_hosts(agree: Agree, ours: Array, most: int = INT32_MAX) -> Array:
    """Calls `agree`, and refuses a result that cannot be the maximum."""
    agreed = np.asarray(agree(ours.copy()))
    if (
        agreed.shape != ours.shape
        or agreed.dtype.kind not in "iu"
        or (agreed < ours).any()
        or (agreed > most).any()
    ):
        raise SpecError(
            "agree must return the element-wise maximum, over all hosts, of the integer array it "
            "is given. tpuinput.tf.agree(strategy) and tpuinput.jax.agree do."
        )
    return agreed
