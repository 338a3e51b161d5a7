"""Loads a checkpoint of any topology on one device, to score and export with."""

import dataclasses
from typing import IO

from tpuinput import CapacityError, SpecError, Topology
from tpuinput._train.backend import TrainedModel
from tpuinput._train.checkpoint import compatibility
from tpuinput._train.job.job import Job, fits_memory
from tpuinput._train.serving import export, predict


def check(job: Job) -> None:
    """Refuses what would fail after training, before it starts."""
    if not fits_memory(job, 1):
        raise CapacityError(
            "--predict and --export need memory for three copies of the tables, and this machine "
            "has less. Run them on a larger one."
        )
    if job.options.export:
        export.check(job.options.export, job.options.model_dir)
    if job.options.predict:
        predict.check(job)


def serve(job: Job, trained: TrainedModel, results: IO[bytes]) -> None:
    """Carries out --predict and --export, with the newest checkpoint in --model_dir."""
    options = job.options
    if not options.model_dir or not (found := trained.newest(options.model_dir)):
        raise SpecError(f'"{options.model_dir}" holds no checkpoint.')
    job, size = compatibility.adopted(job, found.record), job.plan.global_batch_size
    job = dataclasses.replace(
        job,
        plan=job.config.plan(topology=Topology(1, 1), global_batch_size=size, stacking=None),
        tpu="",
        found_widths=tuple(found.record.settings.get(compatibility.DENSE_WIDTHS, ())),
    )
    remedy = "Use the config and the vocabularies that it was trained with."
    compatibility.check_unchanged(found, job, training=False, remedy=remedy)
    trained.build(job, found.path)
    if options.predict:
        predict.write(trained, job, results)
    if options.export:
        export.write(trained, job, found.record.step, options.export)
