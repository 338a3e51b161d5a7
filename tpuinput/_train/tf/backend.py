"""`_train.backend`, in TensorFlow."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import tensorflow as tf

import tpuinput.tf
from tpuinput import Error
from tpuinput._console import tell
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.job.job import Job, fits_memory, on_live_topology, with_fitted_limits
from tpuinput._train.metrics import Totals, added
from tpuinput._train.rows import RowSelection
from tpuinput._train.tf import strategies
from tpuinput._train.tf.checkpoints import TfCheckpoints
from tpuinput._train.tf.data import TfInput
from tpuinput._train.tf.loop import step_loop
from tpuinput._train.tf.model import TfRankingModel
from tpuinput._train.tf.rehearsal import tracing


@contextlib.contextmanager
def tf_backend(job: Job) -> Iterator["TfBackend | None"]:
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
        self._is_alone = job.options.strategy != "multi_worker"
        self.chief = self._is_alone or strategy.extended.should_checkpoint
        copies = strategy.num_replicas_in_sync
        self.holds_model = not job.options.rehearse or fits_memory(job, copies)

    def newest(self, folder: str) -> FoundCheckpoint | None:
        return TfCheckpoints(folder).newest()

    def build(self, path: str | None, warm: bool) -> None:
        with self.strategy.scope():
            model = TfRankingModel(self.job)
            if path:
                model.check_tower_in(path)
            if path and warm:
                model.warm_start(path)
        self.loop = step_loop(self.strategy, model)
        if folder := self.job.options.model_dir:
            self._checkpoints = TfCheckpoints(folder)
            self._checkpoints.attach(model.state(), None if warm else path)
        # The checkpoint holds the old rate, and the flag outranks it. Reading the rate makes its
        # variable, which would otherwise be made, and restored, at the first step.
        with self.strategy.scope():
            for optimizer in (model.table_optimizer, model.tower_optimizer):
                optimizer.learning_rate.assign(self.job.options.learning_rate)

    def steps(self, rows: RowSelection) -> "TfStepRunner":
        return TfStepRunner(self, rows)

    def save(self, record: RunRecord) -> str | None:
        return self._checkpoints.save(record) if self.chief else None

    def all_gather(self, number: int) -> list[int]:
        if self._is_alone:
            return [number]
        value = tf.constant([number], tf.int64)
        values = self.strategy.experimental_distribute_values_from_function(lambda _: value)
        return list(self.strategy.gather(values, axis=0).numpy().tolist())

    def copy(self, file: Path, target: str) -> None:
        tf.io.gfile.makedirs(os.path.dirname(target))
        tf.io.gfile.copy(file, target, overwrite=True)


class TfStepRunner(TfInput):
    def __init__(self, backend: TfBackend, rows: RowSelection) -> None:
        super().__init__(rows)
        self._backend, self._batches, self._waited = backend, self.steps(backend.strategy), 0.0
        self._use: dict[str, float] = {}

    def take(self, done: int, count: int, training: bool) -> Totals:
        # A collective must keep its shape throughout a call, and a table's gradient does not.
        mirrored = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy
        collectives = training and isinstance(self._backend.strategy, mirrored)
        sizes = [1] * count if collectives else [count]
        with self.explaining(done, count):
            calls = [self._backend.loop(self._batches, tf.constant(n), training) for n in sizes]
        totals: Totals = {}
        for more, waited, use in calls:
            totals = added(totals, more)
            self._waited += float(waited)
            self._use = {name: max(float(use[name]), self._use.get(name, 0)) for name in use}
        return totals

    def input_stats(self) -> tuple[float, Mapping[str, float]]:
        return self._waited, self._use

    def skip(self, done: int) -> None:
        with self.explaining(done, 1):
            next(self._batches)
