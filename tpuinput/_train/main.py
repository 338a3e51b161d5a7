"""A job from start to end: its checks, then training and evaluation, then serving."""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Sequence
from typing import IO

from tpuinput._train.backend import Backend, TrainedModel
from tpuinput._train.job.first_rows import with_first_rows
from tpuinput._train.job.frameworks import JAX_CLUSTER, prepare_framework, with_default_framework
from tpuinput._train.job.job import Job
from tpuinput._train.job.loading import load_job
from tpuinput._train.job.options import TrainOptions
from tpuinput._train.serving import export, predict, serve
from tpuinput._train.stopping import StoppedError, StopSignal


def train(options: TrainOptions, config: str, files: Sequence[str], results: IO[bytes]) -> None:
    """Writes the metrics or the scores to `results`. It checks before a framework loads."""
    with contextlib.ExitStack() as stack:
        with StopSignal() as stop:
            options = with_default_framework(options)
            job = load_job(options, config, files)
            stop.alone = _is_alone(job)
            job = with_first_rows(job) if job.files else job
            if options.serves:
                serve.check(job)
            prepare_framework(options.framework, with_tpu=not options.rehearse)
            if job.drives_remote_hosts:
                os.environ.setdefault("TPU_LOAD_LIBRARY", "0")  # The host's server holds the chips.
            if options.serves and not options.model_dir:  # Serving starts from a checkpoint.
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                options = dataclasses.replace(options, model_dir=folder, eval_each_epoch=False)
                job = dataclasses.replace(job, options=options)
            if job.files:
                _train(job, stop, results)
        if options.serves and stop.received:
            raise StoppedError("stopped by SIGTERM, before --predict or --export.")
        if options.serves and options.model_dir:
            trained = _trained_model(job, options.model_dir)
            if options.predict:
                predict.write(trained, results)
            if options.export:
                export.write(trained, options.export)


def trace(job: Job) -> None:
    """Runs the part of --rehearse that needs no data file."""
    remedy = "To launch with no trace, pass --skip_rehearsal."
    prepare_framework(job.options.framework, with_tpu=False, remedy=remedy)
    if job.options.uses_jax:
        from tpuinput._train.jax.rehearsal import trace
    else:
        from tpuinput._train.tf.rehearsal.tracing import trace
    trace(job)


def _train(job: Job, stop: StopSignal, results: IO[bytes]) -> None:
    from tpuinput._train import run  # It needs the extra.

    with _backend(job, stop) as backend:
        if backend and (metrics := run.train_and_evaluate(backend, stop)) and backend.chief:
            results.write(json.dumps(metrics).encode() + b"\n")
            results.flush()


def _is_alone(job: Job) -> bool:
    if not job.options.uses_jax:
        return job.options.strategy != "multi_worker"
    on_pod = job.plan.topology.num_hosts > 1 and not job.options.rehearse
    return not (on_pod or JAX_CLUSTER.keys() <= os.environ.keys())


def _backend(job: Job, stop: StopSignal) -> contextlib.AbstractContextManager[Backend | None]:
    if job.options.uses_jax:
        from tpuinput._train.jax.backend import jax_backend

        return contextlib.nullcontext(jax_backend(job))
    from tpuinput._train.tf.backend import tf_backend

    return tf_backend(job, stop)


def _trained_model(job: Job, folder: str) -> TrainedModel:
    if job.options.uses_jax:
        from tpuinput._train.jax.trained import JaxTrainedModel

        return JaxTrainedModel(job, folder)
    from tpuinput._train.tf.trained import TfTrainedModel

    return TfTrainedModel(job, folder)
