"""`_train.backend`, in JAX."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

import tpuinput.jax
from tpuinput import feed
from tpuinput._console import tell
from tpuinput._train import metrics
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.jax import devices, rehearsal
from tpuinput._train.jax.checkpoints import JaxCheckpoints
from tpuinput._train.jax.model import JaxRankingModel
from tpuinput._train.job.job import Job, fits_memory, on_live_topology, with_fitted_limits
from tpuinput._train.rows import RowSelection

_MAX_EMULATED_CORES = 64


def jax_backend(job: Job) -> "JaxBackend":
    devices.join_processes(job)
    mesh: Mesh | None
    if not job.options.rehearse:
        mesh, topology = devices.live(job)
        return JaxBackend(with_fitted_limits(on_live_topology(job, topology)), mesh)
    job = with_fitted_limits(job)
    real, mesh = job.plan.topology, None
    topology = dataclasses.replace(real, num_hosts=1, cores_per_host=real.num_cores)
    if real.num_cores > _MAX_EMULATED_CORES:
        tell(f"left out: the emulator, which stands for at most {_MAX_EMULATED_CORES} cores here.")
    elif fits_memory(job, 1):
        mesh, topology = devices.standing_in(real)
    if jax.process_index() == 0:
        rehearsal.trace(job)
        if topology.num_hosts != real.num_hosts:
            tell(
                f"left out: the rows are read as by {topology.num_hosts} host(s), so the "
                f"{real.num_hosts} would get other batches. `launch --local=N` runs several."
            )
    return JaxBackend(job.with_plan(topology=topology), mesh)


class JaxBackend:
    """A model on a mesh. With no mesh, it only makes input."""

    def __init__(self, job: Job, mesh: Mesh | None) -> None:
        self.job, self.mesh = job, mesh
        self.chief, self.holds_model = jax.process_index() == 0, mesh is not None

    def newest(self, folder: str) -> FoundCheckpoint | None:
        assert self.mesh is not None
        self._source = JaxCheckpoints(folder, self.mesh)
        return self._source.newest()

    def build(self, path: str | None, warm: bool) -> None:
        assert self.mesh is not None
        self.model = JaxRankingModel(self.job, self.mesh)
        self.state = self._source.state_for(self.model) if path else self.model.first_state()
        if folder := self.job.options.model_dir:
            self._checkpoints = JaxCheckpoints(folder, self.mesh)

    def steps(self, rows: RowSelection) -> "JaxStepRunner":
        return JaxStepRunner(self, rows)

    def save(self, record: RunRecord) -> str:
        return self._checkpoints.save(record, self.state, self.model.layout.places)

    def all_gather(self, number: int) -> list[int]:
        numbers = np.zeros(self.job.plan.topology.num_hosts, np.int32)
        numbers[jax.process_index()] = number
        return list(tpuinput.jax.agree(numbers).tolist())

    def copy(self, file: Path, target: str) -> None:
        epath.Path(target).parent.mkdir(parents=True, exist_ok=True)
        epath.Path(target).write_bytes(file.read_bytes())


class JaxStepRunner:
    def __init__(self, backend: JaxBackend, rows: RowSelection) -> None:
        self._backend, self._rows = backend, rows
        host = jax.process_index() if backend.holds_model else 0
        self.reader, mesh = rows.reader(host, tpuinput.jax.agree), backend.mesh
        job = rows.config, rows.files, rows.job.plan
        self._batches = (
            feed(*job, where=rows.counted, **rows.order)
            if mesh is None
            else iter(tpuinput.jax.feed(*job, mesh, where=rows.counted, **rows.order))
        )
        if rows.state:
            self._batches.set_state(self._batches.get_state() | {"reader": rows.state})

    def take(self, done: int, count: int, training: bool) -> metrics.Totals:
        backend, model = self._backend, self._backend.model
        # They start on the devices, or the second step would be compiled again.
        zeros = metrics.no_totals(backend.job.binary, training)
        totals = jax.make_array_from_process_local_data(model.whole, zeros)
        epoch = (self._rows.seed or 0) % 2**32
        for step in range(done, done + count):  # A call returns at once, so no device waits.
            batch = next(self._batches)
            batch.pop("keep", None)
            batch.pop("split", None)
            if training:
                seeds = np.array([epoch, step], np.uint32)
                backend.state, totals = model.train(backend.state, batch, totals, seeds)
            else:
                totals = model.evaluate(backend.state, batch, totals)
        return dict(jax.device_get(totals))

    def skip(self, done: int) -> None:
        next(self._batches)

    def input_stats(self) -> tuple[float, Mapping[str, float]]:
        return self._batches.stats.seconds_waited, self._batches.stats.peak_use
