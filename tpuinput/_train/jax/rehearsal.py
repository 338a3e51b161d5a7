"""The first part of --rehearse in JAX: would the TPU accept the job's steps?

It lowers both steps for the whole slice, and with the `compile` extra gives the training step to
the TPU's compiler. `backend.py` then trains on the emulator, with one device for each core. Past 64
cores, or with tables that this machine cannot hold, it packs one epoch and trains nothing.
Processes stand for hosts, so if --local equals the number of hosts, each gets the batches of its
host.
"""

import dataclasses
import functools
import importlib.util
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

import tpuinput.jax
from tpuinput import FeatureSpec, pack
from tpuinput._batch.id_batch import Array
from tpuinput._console import tell
from tpuinput._train import metrics
from tpuinput._train.jax.devices import AXIS
from tpuinput._train.jax.model import JaxRankingModel
from tpuinput._train.job.job import Job, plan_to_trace


def trace(job: Job) -> None:
    """Lowers the steps for the job's TPU, and has its compiler take one, if that is installed."""
    job = dataclasses.replace(job, plan=plan_to_trace(job))
    mesh = AbstractMesh((job.plan.topology.num_cores,), (AXIS,), (AxisType.Auto,))
    for training in (True, False):
        lowered(job, mesh, training)
    tell(f"ok: JAX lowers the training and evaluation steps for {job.tpu}.")
    if not job.packs:
        tell("left out: the TPU compiler, which is asked only about jobs for SparseCores.")
    elif importlib.util.find_spec("libtpu") is None:
        tell('left out: the TPU compiler. To ask it too, pip install "tpuinput[compile]".')
    else:
        step = functools.partial(lowered, job)
        result = tpuinput.jax.compile_check(job.plan, job.tpu, optimizer="adagrad", step=step)
        tell(
            f"ok: {result.compiler} compiles the training step for {job.tpu}. It needs "
            f"{result.hbm_bytes_per_core / 2**30:.2f} GiB a core."
        )


def lowered(job: Job, mesh: Mesh | AbstractMesh, training: bool = True) -> jax.stages.Lowered:
    """Returns a step as the TPU's compiler gets it, from shapes alone."""
    model = JaxRankingModel(job, mesh)
    inputs = model.abstract_state(), _batch(job), metrics.no_totals(job.binary, training)
    seeds = np.zeros(2, np.uint32)
    step = model.train.trace(*inputs, seeds) if training else model.evaluate.trace(*inputs)
    return step.lower(lowering_platforms=("tpu",))


def _batch(job: Job) -> dict[str, Any]:
    plan, rows = job.plan, job.plan.per_host_batch_size
    batch: dict[str, Any] = {
        "dense": np.zeros((rows, sum(job.widths)), np.float32),
        "label": np.zeros((rows, len(job.binary)), np.float32),
        "mask": np.zeros(rows, bool),
    }
    batch |= job.tower_sizes.history_inputs(lambda shape, kind: np.zeros((rows, *shape), kind))
    if job.config.data.sample_weight:
        batch["sample_weight"] = np.zeros(rows, np.float32)
    if job.config.data.skips_bad_rows:
        batch["skipped"] = np.zeros(rows, bool)

    def no_ids(spec: FeatureSpec) -> tuple[Array, ...]:
        return tuple(np.zeros((rows, spec.max_length or 1), kind) for kind in ("int32", "float32"))

    if job.packs:
        empty = jax.tree.map(lambda _: np.zeros((rows, 0), np.int32), plan.features)
        packed = pack(plan, empty, agree=np.copy)
        batch |= {"packed": tpuinput.jax.to_input(packed), "replicated": packed.replicated}
    else:
        batch["features"] = jax.tree.map(no_ids, plan.features)

    def of_all_hosts(part: Array) -> jax.ShapeDtypeStruct:
        shape = (len(part) * plan.topology.num_hosts, *part.shape[1:])
        return jax.ShapeDtypeStruct(shape, part.dtype)

    return dict(jax.tree.map(of_all_hosts, batch))
