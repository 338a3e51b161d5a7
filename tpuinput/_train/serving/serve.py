"""The job that scores and exports: one device, with a checkpoint of any topology."""

import dataclasses

from tpuinput import CapacityError, SpecError, Topology
from tpuinput._console import tell
from tpuinput._storage.places import shown
from tpuinput._train.checkpoint import compatibility
from tpuinput._train.checkpoint.record import FoundCheckpoint
from tpuinput._train.job.job import Job, fits_memory
from tpuinput._train.serving import export, predict
from tpuinput._train.serving.side_cells import unservable_rows


def check(job: Job) -> None:
    """Refuses what would fail after training, before it starts."""
    if not fits_memory(job, 1):
        raise CapacityError(
            "--predict and --export need memory for three copies of the tables, and this machine "
            "has less. Run them on a larger one."
        )
    if job.options.export:
        export.check(job.options.export, job.options.model_dir)
        for message in unservable_rows(job.config):
            tell(f"warning: {message}")
    if job.options.predict:
        predict.check(job)


def job_to_serve(job: Job, found: FoundCheckpoint | None) -> tuple[Job, FoundCheckpoint]:
    """Returns the job on one core with the checkpoint, or refuses one that does not suit it."""
    if not found:
        folder = shown(job.options.model_dir or "")
        raise SpecError(f'"{folder}" holds no checkpoint.')
    found.refuse_if_outdated()
    job, size = compatibility.adopted(job, found.record), job.plan.global_batch_size
    job = dataclasses.replace(
        job,
        plan=job.config.plan(topology=Topology(1, 1), global_batch_size=size, stacking=None),
        tpu="",
        found_types=found.record.settings.get(compatibility.SEQUENCE_TYPES, {}),
        found_widths=tuple(found.record.settings.get(compatibility.DENSE_WIDTHS, ())),
    )
    remedy = (
        "Use the config and the vocabularies that it was trained with. If a table has grown, first "
        "train on the data that made it grow."
    )
    compatibility.check_unchanged(found, job, training=False, remedy=remedy)
    return job, found
