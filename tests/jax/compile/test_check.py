"""The compile check: its search and its child against a stand-in, and the real compiler at last."""

import collections
import contextlib
import dataclasses
import functools
import importlib.metadata
import json
import os
import sys

import jax
import numpy as np
import pytest
from jax._src.interpreters import mlir
from jax_tpu_embedding.sparsecore.lib.nn import embedding_spec

from tests.libtpu_envs import run_offline
from tpuinput import CapacityError, Error, FeatureSpec, Limits, Plan, SpecError, TableSpec, Topology
from tpuinput.jax import compile_check
from tpuinput.jax._compile import check, process
from tpuinput.jax._compile.child import lower_step
from tpuinput.jax._compile.process import Verdict
from tpuinput.jax._emulate import lowering

NO_ROOM = "INVALID_ARGUMENT: No viable logical replica count for the embedding table"


def plan_of(tpu="v5p-8", options=None, **limits):
    features = {name: FeatureSpec(TableSpec(name, 1000, 16)) for name in limits}
    limits = {name: Limits(*values) for name, values in limits.items()}
    topology = Topology.from_name(tpu)
    return Plan(features, topology, global_batch_size=64, limits=limits, **options or {})


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setattr(check, "compiler_version", lambda: "libtpu 1.0")


@pytest.fixture
def rule(monkeypatch, installed):
    """Stands a function from a plan to a refusal in for the compiler."""

    def use(refusal):
        monkeypatch.setattr(process.Compiler, "compile", lambda _, p: Verdict(refusal(p), 123))

    return use


def over(key, most):
    return lambda plan: (
        NO_ROOM if any(getattr(limits, key) > most for limits in plan.limits.values()) else None
    )


def test_passes(rule):
    rule(lambda plan: None)
    result = dataclasses.asdict(compile_check(plan_of(a=(8, 8), b=(8, 8)), "V5P-8"))
    assert result.pop("seconds") >= 0
    assert result == {
        "tpu": "v5p-8",
        "stacks": ("a", "b"),
        "optimizer": "sgd",
        "compiler": "libtpu 1.0",
        "hbm_bytes_per_core": 123,
    }


@pytest.mark.parametrize("most", [1, 777, 8999])
def test_names_the_stack_and_the_largest_limit(rule, most):
    rule(over("max_unique_ids_per_partition", most))
    with pytest.raises(CapacityError) as raised:
        compile_check(plan_of(a=(8, 1), b=(9500, 9000), c=(9900, 9900)), "v5p-8")
    assert str(raised.value).startswith(
        'stack "c" does not compile for v5p-8 with max_unique_ids_per_partition=9900. The largest '
        f"limit that compiles is max_unique_ids_per_partition={most}. "
        'Set that with on_overflow="split"'
    )
    assert 'Also refused: "b".' in str(raised.value) and NO_ROOM in str(raised.value)


def test_lowers_max_ids_where_that_is_the_cause(rule):
    rule(over("max_ids_per_partition", 5000))
    plan = plan_of(a=(10**5, 64), options={"on_overflow": "split", "layout": "contiguous"})
    with pytest.raises(CapacityError, match=r"compiles is max_ids_per_partition=5000. Set that;"):
        compile_check(plan, "v5p-8")


@pytest.mark.parametrize(
    ("refusal", "kind", "message"),
    [
        (
            lambda p: "b" in p.stacks and "16 GiB of HBM per tensor",
            CapacityError,
            '"b" .* any limi',
        ),
        (lambda p: len(p.stacks) > 1 and "RESOURCE_EXHAUSTED", CapacityError, "each stack does"),
        (lambda p: "UNIMPLEMENTED: no\n\nprogram text", Error, "said: UNIMPLEMENTED: no$"),
    ],
)
def test_refusals_that_no_limit_cures(rule, refusal, kind, message):
    rule(refusal)
    with pytest.raises(Error, match=message) as raised:
        compile_check(plan_of(a=(64, 64), b=(8, 8)), "v5p-8")
    assert type(raised.value) is kind


def test_a_search_that_runs_out_of_time_gives_what_it_has(rule):
    answers = [NO_ROOM, None, None]

    def refusal(plan):
        if not answers:
            raise TimeoutError
        return answers.pop(0)

    rule(refusal)
    with pytest.raises(CapacityError, match=r"before the time ran out is max_unique.*=500[.]"):
        compile_check(plan_of(a=(1000, 1000)), "v5p-8")


def test_wrong_arguments():
    plan = plan_of(a=(8, 8))
    for arguments, options, message in [
        ((plan, "v6e-4"), {}, 'but "v6e-4" is'),
        ((plan, "v5p-7"), {}, "nearest sizes"),
        ((plan_of("v4-8", a=(8, 8)), "v4-8"), {}, "no SparseCores"),
        ((dataclasses.replace(plan, limits=None), "v5p-8"), {}, "no limits"),
        ((plan, "v5p-8"), {"optimizer": "adma"}, 'Did you mean "adam"'),
        ((plan, "v5p-8"), {"timeout": float("inf")}, "timeout"),
    ]:
        with pytest.raises(SpecError, match=message):
            compile_check(*arguments, **options)


def test_without_libtpu(monkeypatch):
    def missing(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", missing)
    with pytest.raises(Error, match=r'pip install "tpuinput\[compile\]"'):
        compile_check(plan_of(a=(8, 8)), "v5p-8")


def test_slice_shapes():
    shapes = {
        "v5p-8": "v5p:2x2x1",
        "v5p-16": "v5p:2x2x2",
        "v5p-32": "v5p:2x2x4",
        "v5p-128": "v5p:4x4x4",
        "v5p-512": "v5p:4x8x8",
        "v6e-1": "v6e:1x1",
        "v6e-8": "v6e:2x4",
        "v6e-256": "v6e:16x16",
        "tpu7x-8": "tpu7x:2x2x1",
    }
    assert {tpu: process.slice_shape(tpu) for tpu in shapes} == shapes


@pytest.fixture
def no_emulator(monkeypatch):
    """An earlier test may have left the emulator's lowerings in this process."""
    for primitive in lowering.peer_primitives():
        monkeypatch.delitem(mlir._platform_specific_lowerings["cpu"], primitive, raising=False)


@pytest.mark.usefixtures("no_emulator")
@pytest.mark.parametrize("optimizer", process.OPTIMIZERS.values())
@pytest.mark.parametrize("layout", ["sliced", "contiguous"])
def test_the_program_has_the_lookup_the_update_and_the_limits(layout, optimizer):
    plan = plan_of("v6e-1", {"layout": layout}, a=(123, 45))
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("cores",))
    text = lower_step(plan, mesh, getattr(embedding_spec, optimizer)()).as_text()
    calls = [line for line in text.splitlines() if "custom_call @SparseDenseMatmul" in line]
    assert ["Grad" in call for call in calls] == [False, True]
    for call in calls:
        assert ": 123," in call and ": 45," in call
        assert ("Minibatching" in call) == (layout == "contiguous")


STAND_IN = """
import os, sys, time, types
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[3]))
{start}
connection.send(types.SimpleNamespace(refusal=None))
while True:
    limit = connection.recv().limits["a"].max_unique_ids_per_partition
    {step}
    connection.send(types.SimpleNamespace(refusal=None, hbm_bytes=os.getpid()))
"""


@pytest.fixture
def child(monkeypatch, installed):
    def use(start="", step=""):
        monkeypatch.setattr(process, "_CHILD", ("-c", STAND_IN.format(start=start, step=step)))

    return use


def test_the_child_is_told_to_stay_offline_and_is_ended(child, monkeypatch, tmp_path):
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "0")
    monkeypatch.setenv("TPU_LOAD_LIBRARY", "0")
    path = tmp_path / "environment"
    child(
        start=f"import json; json.dump(dict(os.environ), f := open({str(path)!r}, 'w')); f.close()"
    )
    # The child could not unpickle a nest of this type.
    local = collections.namedtuple("local", "a")
    plan = plan_of(a=(8, 8))
    plan = dataclasses.replace(plan, features=local(plan.features["a"]))
    process = compile_check(plan, "v5p-8").hbm_bytes_per_core
    seen = json.loads(path.read_text())
    assert (seen["TPU_SKIP_MDS_QUERY"], seen["JAX_PLATFORMS"]) == ("1", "cpu")
    assert "TPU_LOAD_LIBRARY" not in seen and not os.path.exists(seen["TPU_LOG_DIR"])
    with pytest.raises(ProcessLookupError):
        os.kill(process, 0)


def test_a_compiler_that_dies_is_started_again(child):
    child(step="if limit > 2: sys.exit('F0101 00:00 file.cc:9] Invalid dimension size')")
    with pytest.raises(CapacityError, match=r"partition=2[.] .* died \(Invalid dimension size\)"):
        compile_check(plan_of(a=(3, 3)), "v5p-8")


def test_a_compiler_that_does_not_start_or_finish(child):
    child(start="raise RuntimeError('no such topology')")
    with pytest.raises(Error, match=r"did not start for v5p-8: .*no such topology"):
        compile_check(plan_of(a=(8, 8)), "v5p-8")
    child(start="time.sleep(600)")
    with pytest.raises(Error, match=r"did not finish in 0.2 seconds"):
        compile_check(plan_of(a=(8, 8)), "v5p-8", timeout=0.2)


@pytest.mark.large
@pytest.mark.parametrize("tpu", ["v5p-8", "v6e-4"])
def test_the_real_compiler_passes_one_job_and_refuses_another(tpu, tmp_path):
    done = run_offline("compile", tmp_path, "-m", "tests.jax.compile.jobs", tpu)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert results["good"]["stacks"] == results["largest"]["stacks"] == ["movies", "users"]
    table_bytes = 4 * 1_000_000 * 128 // 4
    assert results["good"]["hbm_bytes_per_core"] > 3 * table_bytes
    for words in ('stack "movies"', "=100000", '"split"', "No viable logical replica count"):
        assert words in results["bad"]
    assert "limit that compiles" in results["bad"] or sys.version_info < (3, 12)
    assert 'stack "t"' in results["huge"] and "with any limits" in results["huge"]


def test_a_step_of_the_users_is_compiled_after_the_plan(child, monkeypatch):
    script = STAND_IN.split("while True")[0].format(start="")
    script += """
while True:
    asked = connection.recv()
    refusal = asked("RESOURCE_EXHAUSTED") if callable(asked) else None
    connection.send(types.SimpleNamespace(refusal=refusal, hbm_bytes=1))
"""
    monkeypatch.setattr(process, "_CHILD", ("-c", script))
    with pytest.raises(CapacityError, match=r"The step does not compile.*RESOURCE_EXHAUSTED"):
        compile_check(plan_of(a=(8, 8)), "v5p-8", step=os.fspath)
    with pytest.raises(SpecError, match="another process can import"):
        compile_check(plan_of(a=(8, 8)), "v5p-8", step=lambda mesh: None)


# The real child, with CPU devices for libtpu's.
ON_CPUS = """
import json, sys, jax, tpuinput.jax
from jax.experimental import topologies
from tpuinput.jax._compile import child

def describe(*arguments, **options):
    with open({path!r}, "w") as file:
        json.dump([arguments, options], file)
    return topologies.TopologyDescription(tpuinput.jax.emulate(sys.argv[1]))

topologies.get_topology_desc = describe
child.main(*sys.argv[1:])
"""


def backwards(plan, mesh):
    mesh = jax.sharding.Mesh(mesh.devices[::-1], mesh.axis_names)
    return lower_step(plan, mesh, embedding_spec.SGDOptimizerSpec())


@pytest.mark.parametrize(
    ("tpu", "shape", "options"),
    [
        ("tpu7x-2", "tpu7x:1x1x1", {"chips_per_host_bounds": [1, 1, 1]}),
        pytest.param(
            "v6e-1", "v6e:1x1", {"chips_per_host_bounds": [1, 1, 1]}, marks=pytest.mark.large
        ),
        pytest.param("v6e-4", "v6e:2x2", {}, marks=pytest.mark.large),
    ],
)
def test_the_slice_that_libtpu_is_asked_for(installed, monkeypatch, tmp_path, tpu, shape, options):
    """The bounds are those in MaxText's table of slices. A step must keep the devices' order."""
    path, plan = tmp_path / "asked.json", plan_of(tpu, a=(8, 8))
    monkeypatch.setattr(process, "_CHILD", ("-c", ON_CPUS.format(path=str(path))))
    refusal = pytest.raises(SpecError, match=r"in the order .* Use the mesh that the step is")
    with contextlib.nullcontext() if tpu == "v6e-1" else refusal:
        compile_check(plan, tpu, step=functools.partial(backwards, plan))
    assert json.loads(path.read_text()) == [[shape, "tpu"], options]
