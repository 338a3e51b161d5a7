"""jax-tpu-embedding's two preprocessing functions, on our kernel."""

import functools
import reprlib
from typing import Any

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
from numpy.typing import ArrayLike

from tpuinput._batch.id_batch import Array
from tpuinput._pack.minibatches import Agree, maximum_over_hosts
from tpuinput._pack.results import Packed, loads_of
from tpuinput._spec.checks import INT32_MAX, whole_number
from tpuinput._spec.errors import SpecError
from tpuinput._spec.nest import Nest
from tpuinput.jax._compat import AllReduceInterface
from tpuinput.jax._converters import preprocessed
from tpuinput.jax._drop_in.all_reduce import StepAgreement
from tpuinput.jax._drop_in.batches import SparseTensors, pack_plain, read_arrays, read_sparse
from tpuinput.jax._drop_in.peer_specs import PackableSpecs, read_specs
from tpuinput.jax._from_specs import sparsecores_here

_Result = tuple[embedding.PreprocessedInput, embedding.SparseDenseMatmulInputStats]


def preprocess_sparse_dense_matmul_input(
    features: Any,
    features_weights: Any,
    feature_specs: Nest[embedding_spec.FeatureSpec],
    local_device_count: int,
    global_device_count: int,
    *,
    num_sc_per_device: int | None = None,
    sharding_strategy: str = "MOD",
    has_leading_dimension: bool = False,
    allow_id_dropping: bool = False,
    batch_number: int = 0,
    enable_minibatching: bool = False,
    all_reduce_interface: AllReduceInterface | Agree | None = None,
) -> _Result:
    """Packs one host's batch: a drop-in for the function of this name in jax-tpu-embedding.

    It takes the same arguments and returns the same types, so only the import changes. Where the
    original aborts the process or packs bad input, this function raises a `ValueError` that names
    the feature or the stack. The first two rows apply without `allow_id_dropping`.

    | Input | jax-tpu-embedding | tpuinput |
    |---|---|---|
    | A partition over its limit | aborts | `CapacityError` with the limit needed |
    | A buffer that is too small | drops ids | `CapacityError` with the size needed |
    | A suggested buffer larger than the limits can fill | aborts | `SpecError` |
    | A batch that does not divide over the SparseCores | aborts | `ShapeError` |
    | Rows that are not this host's share of `output_shape` | packs them | `ShapeError` |
    | An id outside its table, or a float id | packs it | `BatchError` with the row |
    | Weights that do not line up with their ids | packs them | `BatchError` with the row |
    | `mean` over weights that sum to 0 | NaN gains | a zero vector |
    | A `batch_number` that the all-reduce has seen before | aborts (0.2) | works |
    | Memory past the last row pointer | uninitialized | padding, or zeros |

    With one minibatch, the statistics equal the original's, and so do the buffers up to the last
    row pointer. With several, the buffers hold the same entries and give the same activations, but
    tpuinput assigns ids to minibatches with its own hash. So the number of minibatches can differ.
    When even 64 minibatches cannot hold a batch, the ids that are dropped can differ too, and one
    function may fit a batch that the other does not.

    For minibatches on several hosts, every host must preprocess with tpuinput, and needs one of
    these as `all_reduce_interface`:

    - `tpuinput.jax.agree` finds the fewest minibatches. It needs `jax.distributed.initialize()`,
      and all hosts must pack their steps in the same order. Unequal `batch_number`s raise
      `SpecError`.
    - `embedding.get_all_reduce_interface(...)` is jax-tpu-embedding's gRPC service, which pairs
      steps by `batch_number`. Every host's service must be up before the first step. It exchanges
      only one bit for each possible split point, so it can give more minibatches.

    The function takes no devices, so it cannot check the order of your mesh. `emulate` does.

    Args:
        features: This host's ids, in the structure of `feature_specs`. Each feature is a 2-D array,
            an object array of arrays, or any other form that `tpuinput.to_ids` accepts.
        features_weights: One weight for each id, in the same structure. None makes all weights 1.
        feature_specs: A nest of jax-tpu-embedding's `FeatureSpec`, prepared for training. They are
            read on every call, so updated limits take effect at once.
        local_device_count: The number of devices on this host.
        global_device_count: The number of devices on all hosts, a power of two.
        num_sc_per_device: The number of SparseCores on a device. None asks JAX's first device.
        sharding_strategy: How ids are assigned to SparseCores. Only `"MOD"` exists.
        has_leading_dimension: True makes each array `[local_device_count, n]`, for `jax.pmap`.
        allow_id_dropping: Whether to drop and count the ids that exceed a limit.
        batch_number: Identifies the step in the all-reduce. All hosts must give the same number.
        enable_minibatching: Whether to split a batch that exceeds a limit into minibatches. If
            `allow_id_dropping` is also set, only the ids that no split can fit are dropped.
        all_reduce_interface: How several hosts agree on their minibatches: `tpuinput.jax.agree`, or
            the result of `embedding.get_all_reduce_interface`.

    Returns:
        jax-tpu-embedding's `PreprocessedInput` and `SparseDenseMatmulInputStats`.

    Raises:
        BatchError: An id is outside its table, or a weight is missing or not finite.
        CapacityError: The batch exceeds a limit. The message gives the value that it needs.
        ShapeError: The batch does not have the structure or the rows of `feature_specs`.
        SpecError: A spec or another argument is wrong.

    Example:
        >>> import numpy as np
        >>> from tpuinput.jax import preprocess_sparse_dense_matmul_input as preprocess
        >>> from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
        >>> table = embedding_spec.TableSpec(
        ...     name="items", vocabulary_size=1000, embedding_dim=8, combiner="sum",
        ...     initializer=None, optimizer=embedding_spec.SGDOptimizerSpec())
        >>> specs = [embedding_spec.FeatureSpec(
        ...     name="seen", table_spec=table, input_shape=(2, 3), output_shape=(2, 8))]
        >>> embedding.prepare_feature_specs_for_training(specs, 1, num_sc_per_device=2)
        >>> ids = np.array([[2, 4, 6], [1, 2, 3]])
        >>> inputs, stats = preprocess([ids], None, specs, 1, 1, num_sc_per_device=2)
        >>> int(stats.max_ids_per_partition["items"].max())
        3
    """
    if str(sharding_strategy).upper() != "MOD":
        raise SpecError(f'sharding_strategy must be "MOD", not {reprlib.repr(sharding_strategy)}.')
    if num_sc_per_device is None:
        advice = "Pass num_sc_per_device: 4 for v5p, 2 for v6e and TPU7x."
        num_sc_per_device = sparsecores_here(advice)
    leaves, structure = jax.tree_util.tree_flatten(feature_specs)
    devices = local_device_count, global_device_count, num_sc_per_device
    specs = read_specs(leaves, devices, bool(allow_id_dropping), bool(enable_minibatching))
    agree = _agreement(specs, all_reduce_interface, batch_number) if enable_minibatching else None
    if sparse := isinstance(features, SparseTensors):
        read = functools.partial(read_sparse, specs, structure, features)
    else:
        read = functools.partial(read_arrays, specs, structure, features, features_weights)
    packed = (
        None if sparse or features_weights is not None else pack_plain(specs, structure, features)
    )
    packed = packed or specs.engine.pack(read, agree=agree, with_loads=True)
    # The originals differ in the type of num_minibatches.
    return preprocessed(packed, has_leading_dimension, np.int32 if sparse else int), _stats(packed)


def preprocess_sparse_dense_matmul_input_from_sparse_tensor(
    indices: Nest[ArrayLike],
    values: Nest[ArrayLike],
    dense_shapes: Nest[ArrayLike],
    feature_specs: Nest[embedding_spec.FeatureSpec],
    local_device_count: int,
    global_device_count: int,
    *,
    num_sc_per_device: int | None = None,
    sharding_strategy: str = "MOD",
    has_leading_dimension: bool = False,
    allow_id_dropping: bool = False,
    batch_number: int = 0,
    enable_minibatching: bool = False,
    all_reduce_interface: AllReduceInterface | Agree | None = None,
) -> _Result:
    """Packs one host's sparse tensors: a drop-in for jax-tpu-embedding's function of this name.

    All weights are 1. `preprocess_sparse_dense_matmul_input` lists the differences from the
    original, and explains minibatches on several hosts.

    Args:
        indices: For each feature, in the structure of `feature_specs`, an `[n, 2]` array with each
            id's row and column. The ids may come in any order.
        values: For each feature, its `n` ids.
        dense_shapes: For each feature, the number of rows on this host and the width.
        feature_specs: A nest of jax-tpu-embedding's `FeatureSpec`, prepared for training. They are
            read on every call, so updated limits take effect at once.
        local_device_count: The number of devices on this host.
        global_device_count: The number of devices on all hosts, a power of two.
        num_sc_per_device: The number of SparseCores on a device. None asks JAX's first device.
        sharding_strategy: How ids are assigned to SparseCores. Only `"MOD"` exists.
        has_leading_dimension: True makes each array `[local_device_count, n]`, for `jax.pmap`.
        allow_id_dropping: Whether to drop and count the ids that exceed a limit.
        batch_number: Identifies the step in the all-reduce. All hosts must give the same number.
        enable_minibatching: Whether to split a batch that exceeds a limit into minibatches. If
            `allow_id_dropping` is also set, only the ids that no split can fit are dropped.
        all_reduce_interface: How several hosts agree on their minibatches: `tpuinput.jax.agree`, or
            the result of `embedding.get_all_reduce_interface`.

    Returns:
        jax-tpu-embedding's `PreprocessedInput` and `SparseDenseMatmulInputStats`.

    Raises:
        BatchError: An id is outside its table.
        CapacityError: The batch exceeds a limit. The message gives the value that it needs.
        ShapeError: The batch does not have the structure or the rows of `feature_specs`.
        SpecError: A spec or another argument is wrong.

    Example:
        >>> import tpuinput.jax
        >>> from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
        >>> table = embedding_spec.TableSpec(
        ...     name="items", vocabulary_size=1000, embedding_dim=8, combiner="sum",
        ...     initializer=None, optimizer=embedding_spec.SGDOptimizerSpec())
        >>> specs = [embedding_spec.FeatureSpec(
        ...     name="seen", table_spec=table, input_shape=(2, 3), output_shape=(2, 8))]
        >>> embedding.prepare_feature_specs_for_training(specs, 1, num_sc_per_device=2)
        >>> preprocess = tpuinput.jax.preprocess_sparse_dense_matmul_input_from_sparse_tensor
        >>> indices, values, shapes = [[[0, 0], [0, 1], [1, 0]]], [[2, 4, 7]], [[2, 3]]
        >>> inputs, stats = preprocess(indices, values, shapes, specs, 1, 1, num_sc_per_device=2)
        >>> int(stats.max_ids_per_partition["items"].max())
        2
    """
    return preprocess_sparse_dense_matmul_input(
        SparseTensors(indices, values, dense_shapes),
        None,
        feature_specs,
        local_device_count,
        global_device_count,
        num_sc_per_device=num_sc_per_device,
        sharding_strategy=sharding_strategy,
        has_leading_dimension=has_leading_dimension,
        allow_id_dropping=allow_id_dropping,
        batch_number=batch_number,
        enable_minibatching=enable_minibatching,
        all_reduce_interface=all_reduce_interface,
    )


def _stats(packed: Packed) -> embedding.SparseDenseMatmulInputStats:
    loads, names = loads_of(packed), packed.buffers
    # Not strict: that would run each array to its IndexError, which is slow.
    return embedding.SparseDenseMatmulInputStats(
        dict(zip(names, loads.max_ids, strict=False)),
        dict(zip(names, loads.max_unique_ids, strict=False)),
        dict(zip(names, loads.padded_totals, strict=False)),
        {name: stats.overflow_ids for name, stats in packed.stats.items()},
    )


def _agreement(
    specs: PackableSpecs, interface: AllReduceInterface | Agree | None, batch_number: int
) -> Agree | None:
    if interface is None:
        if (hosts := specs.engine.topology.num_hosts) > 1:
            raise SpecError(
                f"enable_minibatching on {hosts} hosts needs all_reduce_interface, because all "
                "hosts must make the same minibatches. Pass "
                "embedding.get_all_reduce_interface(...) or tpuinput.jax.agree."
            )
        return None
    number = whole_number("batch_number", batch_number, minimum=-(2**63), maximum=2**63)
    if isinstance(interface, AllReduceInterface):
        return StepAgreement(interface, number)
    if not callable(interface):
        raise SpecError(
            "all_reduce_interface must come from embedding.get_all_reduce_interface, or be a "
            f"function such as tpuinput.jax.agree, not {reprlib.repr(interface)}."
        )
    return functools.partial(_agree_on_step, interface, number)


def _agree_on_step(agree: Agree, batch_number: int, ours: Array) -> Array:
    """`agree` pairs the hosts' calls by their order, so the step's number travels with each."""
    step = batch_number % INT32_MAX
    agreed = maximum_over_hosts(agree, np.array([*ours, step, INT32_MAX - step], np.int32))
    if agreed[-2] != INT32_MAX - agreed[-1]:
        raise SpecError(
            f"This host is packing batch_number {batch_number}, and another host another. With "
            "agree, all hosts must pack their steps in one order, so use one thread. Or pass "
            "embedding.get_all_reduce_interface(...), which pairs steps by their numbers."
        )
    return agreed[:-2]
