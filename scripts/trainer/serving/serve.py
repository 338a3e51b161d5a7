"""Loads a checkpoint of any topology on one device, to score and export with."""

import dataclasses
from typing import IO, Any

import tpuinput
from trainer.backend import Trained, module_of
from trainer.checkpoint import meaning
from trainer.job import Job, binary_labels, fits_memory
from trainer.options import FLAGS
from trainer.serving import export, predict


def check(job: Job) -> None:
    """Refuses what would fail after training, before it starts."""
    if not fits_memory(job, 1):
        raise tpuinput.CapacityError(
            "--predict and --export need memory for three copies of the tables, and this machine "
            "has less. Run them on a larger one."
        )
    if FLAGS.export:
        export.check(FLAGS.export)
    if FLAGS.predict:
        predict.check(job)


def serve(job: Job, results: IO[Any]) -> None:
    """Carries out --predict and --export, with the newest checkpoint in --model_dir."""
    trained: Trained = module_of("trained").Trained(FLAGS.model_dir)
    if not trained.found:
        raise tpuinput.SpecError(f'"{FLAGS.model_dir}" holds no checkpoint.')
    path, saved = trained.found
    job, task = meaning.adopted(job, FLAGS.task, saved)
    job = dataclasses.replace(
        job,
        plan=job.config.plan(
            topology=tpuinput.Topology(1, 1),
            global_batch_size=job.plan.global_batch_size,
            stacking=None,
        ),
        tpu=None,
        dense_widths=tuple(saved.settings.get(meaning.DENSE_WIDTHS, ())),
    )
    way_out = "Use the config and the vocabularies that it was trained with."
    now = meaning.record_of(job, task)
    meaning.check_unchanged(path, saved, now, training=False, way_out=way_out)
    trained.build(job, task)
    if FLAGS.predict:
        predict.write(trained, job, binary_labels(job, task), results)
    if FLAGS.export:
        export.write(trained, job, FLAGS.export)
