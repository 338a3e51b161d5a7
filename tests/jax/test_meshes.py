"""Meshes and slices that SparseCores would get wrong, beside jax-tpu-embedding's own refusal."""

import functools
import re
import types

import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_tpu_embedding.sparsecore.lib.nn import embedding

import tpuinput
import tpuinput.jax
from tests.jax.emulate.jobs import Job, assert_close
from tests.jax.test_feed import CONFIG, labels
from tpuinput import SpecError, Topology
from tpuinput.jax import Restore, Save
from tpuinput.jax._meshes import check_devices, check_one_slice

pytestmark = pytest.mark.usefixtures("emulation_ends")


@pytest.fixture(scope="module")
def four():
    return Job("v6e-4")


@pytest.fixture
def fed(tmp_path):
    """The arguments of `feed`."""
    (tmp_path / "job.toml").write_text(CONFIG)
    rows = tmp_path / "rows.csv"
    rows.write_text("seen,day,label\n" + "".join(f"{row},0,{row}\n" for row in range(32)))
    config = tpuinput.load_config(tmp_path / "job.toml")
    plan = config.plan(limits={"items": tpuinput.Limits(8, 8)})
    return config, rows, plan, Mesh(np.array(jax.devices()[:4]), ("x",))


def chip(number, **more):
    """A chip of a v5p-16, with what `jax.make_mesh` reads of one."""
    coords = (number % 2, number // 2 % 2, number // 4)
    facts = {"platform": "tpu", "device_kind": "TPU v5p", "core_on_chip": 0, "process_index": 0}
    return types.SimpleNamespace(**facts | {"id": number, "coords": coords} | more)


def advised(error, mesh):
    """Runs the message's advice."""
    code = re.search(r"Build the mesh as (.*?\)\))\. ", str(error.value))[1]
    return eval(code, {"jax": jax, "np": np, "mesh": mesh})


def look_up(job, mesh, rows, **options):
    function = functools.partial(
        embedding.tpu_sparse_dense_matmul, feature_specs=job.specs, **job.options
    )
    return jax.shard_map(
        function, mesh=mesh, in_specs=P(rows), out_specs=P(rows), check_vma=False, **options
    )


def on_host(job):
    return job.inputs, jax.device_get(job.variables())


def square(devices):
    return Mesh(np.reshape(devices, (2, 2)), ("a", "b"))


def test_the_order_that_jax_gives_a_tpus_mesh_is_refused_as_the_peer_refuses_it():
    job = Job("v6e-8")
    order = [one.id for one in mesh_utils.create_device_mesh((8,), list(map(chip, range(8))))]
    mesh = Mesh(np.array(jax.devices())[order], ("cores",))

    def by_the_peer(mesh):
        tables, rows = embedding.get_table_specs(job.specs), NamedSharding(mesh, P("cores", None))
        return embedding.init_embedding_variables(jax.random.key(0), tables, rows, 2)

    with pytest.raises(ValueError, match="default device order"):
        by_the_peer(mesh)
    with pytest.raises(SpecError, match=re.escape(f"on the devices {order[:6]}"[:-1])) as error:
        jax.jit(look_up(job, mesh, "cores"))(*on_host(job))
    mesh = advised(error, mesh)
    Save(by_the_peer(mesh), job.plan)
    assert_close(jax.jit(look_up(job, mesh, "cores"))(*on_host(job)), job.activations())


def test_feed_needs_the_order_only_for_sparsecores(fed):
    config, rows, plan, mesh = fed
    expected = labels(tpuinput.jax.feed(*fed))
    wrong = Mesh(square(mesh.devices).devices.T, ("a", "b"))
    with pytest.raises(SpecError, match=r"\[0, 2, 1, 3\].* \[0, 1, 2, 3\].*make_mesh") as error:
        tpuinput.jax.feed(config, rows, plan, wrong)
    for right in (advised(error, wrong), square(jax.devices()[4:])):
        assert labels(tpuinput.jax.feed(config, rows, plan, right)) == expected
    assert labels(tpuinput.jax.feed(config, rows, config.plan("v5e-4"), wrong)) == expected


def test_a_program_that_ran_on_a_right_mesh_is_refused_on_a_wrong_one(four):
    step = jax.jit(look_up(four, None, "x"))
    with jax.set_mesh(four.mesh):
        found = step(*on_host(four))
    assert_close(found, four.activations())
    arguments = on_host(four)
    with jax.set_mesh(Mesh(four.mesh.devices[::-1], ("x",))):
        with pytest.raises(SpecError, match=r"\[3, 2, 1, 0\]"):
            step(*arguments)
        assert jax.jit(lambda x: x + 1)(1) == 2  # A program with no lookup may use any mesh.


def test_an_update_an_eager_call_and_pmap_are_refused_too(four):
    backwards, (inputs, variables) = four.devices[::-1], on_host(four)
    mesh = Mesh(np.array(backwards), ("x",))
    update = functools.partial(embedding.tpu_sparse_dense_matmul_grad, feature_specs=four.specs)
    mapped = jax.shard_map(update, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    with pytest.raises(SpecError, match="in the order"):
        jax.jit(mapped)(four.gradients, inputs, variables)
    with pytest.raises(SpecError, match="in the order"):
        look_up(four, mesh, "x")(inputs, variables)
    function = functools.partial(
        embedding.tpu_sparse_dense_matmul, feature_specs=four.specs, **four.options
    )
    with pytest.raises(SpecError, match="in the order"):
        jax.pmap(function, devices=backwards)(
            tpuinput.jax.to_input(four.packed, has_leading_dimension=True),
            jax.tree.map(lambda table: table.reshape(4, -1, 8), variables),
        )


@pytest.mark.parametrize(
    ("cores", "rows", "options", "message"),
    [
        (2, "a", {"axis_names": {"a"}}, 'not mapped over the mesh\'s "b"'),
        (2, "a", {}, "goes into jax.shard_map as .*'a'"),
        (4, ("b", "a"), {}, "goes into jax.shard_map as .*'b', 'a'"),
    ],
)
def test_a_mesh_that_is_partly_mapped_or_transposed(cores, rows, options, message):
    job = Job(Topology(1, cores, 2))
    with pytest.raises(SpecError, match=rf"{message}.*PartitionSpec\(mesh.axis_names, None\)"):
        jax.jit(look_up(job, square(jax.devices()[:4]), rows, **options))(*on_host(job))


@pytest.mark.parametrize("operation", ["lookup", "update"])
def test_a_table_is_told_from_another_argument_of_its_shape(four, operation):
    inputs, variables = on_host(four)

    def run(gradients, inputs, other, variables):
        if operation == "update":
            return embedding.tpu_sparse_dense_matmul_grad(gradients, inputs, variables, four.specs)
        return embedding.tpu_sparse_dense_matmul(inputs, variables, four.specs, **four.options)

    def lower(other, table):
        mapped = jax.shard_map(
            jax.jit(run),
            mesh=square(four.devices),
            in_specs=(P(("a", "b")), P(("a", "b")), P(other), P(table)),
            out_specs=P(("a", "b")),
            check_vma=False,
        )
        jax.jit(mapped).lower(four.gradients, inputs, variables, variables)

    lower(other=("b", "a"), table=("a", "b"))
    with pytest.raises(SpecError, match=r"goes into jax.shard_map as .*'b', 'a'"):
        lower(other=("a", "b"), table=("b", "a"))


def test_nested_maps_must_split_the_rows_in_the_order_of_the_mesh(four):
    def nested(outer, inner):
        mapped = jax.shard_map(
            look_up(four, None, inner, axis_names={inner}),
            mesh=square(four.devices),
            in_specs=P(outer),
            out_specs=P(outer),
            axis_names={outer},
            check_vma=False,
        )
        return jax.jit(mapped)(*on_host(four))

    assert_close(nested("a", "b"), four.activations())
    with pytest.raises(SpecError, match=r"goes into jax.shard_map as .*'b'.* and then .*'a'"):
        nested("b", "a")


def test_several_axes_are_right_if_all_that_count_split_the_rows(four):
    eager = look_up(four, square(four.devices), ("a", "b"))
    assert_close(eager(*on_host(four)), four.activations())
    mesh = Mesh(np.reshape(four.devices, (1, 4)), ("a", "b"))
    found = jax.jit(look_up(four, mesh, "b"))(*on_host(four))
    assert_close(found, four.activations())


@pytest.mark.parametrize("kind", [Save, Restore])
def test_checkpoints_take_a_stack_only_where_the_chips_need_it(four, kind):
    _, variables = on_host(four)

    def placed(mesh, rows):
        return jax.device_put(variables, NamedSharding(mesh, P(rows, None)))

    mesh, backwards = square(four.devices), square(four.devices[::-1])
    with pytest.raises(SpecError, match=r'table" is on the devices \[3, 2, 1, 0\]') as error:
        kind(placed(backwards, ("a", "b")), four.plan)
    with pytest.raises(SpecError, match=r"\[0, 2, 1, 3\]"):
        kind(placed(mesh, ("b", "a")), four.plan)
    with pytest.raises(SpecError, match="4 parts on 8 devices"):
        kind(placed(Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b")), "b"), four.plan)
    kind(placed(advised(error, backwards), "cores"), four.plan)
    kind(placed(mesh, ("a", "b")), four.plan)
    kind(placed(backwards, None), four.plan)  # Each device has the whole stack.


def test_tpus_say_which_slice_they_are_of(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    devices = [chip(number, slice_index=number // 4) for number in range(8)]
    with pytest.raises(SpecError, match="belong to 2 slices"):
        check_devices("The mesh", devices, devices)
    check_one_slice([chip(0), chip(1)])  # A job of one slice has no slice_index.
    check_one_slice([chip(number, platform="cpu", slice_index=number) for number in range(2)])
    monkeypatch.setenv("MEGASCALE_NUM_SLICES", "2")
    check_devices("The mesh", devices[4:], devices)


def test_the_emulator_refuses_devices_of_several_slices(monkeypatch):
    devices = [chip(number, platform="cpu", slice_index=number // 2) for number in range(4)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    with pytest.raises(SpecError, match="belong to 2 slices"):
        tpuinput.jax.emulate("v6e-4")


def test_the_environment_tells_of_slices_where_no_tpu_can(fed, four, monkeypatch):
    variables = four.variables()
    calls = [
        lambda: tpuinput.jax.emulate("v6e-4"),
        lambda: tpuinput.jax.feed(*fed),
        lambda: Restore(variables, four.plan),
    ]
    for call in calls:
        monkeypatch.setenv("MEGASCALE_NUM_SLICES", "2")
        with pytest.raises(SpecError, match="this job has 2 slices"):
            call()
        monkeypatch.setenv("MEGASCALE_NUM_SLICES", "1")
        call()


def test_the_trainer_refuses_several_slices_before_it_waits_for_them(monkeypatch):
    from tpuinput._train.jax import devices

    options = types.SimpleNamespace(strategy="tpu", rehearse=False)
    job = types.SimpleNamespace(tpu="v5p-8", options=options)
    chips = [chip(number, slice_index=number // 4) for number in range(8)]
    monkeypatch.setattr(jax, "devices", lambda: chips)
    with pytest.raises(SpecError, match="belong to 2 slices"):
        devices.live(job)
    monkeypatch.setenv("MEGASCALE_NUM_SLICES", "2")
    monkeypatch.setattr(jax.distributed, "initialize", None)
    with pytest.raises(SpecError, match="this job has 2 slices"):
        devices.join_processes(job)
