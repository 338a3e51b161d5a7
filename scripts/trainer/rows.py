"""Which rows a pass over the files takes, and in what order."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

import tpuinput
from trainer.holdout import OldIds, place_by_ids
from trainer.job import Job, leaves_of
from trainer.options import FLAGS

LABEL_RULE = "Binary labels lie from 0 to 1. Use --task=regression for these:"


@dataclasses.dataclass(frozen=True)
class Rows:
    """Every row of some files once.

    Attributes:
        job: The job.
        files: The files.
        binary: For each label, whether it must lie from 0 to 1.
        share: The part of the rows that counts, as a range within 0 to 1; see `holdout.py`.
        shuffle_seed: Decides the order of the rows. None keeps the files' order.
    """

    job: Job
    files: list[str]
    binary: tuple[bool, ...]
    share: tuple[float, float] = (0, 1)
    shuffle_seed: int | None = None

    @classmethod
    def for_training(cls, job: Job, binary: tuple[bool, ...], epoch: int) -> "Rows":
        """Returns the rows of an epoch, from 0."""
        return cls(job, job.files, binary, (FLAGS.holdout, 1), FLAGS.seed << 32 | epoch)

    @classmethod
    def for_evaluation(cls, job: Job, binary: tuple[bool, ...]) -> "Rows":
        """Returns the rows that the flags ask to evaluate."""
        # Sorted rows can pass limits that hold for training's order. No metric depends on it.
        seed = 0 if job.packs else None
        return cls(job, FLAGS.eval_files or job.files, binary, (0, FLAGS.holdout or 1), seed)

    @property
    def config(self) -> Any:
        """The config to read with. Its batches have a place for each row, if one is needed."""
        return self.job.config if self.share == (0, 1) else self.job.config_with_split

    @functools.cached_property
    def old_ids(self) -> list[OldIds | None]:
        """For a place by ids."""
        return self.job.holdout.old_ids(self.job.origin)

    @property
    def order(self) -> dict[str, Any]:
        """The keywords of `tpuinput.read` and `tpuinput.feed` that give the order."""
        if self.shuffle_seed is None:
            return {"shuffle": False}
        return {"shuffle": False, **self.job.shuffling, "seed": self.shuffle_seed}

    def bound(self, read: Any, **options: Any) -> Any:
        """Returns `tpuinput.read`, or a function like it, with the arguments of this pass."""
        hosts = self.job.reading_hosts
        options |= {"per_host_batch_size": self.job.plan.global_batch_size // hosts, **self.order}
        return functools.partial(read, self.config, self.files, num_hosts=hosts, **options)

    def counted(self, batch: Mapping[str, Any]) -> np.ndarray:
        """Checks the labels of a batch from `tpuinput.read`, and tells which rows count."""
        labels = batch["label"].reshape(len(batch["mask"]), -1)
        if len(wrong := labels[((labels < 0) | (labels > 1)) & self.binary]):
            raise tpuinput.BatchError(f"{LABEL_RULE} {wrong[:3]}", value=float(wrong[0]))
        if self.share == (0, 1):
            return batch["mask"]
        if (place := batch.get("split")) is None:
            place = place_by_ids(leaves_of(batch["features"]), batch, self.old_ids)
        return batch["mask"] & (self.share[0] <= place) & (place < self.share[1])
