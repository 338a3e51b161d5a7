"""The `agree` function that `tpuinput.pack` needs to split batches on several hosts."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput.tf._strategy import checked_strategy, local_hosts, topology_of

MAX_LENGTH = 2**20

# tf.distribute numbers its collectives in the order that a process reaches them, which two threads
# would upset. So each function has a group of its own, numbered far from tf.distribute's.
_group_keys = itertools.count(2**30)


def agree(
    strategy: tf.distribute.Strategy | None = None, *, timeout: float | None = None
) -> Callable[[Array], Array]:
    """Returns a function that takes the element-wise maximum of an array over all hosts.

    With `on_overflow="split"` on several hosts, all hosts must split a batch into the same
    minibatches. Pass this function as `agree=` to `pack`, so that they do. It uses TensorFlow's
    collectives, and an input thread may call it while another thread trains.

    Every host must call `agree` in the same order, and then call the result equally often, with
    arrays of the same length.

    Args:
        strategy: A strategy that `topology_of` supports. None means the current strategy.
        timeout: The seconds to wait for the other hosts before `DeadlineExceededError`, which
            ends all of the job's collectives. None waits until they arrive or one of them dies.

    Returns:
        A function from a 1-D int32 array of at most 2**20 values to the maximum over the hosts. It
        raises `ShapeError` for any other array, or if the hosts' lengths differ.

    Raises:
        SpecError: One client drives several hosts, as on a pod. `agree` needs a process on each.

    Example:
        >>> import numpy as np
        >>> import tpuinput.tf
        >>> maximum = tpuinput.tf.agree()  # With one host, the maximum is the array itself.
        >>> maximum(np.array([3, 1], np.int32)).tolist()
        [3, 1]
    """
    strategy = checked_strategy(strategy)
    hosts, num_hosts = local_hosts(strategy), topology_of(strategy).num_hosts
    if len(hosts) > 1:
        raise SpecError(
            f"agree needs one process on each host, but this {type(strategy).__name__} drives "
            f'{len(hosts)} hosts from one. Raise the limits, or set on_overflow="drop".'
        )
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise SpecError(f"timeout must be a number of seconds above 0, or None, not {timeout!r}.")
    group_key, lock = next(_group_keys), threading.Lock()
    # An instance key can only ever be used with one shape, so there is one for each length.
    # TensorFlow names a collective's messages by that key alone, so the groups must not share any.
    first_key = 2**30 + group_key % 2**10 * 2**20
    instance_keys: dict[int, int] = defaultdict(itertools.count(first_key).__next__)

    def reduce(values: Array) -> Array:
        with tf.device(hosts[0].device):
            result: Array = tf.raw_ops.CollectiveReduceV2(
                input=values,
                group_size=num_hosts,
                group_key=group_key,
                instance_key=instance_keys[len(values)],
                ordering_token=[],
                merge_op="Max",
                final_op="Id",
                timeout_seconds=timeout or 0,
            ).numpy()
        return result

    def maximum(array: Array) -> Array:
        values = np.asarray(array).copy()
        if values.ndim != 1 or values.dtype != np.int32 or len(values) > MAX_LENGTH:
            raise ShapeError(
                f"agree takes a 1-D int32 array of at most {MAX_LENGTH} values, not {values.dtype} "
                f"of shape {values.shape}."
            )
        if num_hosts == 1:
            return values
        with lock:
            # Hosts that came with different lengths would wait for each other for ever.
            longest, shortest = np.abs(reduce(np.array([len(values), -len(values)], np.int32)))
            if longest != shortest:
                raise ShapeError(
                    f"The hosts gave agree arrays of {shortest} and of {longest} values. "
                    "Give every host the same plan."
                )
            return reduce(values) if len(values) else values

    return maximum
