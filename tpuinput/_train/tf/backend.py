"""`_train.backend`, in TensorFlow."""

import contextlib
import gc
import os
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

import tpuinput.tf
from tpuinput import Error
from tpuinput._console import tell
from tpuinput._pack.minibatches import Agree
from tpuinput._storage.places import Place
from tpuinput._train.backend import Taken
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.job.frameworks import direct_path
from tpuinput._train.job.job import Job, fits_memory, on_live_topology
from tpuinput._train.job.limits import raised_for, with_fitted_limits
from tpuinput._train.metrics import Totals
from tpuinput._train.rows import RowSelection
from tpuinput._train.stopping import StopSignal
from tpuinput._train.tf import strategies
from tpuinput._train.tf.checkpoints import TfCheckpoints
from tpuinput._train.tf.data import TfInput
from tpuinput._train.tf.loop import step_loop
from tpuinput._train.tf.model import TfRankingModel
from tpuinput._train.tf.rehearsal import tracing
from tpuinput.tf._strategy import local_hosts


@contextlib.contextmanager
def tf_backend(job: Job, stop: StopSignal) -> Iterator["TfBackend | None"]:
    """Yields the backend for a job, or None on a TPU host that another host drives."""
    if job.options.rehearse:
        job = with_fitted_limits(job)
        tracing.trace(job)
        strategy = strategies.for_rehearsal(job)
        if not job.packs:  # Packed input stays that of the real cores.
            job = job.with_plan(topology=tpuinput.tf.topology_of(strategy))
    elif strategy := strategies.create(job):
        job = with_fitted_limits(on_live_topology(job, tpuinput.tf.topology_of(strategy)))
    else:
        tell("The first host drives the training, through this host's TensorFlow server.")
    try:
        yield strategy and TfBackend(job, strategy)
    except tf.errors.OpError as error:
        lines = filter(None, map(str.strip, error.message.splitlines()))
        without_stacks = (line for line in lines if not line.startswith('File "'))
        raise Error("\n".join(without_stacks)) from None


class TfBackend:
    def __init__(self, job: Job, strategy: tf.distribute.Strategy) -> None:
        self.job, self.strategy = job, strategy
        is_alone = job.options.strategy != "multi_worker"
        self.process_index = 0 if is_alone else local_hosts(strategy)[0].number
        self.chief = is_alone or strategy.extended.should_checkpoint
        self.agree: Agree = np.copy if is_alone else tpuinput.tf.agree(strategy)
        replicas = strategy.num_replicas_in_sync
        self.holds_model = not job.options.rehearse or fits_memory(job, replicas)
        self._source = TfCheckpoints("")

    def newest(self, folder: str) -> FoundCheckpoint | None:
        self._source = TfCheckpoints(folder)
        return self._source.newest()

    def build(self, path: str | None, warm: bool, io_device: str | None = None) -> None:
        with self.strategy.scope():
            self.model = TfRankingModel(self.job)
        self.loop = step_loop(self.strategy, self.model)
        self._checkpoints = TfCheckpoints(self.job.options.model_dir or "")
        with self._source.opened(path) if path else contextlib.nullcontext() as readable:
            with self.strategy.scope():
                if path and readable:
                    self.model.check_tower_in(readable, path)
                if readable and warm:
                    self.model.warm_start(readable)
            self._checkpoints.attach(self.model.state(), None if warm else readable, io_device)
            self._set_learning_rate()

    def _set_learning_rate(self) -> None:
        # The checkpoint holds the old rate, and the flag outranks it. Reading the rate makes its
        # variable, which would otherwise be made, and restored, at the first step.
        with self.strategy.scope():
            for optimizer in (self.model.table_optimizer, self.model.tower_optimizer):
                optimizer.learning_rate.assign(self.job.options.learning_rate)

    def recompile(self, job: Job, path: str | None) -> None:
        """TensorFlow's embedding class is made for its limits, so a new model loads the old one."""
        self.job = job
        if not self.holds_model:
            return
        if not direct_path(Place.of(self.job.options.model_dir or "")):
            path = None
        with tempfile.TemporaryDirectory() as folder:
            # A pod's other hosts cannot reach this machine's disk.
            io_device = "/job:localhost" if job.drives_remote_hosts and not path else None
            path = path or self._checkpoints.write(os.path.join(folder, "model"), io_device)
            del self.model, self.loop, self._checkpoints
            gc.collect()  # The devices may have no room for the tables twice.
            self.build(path, False, io_device)

    def steps(self, rows: RowSelection) -> "TfStepRunner":
        return TfStepRunner(self, rows)

    def save(self, record: RunRecord) -> str | None:
        return self._checkpoints.save(record) if self.chief else None


class TfStepRunner(TfInput):
    def __init__(self, backend: TfBackend, rows: RowSelection) -> None:
        super().__init__(rows)
        self._backend, self._batches, self._waited = backend, self.steps(backend.strategy), 0.0
        self._use: dict[str, float] = {}

    def take(self, done: int, count: int, training: bool, totals: Totals) -> Taken:
        backend, end = self._backend, done + count
        # A collective must keep its shape throughout a call, and a table's gradient does not.
        mirrored = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy
        collectives = training and isinstance(backend.strategy, mirrored)
        size = 1 if collectives or not backend.holds_model else count
        for step in range(done, end, size):
            before = backend.model.steps_trained() if training and size > 1 else None
            try:
                totals = self._call(size, training, totals)
            except tf.errors.OpError:
                # A call that fails has trained on the batches before the one that it failed at.
                failed = step if before is None else step + backend.model.steps_trained() - before
                batches = self.read_again(failed, end - failed)
                raised = backend.job.fits_limits and raised_for(backend.job, batches, np.copy)
                if not raised:
                    self.explain(step, end - step)
                    raise
                if failed > step and not backend.model.is_finite():  # Their loss is not known.
                    totals = totals | {"loss": totals["loss"] + np.nan}
                return Taken(failed - done, _as_arrays(totals), raised)
        return Taken(count, _as_arrays(totals))

    def _call(self, count: int, training: bool, totals: Totals) -> Totals:
        if not self._backend.holds_model:
            next(self._batches)
            return totals
        start = tf.nest.map_structure(tf.convert_to_tensor, totals)
        totals, waited, use = self._backend.loop(self._batches, tf.constant(count), training, start)
        self._waited += float(waited)
        self._use = {name: max(float(use[name]), self._use.get(name, 0)) for name in use}
        return totals

    def input_stats(self) -> tuple[float, Mapping[str, float]]:
        return self._waited, self._use


def _as_arrays(totals: Totals) -> Totals:
    return {key: np.asarray(value) for key, value in totals.items()}
