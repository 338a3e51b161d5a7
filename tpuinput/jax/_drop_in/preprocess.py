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
    """Packs one host's batch, as the function of this name in jax-tpu-embedding does.

    Where that function aborts the process, or silently packs bad input, this one raises.

    Args:
        features: This host's ids, in the structure of `feature_specs`: for each feature a 2-D
            array, an object array of arrays, or any other form that `tpuinput.to_ids` takes.
        features_weights: One weight for each id, in the same structure, or None for all 1.
        feature_specs: jax-tpu-embedding's `FeatureSpec`s, prepared for training. They are read on
            every call, so updated limits take effect at once.
        local_device_count: The devices of this host.
        global_device_count: The devices of all hosts.
        num_sc_per_device: The SparseCores of a device. None asks JAX's first device.
        sharding_strategy: `"MOD"`, the only one.
        has_leading_dimension: Whether each array is `[local_device_count, n]`, for `jax.pmap`.
        allow_id_dropping: Whether to drop and count the ids that pass a limit.
        batch_number: Tells the steps apart in the all-reduce. All hosts must give the same.
        enable_minibatching: Whether to split a batch that passes a limit. With
            `allow_id_dropping` too, only what no split can fit is dropped.
        all_reduce_interface: Needed for minibatching on several hosts: the result of
            `embedding.get_all_reduce_interface`, or an `agree` function such as
            `tpuinput.jax.agree`. Every host must then preprocess with tpuinput.

    Returns:
        jax-tpu-embedding's `PreprocessedInput` and `SparseDenseMatmulInputStats`.

    Raises:
        BatchError: An id is outside its table, or a weight is missing or not finite.
        CapacityError: The batch passes a limit. The message gives the value it needs.
        ShapeError: The batch does not have the structure or the rows of `feature_specs`.
        SpecError: A spec or another argument is wrong.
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
    """Packs one host's sparse tensors, as the function of this name in jax-tpu-embedding does.

    For each feature, in the structure of `feature_specs`, `indices` holds an `[n, 2]` array of
    rows and columns in any order, `values` the `n` ids, and `dense_shapes` the rows and the width.
    All weights are 1. The other arguments, the results and the errors are those of
    `preprocess_sparse_dense_matmul_input`.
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
