"""`trainer.backend`, in TensorFlow."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

import tpuinput
import tpuinput.tf
from trainer.checkpoint.record import Record
from trainer.job import Job, fits_memory, on_live_topology, with_fitted_limits
from trainer.metrics import Totals, added
from trainer.options import FLAGS, say
from trainer.rows import Rows
from trainer.tf import checkpoints, strategies
from trainer.tf.data import Pass
from trainer.tf.loop import Loop
from trainer.tf.model import model_of
from trainer.tf.rehearsal import on_cpus, tracing


@contextlib.contextmanager
def start(job: Job, task: str) -> Iterator["Backend | None"]:
    """Yields the backend for a job, or None on a TPU host that another host drives."""
    if FLAGS.rehearse:
        job = with_fitted_limits(job)
        tracing.trace(job, task)
        strategy = on_cpus.strategy_for(job)
        job = job if job.packs else on_cpus.on_replicas(job, strategy)
    elif strategy := strategies.create(job):
        job = with_fitted_limits(on_live_topology(job, tpuinput.tf.topology_of(strategy)))
    else:
        say("The first host drives the training, through this host's TensorFlow server.")
    try:
        yield strategy and Backend(job, strategy)
    except tf.errors.OpError as error:
        raise tpuinput.Error(_reason(error)) from None


class Backend:
    """A model under a strategy."""

    def __init__(self, job: Job, strategy: tf.distribute.Strategy) -> None:
        self.job, self.strategy = job, strategy
        self.chief = FLAGS.strategy != "multi_worker" or strategy.extended.should_checkpoint
        self.holds_model = not FLAGS.rehearse or fits_memory(job, strategy.num_replicas_in_sync)
        self._folder = FLAGS.model_dir and checkpoints.Folder(FLAGS.model_dir)

    def newest(self, folder: str) -> tuple[str, Record] | None:
        return checkpoints.Folder(folder).newest()

    def build(self, task: str, path: str | None, warm: bool) -> None:
        with self.strategy.scope():
            model = model_of(self.job, task)
            if warm:
                model.warm_start(path)
        self.loop = Loop(self.strategy, model)
        if self._folder:
            self._folder.attach(model.state(), None if warm else path)
        # The checkpoint holds the old rate, and the flag outranks it. Reading the rate makes its
        # variable, which would otherwise be made, and restored, at the first step.
        with self.strategy.scope():
            for optimizer in (model.table_optimizer, model.tower_optimizer):
                optimizer.learning_rate.assign(FLAGS.learning_rate)

    def steps(self, rows: Rows) -> "Steps":
        return Steps(self, Pass(rows))

    def save(self, record: Record) -> str | None:
        return self._folder.save(record) if self.chief else None

    def gathered(self, number: int) -> list[int]:
        if FLAGS.strategy != "multi_worker":
            return [number]
        value = tf.constant([number], tf.int64)
        own = self.strategy.experimental_distribute_values_from_function(lambda _: value)
        return self.strategy.gather(own, axis=0).numpy().tolist()

    def copy(self, file: Path, target: str) -> None:
        tf.io.gfile.makedirs(os.path.dirname(target))
        tf.io.gfile.copy(file, target, overwrite=True)


class Steps:
    """One pass, from `tpuinput.tf.distribute`."""

    def __init__(self, backend: Backend, rows: Pass) -> None:
        self._backend, self._rows, self.reader = backend, rows, rows.reader
        self._waited, self._use = 0.0, {}

    def start(self, state: Mapping[str, Any] | None) -> None:
        self._batches = self._rows.steps(self._backend.strategy, state)

    def take(self, done: int, count: int, training: bool) -> Totals:
        with self._rows.explaining(done, count):
            results = self._backend.loop.take(self._batches, count, training)
        for _, waited, use in results:
            self._waited += float(waited)
            self._use = {name: max(float(use[name]), self._use.get(name, 0)) for name in use}
        return functools.reduce(added, (totals for totals, *_ in results), {})

    def pace(self) -> tuple[float, Mapping[str, float]]:
        return self._waited, self._use

    def skip(self, done: int) -> None:
        with self._rows.explaining(done, 1):
            next(self._batches)


def _reason(error: tf.errors.OpError) -> str:
    """Returns what went wrong, without the stacks that TensorFlow adds."""
    lines = (line.strip() for line in error.message.splitlines())
    return "\n".join(line for line in lines if line and not line.startswith('File "'))
