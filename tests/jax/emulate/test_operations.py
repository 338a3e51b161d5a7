"""The emulator beside a plain matrix product, in each way that JAX can run it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax_tpu_embedding.sparsecore.lib.core import input_preprocessing
from jax_tpu_embedding.sparsecore.lib.core.primitives import sparse_dense_matmul_csr as csr
from jax_tpu_embedding.sparsecore.lib.core.primitives import (
    sparse_dense_matmul_grad_with_sgd as sgd,
)
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

import tpuinput
import tpuinput.jax
from tests.jax.emulate.jobs import FIRST_RELEASE, Job, assert_close, tiled
from tpuinput import FeatureSpec, Plan, TableSpec, Topology
from tpuinput.jax._emulate import lowering, operations

pytestmark = pytest.mark.usefixtures("emulation_ends")
SGD = embedding_spec.SGDOptimizerSpec(0.5)
LOOK_UP = csr.tpu_sparse_dense_matmul_csr_primitive.bind
SGD_UPDATE = sgd.tpu_sparse_dense_matmul_grad_with_sgd_primitive.bind


def after_sgd(job, gradients=None):
    return {k: job.tables[k] - 0.5 * g for k, g in job.table_gradients(gradients).items()}


@pytest.mark.parametrize(
    ("tpu", "options"),
    [("v5p-8", {}), ("v5p-8", {"layout": "contiguous"}), ("v6e-1", {}), ("tpu7x-8", {"split": 1})],
)
def test_lookup_and_update_under_jit(tpu, options):
    job = Job(tpu, optimizer=SGD, **options)
    assert (job.packed.num_minibatches > 1) == ("split" in options)
    activations, tables = job.step(job.look_up(), job.update(check_vma=True))
    assert_close(activations, job.activations())
    assert_close(tables, after_sgd(job))


@pytest.mark.parametrize("past_int32", [False, True])
def test_donated_tables_in_the_tpus_layout_train_for_several_steps(past_int32, monkeypatch):
    if past_int32:
        monkeypatch.setattr(operations, "INT32_MAX", 0)
    job = Job(optimizer=embedding_spec.AdagradOptimizerSpec(0.5, initial_accumulator_value=0.1))
    step = jax.jit(job.update(), out_shardings=tiled(job.mesh), donate_argnums=2)
    variables = jax.jit(lambda same: same, out_shardings=tiled(job.mesh))(job.variables())
    tables, gradients = job.tables, job.table_gradients()
    for count in (1, 2, 3):
        variables = step(job.gradients, job.inputs, variables)
        squares = {k: 0.1 + count * g**2 for k, g in gradients.items()}
        tables = {k: tables[k] - 0.5 * g / np.sqrt(squares[k]) for k, g in gradients.items()}
        for found, expected in zip(jax.tree.leaves(variables), (tables, squares), strict=True):
            assert_close(job.unstacked(found), expected)


def test_row_pointers_for_only_the_minibatches_in_use():
    mesh = Mesh(np.array(tpuinput.jax.emulate("v5p-8")[:1]), ("x",))
    random, bounds = np.random.default_rng(0), {"max_ids_per_partition": 16}
    bounds |= {"max_unique_ids_per_partition": 16}
    ids = [random.integers(low, low + 16, (8, 3), np.int32) for low in (0, 16, 32)]
    weights = [random.random((8, 3), np.float32) for _ in ids]
    buffers = input_preprocessing.preprocess_sparse_dense_matmul_input(
        ids, weights, mesh, num_sc_per_device=4, enable_minibatching=True, **bounds
    )
    assert len(buffers[0]) == 3 * 4 * 8
    counts = np.zeros((8, 48))
    np.add.at(counts, (np.arange(8)[:, None], np.hstack(ids)), np.hstack(weights))
    table, order = random.random((48, 8), np.float32), np.arange(48).reshape(-1, 4).T.ravel()

    @jax.jit
    def step(pointers, count):
        given = (pointers, *buffers[1:], count, table[order])
        options = bounds | {"enable_minibatching": True}
        found = LOOK_UP(*given, device_batch_size=8, **options)
        return found, SGD_UPDATE(*given, found, np.float32(0.5), **options)

    found, updated = step(buffers[0], np.int32(3))
    np.testing.assert_allclose(found, counts @ table, rtol=1e-5)
    np.testing.assert_allclose(updated, (table - 0.5 * counts.T @ counts @ table)[order], atol=1e-5)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="the 3 that they have row"):
        jax.block_until_ready(step(buffers[0], np.int32(4)))
    with pytest.raises(tpuinput.ShapeError, match=r"95 row pointers.* 32 pointers a minibatch"):
        step(np.asarray(buffers[0])[1:], np.int32(3))


@pytest.mark.parametrize("minibatches", [False, True])
def test_the_peers_own_buffers(minibatches):
    job = Job(split=minibatches)
    ragged = [{k: np.array(v, object) for k, v in part.items()} for part in (job.ids, job.weights)]
    ragged[0] = {k: np.array([r.astype(np.int32) for r in v], object) for k, v in ragged[0].items()}
    inputs, _ = embedding.preprocess_sparse_dense_matmul_input(
        *ragged, job.specs, 4, 4, enable_minibatching=minibatches
    )
    assert (inputs.num_minibatches[0] > 1) == minibatches
    assert_close(jax.jit(job.look_up())(inputs, job.variables()), job.activations())


def test_eagerly_on_one_device_and_under_shard_map():
    job = Job(Topology(1, 1, 4), optimizer=SGD)
    arguments = (job.inputs, job.variables(), job.specs)
    assert_close(embedding.tpu_sparse_dense_matmul(*arguments, **job.options), job.activations())
    updated = embedding.tpu_sparse_dense_matmul_grad(job.gradients, *arguments)
    assert_close(job.unstacked(updated[job.stack].table), after_sgd(job))
    job = Job()
    assert_close(job.look_up()(job.inputs, job.variables()), job.activations())


def test_under_pmap_and_a_mesh_of_two_axes():
    job = Job()
    look_up = functools.partial(
        embedding.tpu_sparse_dense_matmul, feature_specs=job.specs, **job.options
    )
    variables = jax.tree.map(np.asarray, job.variables())
    found = jax.pmap(look_up, devices=job.devices)(
        tpuinput.jax.to_input(job.packed, has_leading_dimension=True),
        jax.tree.map(lambda table: table.reshape(4, -1, 8), variables),
    )
    assert_close(jax.tree.map(np.concatenate, jax.device_get(found)), job.activations())
    mesh, both = Mesh(np.reshape(job.devices, (2, 2)), ("b", "a")), P(("b", "a"))
    mapped = jax.shard_map(look_up, mesh=mesh, in_specs=both, out_specs=both, check_vma=False)
    assert_close(jax.jit(mapped)(job.inputs, variables), job.activations())


@pytest.mark.skipif(not hasattr(embedding, "_unstack_activations_with_primitive"), reason="0.1")
def test_the_primitives_that_unstack_and_stack():
    job = Job(optimizer=SGD)
    activations, tables = job.step(
        job.look_up(use_activation_unstack_primitive=True),
        job.update(use_gradient_stacking_primitive=True),
    )
    assert_close(activations, job.activations())
    assert_close(tables, after_sgd(job))


def test_rows_are_quantised_before_they_are_combined():
    job = Job()
    config = embedding_spec.QuantizationConfig(min_value=-1.0, max_value=2.0, num_buckets=7)
    for spec in job.specs.values():
        stack = spec.table_spec.stacked_table_spec
        spec.table_spec.stacked_table_spec = stack.replace(quantization_config=config)
    levels = np.linspace(-1, 2, 7)
    rounded = {k: levels[abs(t[..., None] - levels).argmin(-1)] for k, t in job.tables.items()}
    assert_close(jax.jit(job.look_up())(job.inputs, job.variables()), job.activations(rounded))


@pytest.mark.skipif(FIRST_RELEASE, reason="jax-tpu-embedding 0.1.0 takes only 2-D tables")
def test_a_table_of_one_dimension():
    job = Job(Topology(1, 1, 4))
    (limits,) = job.plan.limits.values()
    bounds = {key: value for key, value in vars(limits).items() if key.startswith("max")}
    buffers = (*(part[0] for part in job.packed.buffers[job.stack]), np.int32(1))

    @jax.jit
    def step(table):
        found = LOOK_UP(*buffers, table, device_batch_size=96, **bounds)
        return found, SGD_UPDATE(*buffers, table, found, np.float32(0.5), **bounds)

    table = np.asarray(job.stacked())
    wide, narrow = jax.device_get([step(table), step(table[:, 0])])
    np.testing.assert_allclose(narrow[0], wide[0][:, 0], atol=1e-6, strict=True)
    np.testing.assert_allclose(narrow[1], wide[1][:, 0], atol=1e-4, strict=True)


def test_every_primitive_of_the_installed_release_is_covered():
    rules = [lowering.rule_for(primitive) for primitive in lowering.peer_primitives()]
    assert len(rules) >= 8 and lowering._unknown not in rules


def test_buffers_that_the_chip_would_misread_raise():
    job = Job(split=True)
    variables, look_up = job.variables(), jax.jit(job.look_up())

    def broken(**changes):
        parts = job.inputs.sparse_dense_matmul_input._asdict()
        changed = {key: jax.tree.map(change, parts[key]) for key, change in changes.items()}
        return job.inputs.replace(
            sparse_dense_matmul_input=embedding.SparseDenseMatmulInput(**parts | changed)
        )

    loose = dataclasses.replace(job.plan.limits[job.stack], max_unique_ids_per_partition=99)
    plan = dataclasses.replace(job.plan, limits={job.stack: loose})
    cases = {
        "need max_unique_ids_per_partition=.*compiled for 3": tpuinput.jax.to_input(
            tpuinput.pack(plan, job.cleaned)
        ),
        "ids outside the table": broken(lhs_embedding_ids=lambda ids: ids | 1024),
        "sample ids outside": broken(lhs_sample_ids=lambda ids: ids | 1024),
        "row pointers that fall": broken(lhs_row_pointers=lambda ends: -1 - ends),
        "need max_ids_per_partition": broken(
            lhs_row_pointers=lambda ends: ends * 0 + 40,
            lhs_embedding_ids=np.zeros_like,
            lhs_sample_ids=np.zeros_like,
        ),
        "from 1 to 2 minibatches": job.inputs.replace(num_minibatches=np.int32([1, 1, 2, 1])),
    }
    for message, inputs in cases.items():
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.block_until_ready(look_up(inputs, variables))
    assert_close(look_up(job.inputs, variables), job.activations())
    with pytest.raises(tpuinput.ShapeError, match=r"under jax\.shard_map"):
        embedding.tpu_sparse_dense_matmul(job.inputs, variables, job.specs, **job.options)


def test_what_a_tpu_gets_is_unchanged(monkeypatch):
    job = Job(optimizer=SGD)

    def for_tpu():
        jax.clear_caches()
        traced = jax.jit(job.update()).trace(job.gradients, job.inputs, job.variables())
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    emulating = for_tpu()
    for primitive in set(lowering.peer_primitives()):
        monkeypatch.delitem(jax.interpreters.mlir._platform_specific_lowerings["cpu"], primitive)
    assert emulating == for_tpu() and "SparseDenseMatmulGradOpWithOptimizerUpdate" in emulating


def test_a_step_needs_no_more_memory_for_10_million_rows():
    mesh = Mesh(np.array(tpuinput.jax.emulate("v5p-8")), ("x",))

    def scratch(rows, layout):
        plan = Plan(FeatureSpec(TableSpec("t", rows, 16)), Topology(1, 4, 4), global_batch_size=256)
        plan = dataclasses.replace(plan, limits={"t": tpuinput.Limits(16, 16)})
        specs = tpuinput.jax.to_feature_specs(plan, optimizer=embedding_spec.AdagradOptimizerSpec())

        def step(inputs, variables):
            found = embedding.tpu_sparse_dense_matmul(
                inputs, variables, specs, global_device_count=4
            )
            return embedding.tpu_sparse_dense_matmul_grad(found, inputs, variables, specs)

        table = jax.ShapeDtypeStruct((plan.stacks["t"].padded_vocabulary_size, 16), jnp.float32)
        inputs = tpuinput.jax.to_input(tpuinput.pack(plan, np.arange(256)))
        mapped = jax.shard_map(step, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
        jitted = jax.jit(
            mapped, in_shardings=(None, layout), out_shardings=layout, donate_argnums=1
        )
        lowered = jitted.lower(inputs, {"t": embedding.EmbeddingVariables(table, (table,))})
        memory = lowered.compile().memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    assert scratch(10_000_000, None) == scratch(10_000, None) < 2**20
    assert scratch(10_000_000, tiled(mesh)) < 2**20


def test_devices_that_cannot_stand_for_the_tpu(monkeypatch):
    with pytest.warns(UserWarning, match="8 CPU device.*makes the 16 devices"):
        assert len(tpuinput.jax.emulate("v5p-32")) == 8
    with pytest.raises(tpuinput.SpecError, match="v5e-4 has 0 SparseCores"):
        tpuinput.jax.emulate("v5e-4")
    three = jax.devices()[:3]
    monkeypatch.setattr(jax, "devices", lambda: three)
    with pytest.raises(tpuinput.SpecError, match="3 devices, which is not a power of two"):
        tpuinput.jax.emulate("v5p-8")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(tpuinput.SpecError, match="started on a GPU"):
        tpuinput.jax.emulate("v5p-8")
