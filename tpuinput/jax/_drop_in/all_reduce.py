"""Agrees on minibatches through jax-tpu-embedding's `AllReduceInterface`.

That object has no method that Python can call. Its one user is the library's own preprocessing,
which cuts 64 buckets of ids into minibatches and ORs the 63 possible cuts over all hosts. So we
give that function a tiny made-up batch that needs exactly the cuts we want to send, and read the
pooled cuts from the minibatches it returns. The user's ids never reach it.
"""

import functools
import threading
import weakref
from collections import OrderedDict

import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

from tpuinput._batch.id_batch import Array
from tpuinput._plan.limits import ALIGNMENT, NUM_BUCKETS
from tpuinput._spec.errors import Error
from tpuinput.jax._compat import AllReduceInterface

_original_preprocess = embedding.preprocess_sparse_dense_matmul_input  # `install` replaces it.
_CUTS = NUM_BUCKETS - 1
_SPARSECORES = 2  # The fewest the library takes. All made-up ids are even, and in the first row.
_IDS_PER_BUCKET = 200
_EXCHANGES_PER_STEP = 4  # A step has at most two all-reduces, of at most two exchanges each.
_STEP_KEYS = 2**26  # Twice as many steps, of 4 exchanges and 4 keys each, fill an int32.
_REMEMBERED_STEPS = 2**16
_STRIDE = 41_475_559  # Odd, and _STEP_KEYS over the golden ratio: its multiples lie far apart.


class _StepKeys:
    """Gives each step on one interface a different key: the library aborts if one comes twice."""

    def __init__(self) -> None:
        self._repeats: OrderedDict[int, int] = OrderedDict()

    def take(self, batch_number: int) -> int:
        """Returns the batch number, or for one that came before, a key of a spare range.

        No key depends on the steps with other numbers, which hosts may pack in any order.
        """
        key = batch_number % _STEP_KEYS
        repeats = self._repeats[key] = self._repeats.pop(key, -1) + 1
        if len(self._repeats) > _REMEMBERED_STEPS:
            self._repeats.popitem(last=False)
        return _STEP_KEYS + (key + repeats * _STRIDE) % _STEP_KEYS if repeats else key


_keys: weakref.WeakKeyDictionary[AllReduceInterface, _StepKeys] = weakref.WeakKeyDictionary()
_keys_lock = threading.Lock()


class StepAgreement:
    """The `agree` of one step, for the arrays of `_pack.minibatches.all_reduce_split`.

    An OR cannot carry their maximum, so it returns a bound that makes all hosts cut alike.
    """

    def __init__(self, interface: AllReduceInterface, batch_number: int) -> None:
        self._interface = interface
        with _keys_lock:
            key = _keys.setdefault(interface, _StepKeys()).take(batch_number)
        self._exchange = key * _EXCHANGES_PER_STEP - 1

    def __call__(self, ours: Array) -> Array:
        """Pools how far before the last bucket each minibatch must end, and a failure code."""
        *distances, failure = ours.tolist()
        # A failure asks for every cut. Only then, as no bit is spare, is its code sent.
        wanted = range(1, NUM_BUCKETS) if failure else _halvings(distances, 0, NUM_BUCKETS)
        cuts = self._pool(list(wanted))
        if len(cuts) == _CUTS:
            failure = max(self._pool([failure] if failure else []), default=0)
        ends = np.array([*cuts, NUM_BUCKETS])
        max_ends = np.repeat(ends, np.diff(ends, prepend=0))
        agreed: Array = np.maximum(ours, np.append(NUM_BUCKETS - max_ends, failure))
        return agreed.astype(np.int32)

    def _pool(self, cuts: list[int]) -> list[int]:
        self._exchange += 1
        # The library doubles this number in an int32, and logs advice when it is a round one.
        return union_of_cuts(cuts, self._interface, 2 * self._exchange + 1)


def _halvings(distances: list[int], start: int, end: int) -> list[int]:
    """Halves a run of buckets until each part fits. Such cuts mostly coincide between hosts."""
    if end - start == 1 or end <= NUM_BUCKETS - distances[start]:
        return []
    middle = (start + end) // 2
    return [*_halvings(distances, start, middle), middle, *_halvings(distances, middle, end)]


def union_of_cuts(cuts: list[int], interface: AllReduceInterface | None, key: int) -> list[int]:
    """Returns the numbers from 1 to 63 that any host gave under this key, in order."""
    return _exchange(_one_id_a_bucket(), cuts, interface, key)


def _exchange(
    ids: Array, cuts: list[int], interface: AllReduceInterface | None, key: int
) -> list[int]:
    # Two ids from neighbouring buckets, under a limit of 1, need the cut between them and no other.
    senders = [(_spec(f"cut_{cut}", 1), ids[cut - 1 : cut + 1]) for cut in cuts]
    starts, ends, _ = _minibatches((_spec("all", NUM_BUCKETS), ids), senders, interface, key)
    pooled: list[int] = np.cumsum(ends - starts)[:-1].tolist()
    return pooled


@functools.cache
def _one_id_a_bucket() -> Array:
    """Finds how the library hashes ids, and checks on this host alone that cuts come back."""
    # Under this limit any one bucket fits and no two do, so each becomes a minibatch.
    spec = _spec("probe", _IDS_PER_BUCKET * 3 // 2)
    many = np.arange(NUM_BUCKETS * _IDS_PER_BUCKET, dtype=np.int32) * _SPARSECORES
    starts, _, local_rows = _minibatches((spec, many), [], None, 1)
    ids: Array = local_rows[starts] * _SPARSECORES
    sample = [1, 6, 32, 33, 63]
    if len(ids) != NUM_BUCKETS or _exchange(ids, sample, None, 1) != sample:
        raise Error(
            "This version of jax-tpu-embedding makes minibatches in a way tpuinput does not know, "
            "so its all-reduce cannot be used. Pass all_reduce_interface=tpuinput.jax.agree."
        )
    return ids


def _minibatches(
    watched: tuple[embedding_spec.FeatureSpec, Array],
    others: list[tuple[embedding_spec.FeatureSpec, Array]],
    interface: AllReduceInterface | None,
    key: int,
) -> tuple[Array, Array, Array]:
    """Returns where the watched feature's minibatches start and end, and its local rows."""
    specs, features = [], []
    for spec, ids in (watched, *others):
        rows = np.empty(_SPARSECORES, object)
        rows[0], rows[1] = ids, ids[:0]
        specs.append(spec)
        features.append(rows)
    result, _ = _original_preprocess(
        features,
        None,
        specs,
        1,
        1,
        num_sc_per_device=_SPARSECORES,
        allow_id_dropping=True,  # Nothing overflows; if that changed, it would otherwise abort.
        batch_number=key,
        enable_minibatching=True,
        all_reduce_interface=interface,
    )
    name, count = specs[0].name, int(result.num_minibatches[0])
    pointers = result.lhs_row_pointers[name][: count * ALIGNMENT].reshape(count, ALIGNMENT)
    return np.append(0, pointers[:-1, -1]), pointers[:, 0], result.lhs_embedding_ids[name]


@functools.cache
def _spec(name: str, limit: int) -> embedding_spec.FeatureSpec:
    table = embedding_spec.TableSpec(
        name=f"tpuinput_agreement_{name}",
        vocabulary_size=NUM_BUCKETS * _IDS_PER_BUCKET * _SPARSECORES,
        embedding_dim=ALIGNMENT,
        initializer=None,
        optimizer=embedding_spec.SGDOptimizerSpec(),
        combiner="sum",
        max_ids_per_partition=limit,
        max_unique_ids_per_partition=limit,
        suggested_coo_buffer_size_per_device=NUM_BUCKETS * _SPARSECORES * max(limit, ALIGNMENT),
    )
    spec = embedding_spec.FeatureSpec(
        name=table.name,
        table_spec=table,
        input_shape=(_SPARSECORES, 1),
        output_shape=(_SPARSECORES, ALIGNMENT),
    )
    embedding.prepare_feature_specs_for_training([spec], 1, _SPARSECORES)
    return spec
