"""Which rows a pass over the files takes, and in what order."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Self, TypedDict, TypeVar

from tpuinput import Config, Reader, SpecError, read
from tpuinput._batch.id_batch import Array
from tpuinput._config.model import with_binary_labels
from tpuinput._order.corpus import Corpus
from tpuinput._order.sharing import listed_alike
from tpuinput._order.state.stored import is_seeded
from tpuinput._pack.minibatches import Agree
from tpuinput._spec.nest import flatten
from tpuinput._storage.documents import Files
from tpuinput._storage.listing import Listing
from tpuinput._storage.places import Place
from tpuinput._train.holdout import OldIds, place_by_ids
from tpuinput._train.job.job import Job

_T = TypeVar("_T")


class ReadArguments(TypedDict, total=False):
    history_files: Files | None
    shuffle: bool
    shuffle_buffer_size: int
    seed: int
    order_by: list[str]


@dataclasses.dataclass(frozen=True)
class RowSelection:
    """Every row of some files once."""

    job: Job
    files: Files
    share: tuple[float, float] = (0, 1)  # The places of the rows that count; see `holdout.py`.
    seed: int | None = None  # Decides the order of the rows. None keeps the files' order.
    shuffle_buffer_size: int | None = None  # The rows shuffled together. None mixes all the files.
    state: Mapping[str, Any] | None = None  # A reader's, if the pass begins after its first step.
    order_by: tuple[str, ...] = ()
    history_files: Files | None = None

    @classmethod
    def for_training(cls, job: Job, epoch: int, state: Mapping[str, Any] | None = None) -> Self:
        """Returns the rows of an epoch, from 0. One that has begun keeps its state's windows."""
        options, size = job.options, job.options.shuffle_buffer_size
        if size is None and state and not state.get("shuffle"):
            size = state["shuffle_buffer_size"]
        if state and is_seeded(state) and (then := state["seed"] >> 32) != options.seed:
            raise SpecError(
                f"The checkpoint's epoch was shuffled with --seed={then}, and now it is "
                f"{options.seed}. Pass the same."
            )
        seed, columns = options.seed << 32 | epoch, tuple(options.order_by)
        return cls(job, job.training_files, (options.holdout, 1), seed, size, state, columns)

    @classmethod
    def for_evaluation(cls, job: Job) -> Self:
        # Sorted rows can pass limits that hold for training's order. No metric depends on it.
        options, seed = job.options, 0 if job.packs else None
        share = (0, options.holdout or 1)
        size, earlier = options.shuffle_buffer_size, job.history_files
        return cls(job, job.evaluation_files, share, seed, size, history_files=earlier)

    def listed(self, process_index: int, agree: Agree) -> Self:
        """Returns the rows of the files that there are now, so that all readers have the same."""

        def listing(files: Files) -> Listing:
            open_corpus = functools.partial(Corpus, self.config, files)
            return Listing(listed_alike(agree, process_index, open_corpus).files)

        earlier = self.history_files and listing(self.history_files)
        return dataclasses.replace(self, files=listing(self.files), history_files=earlier)

    @functools.cached_property
    def config(self) -> Config:
        """The config to read with. Its batches have a place for each row, if one is needed."""
        config = self.job.config if self.share == (0, 1) else self.job.config_with_split
        return with_binary_labels(config, itertools.compress(config.data.labels, self.job.binary))

    @functools.cached_property
    def old_ids(self) -> list[OldIds | None]:
        return self.job.holdout.old_ids(self.job.origin)

    @property
    def order(self) -> ReadArguments:
        """The keywords of `read` and `feed` that give the order, and the events before the rows."""
        if self.seed is None:
            return {"shuffle": False, "history_files": self.history_files}
        size = self.shuffle_buffer_size
        return {
            "shuffle": size is None,
            "shuffle_buffer_size": size or 0,
            "seed": self.seed,
            "order_by": list(self.order_by),
            "history_files": self.history_files,
        }

    def bound(self, read: Callable[..., _T]) -> Callable[..., _T]:
        """Returns `read`, or a function like it, with the arguments of this pass."""
        hosts = self.job.reading_hosts
        size = self.job.plan.global_batch_size // hosts
        return functools.partial(
            read, self.config, self.files, per_host_batch_size=size, num_hosts=hosts, **self.order
        )

    def reader(self, host_index: int = 0, agree: Agree | None = None) -> Reader:
        try:
            return self.bound(read)(host_index=host_index, agree=agree, state=self.state)
        except SpecError as error:
            if not self.state:
                raise
            folder = self.job.options.model_dir or ""
            if Place.of(folder).user or Place.of(folder).options:  # They are not to be shown.
                folder = "<this --model_dir>"
            raise SpecError(
                f"The checkpoint's epoch cannot resume. {error} To start one from the trained "
                f"weights, pass --warm_start={folder} and a new --model_dir. That trains on every "
                "file that you give it, so leave out those that must not be repeated."
            ) from None

    def counted(self, batch: Mapping[str, Any]) -> Array:
        """Tells which rows of a batch from `read` count."""
        mask: Array = batch["mask"]
        if self.share != (0, 1):
            if (place := batch.get("split")) is None:
                place = place_by_ids(flatten(batch["features"])[1], batch["dense"], self.old_ids)
            mask = mask & (self.share[0] <= place) & (place < self.share[1])
        return mask
