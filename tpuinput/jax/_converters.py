"""From a `Plan` and a `Packed` to jax-tpu-embedding's own types."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.nn.initializers import Initializer
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec
from jax_tpu_embedding.sparsecore.lib.nn.embedding_spec import OptimizerSpec, StackedTableSpec

from tpuinput._batch.id_batch import Array
from tpuinput._pack.pack import check_packable
from tpuinput._pack.results import Packed
from tpuinput._plan.limits import buffer_size, full_buffer_size
from tpuinput._plan.memory import replicated_tables
from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import Stack, members_of, padded_rows
from tpuinput._spec.checks import per_table
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import TableSpec, samples_per_row
from tpuinput._spec.topology import num_sparsecores
from tpuinput.jax._reordered_plan import check_complete


def to_feature_specs(
    plan: Plan,
    *,
    optimizer: OptimizerSpec | Mapping[str, OptimizerSpec | None] | None = None,
    initializer: Initializer | Mapping[str, Initializer | None] | None = None,
) -> Any:
    """Returns jax-tpu-embedding's feature specs for a plan, stacked and prepared for training.

    Pass them, with the result of `to_input` or the `"packed"` of `feed`, to
    `embedding.tpu_sparse_dense_matmul` and `embedding.tpu_sparse_dense_matmul_grad`.

    | In the plan | In jax-tpu-embedding |
    |---|---|
    | A feature's path | The spec's `name` |
    | A sequence feature | `output_shape=(batch * max_length, dim)`. Reshape its activations. |
    | A stack | A `StackedTableSpec`, with one optimizer for all its tables |
    | `buffer_size_per_core` | `suggested_coo_buffer_size_per_device` |
    | `layout="contiguous"` | Pass `enable_minibatching=True` to the lookup and the update. |

    Args:
        plan: A plan with SparseCores and limits.
        optimizer: An `embedding_spec.OptimizerSpec`, or a dict with one for each table by name. The
            tables of a stack must have equal optimizers. The default is `SGDOptimizerSpec()`.
        initializer: A JAX initializer, or a dict with one for each table by name. The default is a
            truncated normal with a standard deviation of `dim ** -0.5`, as in TensorFlow.

    Returns:
        An `embedding_spec.FeatureSpec` for each feature, in the structure of `plan.features`. A
        feature whose table is under `replicate_below` has None, which JAX's trees skip.

    Raises:
        SpecError: The plan has no SparseCores or no limits, an optimizer is not one of
            jax-tpu-embedding's, or two tables of a stack have different optimizers.

    Example:
        >>> import tpuinput.jax
        >>> features = {"item": tpuinput.FeatureSpec(tpuinput.TableSpec("items", 1000, 16))}
        >>> topology = tpuinput.Topology.from_name("v5p-8")
        >>> limits = {"items": tpuinput.Limits(8, 8)}
        >>> plan = tpuinput.Plan(features, topology, global_batch_size=64, limits=limits)
        >>> spec = tpuinput.jax.to_feature_specs(plan)["item"]
        >>> spec.name, spec.output_shape, spec.table_spec.max_ids_per_partition
        ('item', (64, 16), 8)
    """
    check_packable(plan)
    names, optional = view_of(plan).tables, [table.name for table in replicated_tables(plan)]
    optimizers = per_table("optimizer", optimizer, names, optional=optional)
    initializers = per_table("initializer", initializer, names, optional=optional)
    for name, value in optimizers.items():
        if value is None:
            optimizers[name] = embedding_spec.SGDOptimizerSpec()
        elif not isinstance(value, OptimizerSpec):
            raise SpecError(
                f'The optimizer of table "{name}" must be one of jax-tpu-embedding\'s, such as '
                f"embedding_spec.SGDOptimizerSpec(), not {reprlib.repr(value)}."
            )

    shards = num_sparsecores(plan.topology)
    features: dict[int, embedding_spec.FeatureSpec] = {}
    for stack in plan.stacks.values():
        stacked = _stacked_table(plan, stack, optimizers)
        tables: dict[str, embedding_spec.TableSpec] = {}
        for member in members_of(stack):
            table = member.spec.table
            if table.name not in tables:
                tables[table.name] = _table(table, initializers[table.name], stacked)
                tables[table.name].setting_in_stack = embedding_spec.TableSettingInStack(
                    stack_name=stack.name,
                    padded_vocab_size=padded_rows(table, plan.topology),
                    padded_embedding_dim=stack.padded_dim,
                    row_offset_in_shard=member.row_offset,
                    shard_rotation=member.rotation,
                )
            rows = plan.global_batch_size * samples_per_row(member.spec)
            width = 1 if member.spec.sequence else member.spec.max_length or 1
            feature = features[member.index] = embedding_spec.FeatureSpec(
                name=member.path,
                table_spec=tables[table.name],
                input_shape=(rows, width),
                output_shape=(rows, table.dim),
            )
            feature.id_transformation = embedding_spec.FeatureIdTransformation(
                row_offset=member.sample_offset * shards,
                col_offset=member.row_offset * shards,
                col_shift=member.rotation,
            )
    return view_of(plan).structure.unflatten(map(features.get, range(len(view_of(plan).specs))))


def to_input(packed: Packed, *, has_leading_dimension: bool = False) -> embedding.PreprocessedInput:
    """Returns the result of `tpuinput.pack` as jax-tpu-embedding's `PreprocessedInput`.

    Args:
        packed: The result of `tpuinput.pack`.
        has_leading_dimension: True makes each array `[cores_per_host, n]`, for `jax.pmap`. By
            default the arrays are flat, for `jax.jit`.

    Returns:
        The input of the lookup and the update. Its arrays are views of the packed buffers.

    Raises:
        SpecError: `packed` is not from `pack`, or its plan came from `from_feature_specs` with only
            some of a stack's features, so that the buffers do not fit those specs.

    Example:
        >>> import tpuinput.jax
        >>> features = {"item": tpuinput.FeatureSpec(tpuinput.TableSpec("items", 1000, 16))}
        >>> topology = tpuinput.Topology.from_name("v5p-8")
        >>> limits = {"items": tpuinput.Limits(8, 8)}
        >>> plan = tpuinput.Plan(features, topology, global_batch_size=64, limits=limits)
        >>> packed = tpuinput.pack(plan, {"item": list(range(64))})
        >>> inputs = tpuinput.jax.to_input(packed, has_leading_dimension=True)
        >>> inputs.lhs_gains["items"].shape  # One row for each of the 4 cores.
        (4, 512)
    """
    if not isinstance(packed, Packed):
        raise SpecError(f"to_input takes the result of pack, not {reprlib.repr(packed)}.")
    check_complete(packed)
    return preprocessed(packed, has_leading_dimension, np.int32)


def preprocessed(
    packed: Packed, has_leading_dimension: bool, count_type: type
) -> embedding.PreprocessedInput:
    """Does the work of `to_input`. `count_type` is the type of `num_minibatches`."""
    cores = len(next(iter(packed.buffers.values())).gains)
    columns: list[Iterable[Array]] = list(zip(*packed.buffers.values(), strict=True))
    if not has_leading_dimension:
        columns = [map(np.ndarray.ravel, column) for column in columns]
    parts = [dict(zip(packed.buffers, column, strict=True)) for column in columns]
    count: Array = np.empty((cores, 1) if has_leading_dimension else cores, count_type)
    count.fill(packed.num_minibatches)
    return embedding.PreprocessedInput(embedding.SparseDenseMatmulInput(*parts), count)


def _stacked_table(
    plan: Plan, stack: Stack, optimizers: Mapping[str, OptimizerSpec]
) -> StackedTableSpec:
    first = stack.tables[0].name
    for table in stack.tables[1:]:
        if optimizers[table.name] != optimizers[first]:
            raise SpecError(
                f'stack "{stack.name}": tables "{first}" and "{table.name}" have different '
                "optimizers, and a stack has one. Put them in different stacks."
            )
    limits = plan.limits[stack.name]
    suggested = None
    if limits.buffer_size_per_core is not None:
        # jax-tpu-embedding aborts on a buffer with more room than the limits can fill.
        suggested = min(
            buffer_size(stack.name, limits, plan.topology, plan.layout),
            full_buffer_size(limits.max_ids_per_partition, plan.topology, plan.layout),
        )
    return StackedTableSpec(
        stack_name=stack.name,
        stack_vocab_size=stack.padded_vocabulary_size,
        stack_embedding_dim=stack.padded_dim,
        optimizer=optimizers[first],
        combiner=stack.combiner,
        total_sample_count=plan.global_batch_size
        * sum(samples_per_row(member.spec) for member in members_of(stack)),
        max_ids_per_partition=limits.max_ids_per_partition,
        max_unique_ids_per_partition=limits.max_unique_ids_per_partition,
        suggested_coo_buffer_size_per_device=suggested,
    )


def _table(
    table: TableSpec, initializer: Initializer | None, stacked: StackedTableSpec
) -> embedding_spec.TableSpec:
    if initializer is None:
        initializer = jax.nn.initializers.truncated_normal(table.dim**-0.5)
    spec = embedding_spec.TableSpec(
        name=table.name,
        vocabulary_size=table.vocabulary_size,
        embedding_dim=table.dim,
        initializer=initializer,
        optimizer=stacked.optimizer,
        combiner=table.combiner,
        max_ids_per_partition=stacked.max_ids_per_partition,
        max_unique_ids_per_partition=stacked.max_unique_ids_per_partition,
        suggested_coo_buffer_size_per_device=stacked.suggested_coo_buffer_size_per_device,
    )
    spec.stacked_table_spec = stacked
    return spec
