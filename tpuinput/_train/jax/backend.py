"""`_train.backend`, in JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

import tpuinput.jax
from tpuinput import CapacityError, feed
from tpuinput._config.model import histories_of, with_float_sequences
from tpuinput._console import tell
from tpuinput._feed.feed import feed_state
from tpuinput._pack.minibatches import Agree
from tpuinput._train import metrics
from tpuinput._train.backend import Taken
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.jax import devices, rehearsal
from tpuinput._train.jax.checkpoints import JaxCheckpoints
from tpuinput._train.jax.model import JaxRankingModel
from tpuinput._train.job.job import Job, fits_memory, on_live_topology
from tpuinput._train.job.limits import raised_for, with_fitted_limits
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
                f"left out: the rows are split over {topology.num_hosts} host(s), so the real "
                f"{real.num_hosts} would get other batches. `launch --local=N` runs several."
            )
    return JaxBackend(job.with_plan(topology=topology), mesh)


class JaxBackend:
    """A model on a mesh. With no mesh, it only makes input."""

    def __init__(self, job: Job, mesh: Mesh | None) -> None:
        self.job, self.mesh = job, mesh
        self.process_index = jax.process_index()
        self.chief, self.holds_model = self.process_index == 0, mesh is not None
        self.agree: Agree = tpuinput.jax.agree

    def newest(self, folder: str) -> FoundCheckpoint | None:
        assert self.mesh is not None
        self._source = JaxCheckpoints(folder, self.mesh)
        return self._source.newest(self.job.plan)

    def build(self, path: str | None, warm: bool) -> None:
        assert self.mesh is not None
        self.model = JaxRankingModel(self.job, self.mesh)
        self.state = self._source.state_for(self.model) if path else self.model.first_state()
        if folder := self.job.options.model_dir:
            self._checkpoints = JaxCheckpoints(folder, self.mesh)

    def recompile(self, job: Job, path: str | None) -> None:
        """The state stays on the devices, since no limit changes its layout."""
        self.job = job
        if job.options.rehearse and self.chief:
            rehearsal.trace(job)
        if self.mesh is not None:
            self.model = JaxRankingModel(job, self.mesh)

    def steps(self, rows: RowSelection) -> "JaxStepRunner":
        return JaxStepRunner(self, rows)

    def save(self, record: RunRecord) -> str:
        return self._checkpoints.save(record, self.state, self.job.plan)


class JaxStepRunner:
    def __init__(self, backend: JaxBackend, rows: RowSelection) -> None:
        self._backend, self._rows = backend, rows
        host = jax.process_index() if backend.holds_model else 0
        self.reader, mesh = rows.reader(host, tpuinput.jax.agree), backend.mesh
        job = with_float_sequences(rows.config), rows.files, rows.job.plan
        options: dict[str, Any] = {"where": rows.counted, **rows.order}
        options["state"] = rows.state and feed_state(0, rows.state)
        self._batches = (
            feed(*job, **options)
            if mesh is None
            else iter(tpuinput.jax.feed(*job, mesh, **options))
        )

    def take(self, done: int, count: int, training: bool, totals: metrics.Totals) -> Taken:
        backend = self._backend
        if backend.holds_model:  # They start on the devices, or the second step would compile too.
            totals = jax.make_array_from_process_local_data(backend.model.whole, totals)
        for step in range(done, done + count):  # A call returns at once, so no device waits.
            try:
                batch = next(self._batches)
            except CapacityError:  # The feed raises it in every process.
                if not (backend.job.fits_limits and (raised := self._raised_for(step))):
                    raise
                return Taken(step - done, jax.device_get(totals), raised)
            if backend.holds_model:
                totals = self._run(step, batch, training, totals)
        return Taken(count, jax.device_get(totals))

    def _run(
        self, step: int, batch: dict[str, Any], training: bool, totals: metrics.Totals
    ) -> metrics.Totals:
        backend, model = self._backend, self._backend.model
        for unused in ("keep", "split", *["lengths"] * (not histories_of(backend.job.config))):
            batch.pop(unused, None)
        if not training:
            return dict(model.evaluate(backend.state, batch, totals))
        seeds = np.array([(self._rows.seed or 0) % 2**32, step], np.uint32)
        backend.state, totals = model.train(backend.state, batch, totals, seeds)
        return totals

    def _raised_for(self, step: int) -> Job | None:
        self.reader.set_state(self.reader.get_state(step=step))
        batch = next(self.reader)
        share = batch["features"], self._rows.counted(batch)
        return raised_for(self._backend.job, [share], self._backend.agree)

    def input_stats(self) -> tuple[float, Mapping[str, float]]:
        return self._batches.stats.seconds_waited, self._batches.stats.peak_use
