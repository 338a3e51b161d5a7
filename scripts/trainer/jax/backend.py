"""`trainer.backend`, in JAX."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

import tpuinput
import tpuinput.jax
from trainer import metrics
from trainer.architecture import Architecture
from trainer.checkpoint.record import Record
from trainer.jax import devices, rehearsal
from trainer.jax.checkpoints import Folder
from trainer.jax.model import Model
from trainer.job import Job, fits_memory, on_live_topology, with_fitted_limits
from trainer.options import FLAGS, say
from trainer.rows import Rows

_MAX_EMULATED_CORES = 64


@contextlib.contextmanager
def start(job: Job, task: str) -> Iterator["Backend"]:
    """Yields the backend for a job."""
    devices.join_processes(job)
    if not FLAGS.rehearse:
        mesh, topology = devices.live(job)
        yield Backend(with_fitted_limits(on_live_topology(job, topology)), mesh)
        return
    job = with_fitted_limits(job)
    real, mesh = job.plan.topology, None
    topology = dataclasses.replace(real, num_hosts=1, cores_per_host=real.num_cores)
    if real.num_cores > _MAX_EMULATED_CORES:
        say(f"left out: the emulator, which stands for at most {_MAX_EMULATED_CORES} cores here.")
    elif fits_memory(job, 1):
        mesh, topology = devices.standing_in(real)
    if jax.process_index() == 0:
        rehearsal.trace(job, task)
        if topology.num_hosts != real.num_hosts:
            say(
                f"left out: the rows are read as by {topology.num_hosts} host(s), so the "
                f"{real.num_hosts} would get other batches. launch_local runs several."
            )
    plan = dataclasses.replace(job.plan, topology=topology)
    yield Backend(dataclasses.replace(job, plan=plan), mesh)


class Backend:
    """A model on a mesh. With no mesh, it only makes input."""

    def __init__(self, job: Job, mesh: Any) -> None:
        self.job, self.mesh = job, mesh
        self.chief, self.holds_model = jax.process_index() == 0, mesh is not None
        self._folder = FLAGS.model_dir and Folder(FLAGS.model_dir, mesh)

    def newest(self, folder: str) -> tuple[str, Record] | None:
        self._source = Folder(folder, self.mesh)
        return self._source.newest()

    def build(self, task: str, path: str | None, warm: bool) -> None:
        self.model = Model(Architecture.of(self.job, task), self.mesh)
        self.state = self._source.state_for(self.model) if path else self.model.first_state()

    def steps(self, rows: Rows) -> "Steps":
        return Steps(self, rows)

    def save(self, record: Record) -> str:
        return self._folder.save(record, self.state, self.model.layout.places)

    def gathered(self, number: int) -> list[int]:
        own = np.zeros(self.job.plan.topology.num_hosts, np.int32)
        own[jax.process_index()] = number
        return tpuinput.jax.agree(own).tolist()

    def copy(self, file: Path, target: str) -> None:
        epath.Path(target).parent.mkdir(parents=True, exist_ok=True)
        epath.Path(target).write_bytes(file.read_bytes())


class Steps:
    """One pass, from `tpuinput.jax.feed`."""

    def __init__(self, backend: Backend, rows: Rows) -> None:
        self._backend, self._rows = backend, rows
        host = jax.process_index() if backend.holds_model else 0
        self.reader = rows.bound(tpuinput.read)(host_index=host, agree=tpuinput.jax.agree)

    def start(self, state: Mapping[str, Any] | None) -> None:
        rows, mesh = self._rows, self._backend.mesh
        job, options = rows.job, {"where": rows.counted, **rows.order}
        if mesh is None:
            self._batches = tpuinput.feed(rows.config, rows.files, job.plan, **options)
        else:
            self._batches = iter(
                tpuinput.jax.feed(rows.config, rows.files, job.plan, mesh, **options)
            )
        if state:
            self._batches.set_state(self._batches.get_state() | {"reader": state})

    def take(self, done: int, count: int, training: bool) -> metrics.Totals:
        backend, model = self._backend, self._backend.model
        totals = metrics.no_totals(self._rows.binary, training)
        for _ in range(count):  # A call returns at once, so the devices do not wait for Python.
            batch = next(self._batches)
            batch.pop("keep", None)
            batch.pop("split", None)
            if training:
                backend.state, totals = model.train(backend.state, batch, totals)
            else:
                totals = model.evaluate(backend.state, batch, totals)
        return jax.device_get(totals)

    def skip(self, done: int) -> None:
        next(self._batches)

    def pace(self) -> tuple[float, Mapping[str, float]]:
        return self._batches.stats.seconds_waited, self._batches.stats.peak_use
