"""The dataset that `distribute` returns, and its iterator.

TensorFlow's distributed iterator cannot be checkpointed, fetches each replica's batch separately,
and forgets the static batch size on several workers. This one holds one plain iterator for each
pipeline, whose elements are whole steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import tensorflow as tf

from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import SpecError
from tpuinput.tf import _compat
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._distribute import lockstep
from tpuinput.tf._distribute.ids_to_blocks import IdsToBlocks
from tpuinput.tf._elements import NONE_SPEC, Components
from tpuinput.tf._rows import Component, ComponentSpec
from tpuinput.tf._splitting import Pieces, join, shard_spec
from tpuinput.tf._strategy import Host


class PaddedStep(NamedTuple):
    """A step of `remainder="pad"`. Its fields' names tell Keras's steps that it is no `(x, y)`."""

    batch: Any
    mask: Any


@dataclass(frozen=True)
class StepLayout:
    """How the pipelines' elements become a step. Equal layouts share a `tf.function`'s traces.

    A pipeline's element is `(report, pieces)`: see `lockstep.report` and `splitting.split`.
    """

    strategy: tf.distribute.Strategy
    hosts: tuple[Host, ...]  # One for each pipeline of this process, with the replicas it feeds.
    num_pipelines: int  # Over all processes.
    same_data: bool  # Whether each pipeline reads the global batches.
    components: Components  # Of a batch as it is read.
    per_core_batch_size: int
    remainder: str
    packing: IdsToBlocks | None = None

    @property
    def shards_per_batch(self) -> int:
        """The replicas that one batch of a pipeline is for."""
        replicas: int = self.strategy.num_replicas_in_sync
        return replicas if self.same_data else replicas // self.num_pipelines

    @property
    def batch_size(self) -> int:
        """The rows of a full batch of a pipeline."""
        return self.shards_per_batch * self.per_core_batch_size

    @cached_property
    def shard_specs(self) -> list[ComponentSpec]:
        """The specs of one replica's components; then of its blocks and its mask, if it has any."""
        rows, specs = self.per_core_batch_size, self.components.specs
        shards = [shard_spec(specs[number], rows) for number in self.passing]
        blocks = self.packing.specs if self.packing else ()
        return [*shards, *blocks, *[tf.TensorSpec([rows], tf.bool)] * (self.remainder == "pad")]

    @cached_property
    def passing(self) -> list[int]:
        """The numbers of the components that are not packed."""
        packed = self.packing.ids + self.packing.weights if self.packing else ()
        return [number for number in range(len(self.components.specs)) if number not in packed]

    @cached_property
    def element_spec(self) -> Any:
        """The spec of a step."""
        specs = self.shard_specs
        if self.strategy.num_replicas_in_sync > 1:
            count = sum(len(host.replicas) for host in self.hosts)
            specs = [_compat.PerReplicaSpec(*[spec] * count) for spec in specs]
        return self._nest(specs, NONE_SPEC)

    def step(self, pieces: Sequence[Pieces]) -> Any:
        """Returns the step that these pieces, one list for each pipeline, make."""
        columns: list[dict[int, Component]] = [{} for _ in self.shard_specs]
        for host, rest in zip(self.hosts, map(iter, pieces), strict=True):
            with tf.device(host.device):
                for column, spec in zip(columns, self.shard_specs, strict=True):
                    shards = join(spec, rest, len(host.replicas))
                    column.update(zip(host.replicas, shards, strict=True))
        if self.strategy.num_replicas_in_sync == 1:
            return self._nest([column[0] for column in columns])
        return self._nest([_compat.PerReplica([c[n] for n in sorted(c)]) for c in columns])

    @cached_property
    def has_step(self) -> Callable[..., tf.Tensor]:
        """A function from this process's reports to whether all hosts take the step."""

        @plain_python
        def decide(*local: tf.Tensor) -> tf.Tensor:
            reports, before = tf.stack(local), self.hosts[0].number
            if others := self.num_pipelines - len(local):  # A sum gathers theirs into the zeros.
                placed = tf.pad(reports, [[before, others - before], [0, 0]])
                summed = self.strategy.reduce("SUM", placed, axis=None)
                reports = tf.ensure_shape(summed, placed.shape)
            return lockstep.has_step(reports, self.same_data, self.batch_size, self.remainder)

        # Eager steps share one graph, and so one collective. In a caller's graph each step gets
        # a new one: two steps could otherwise be in the same collective at once.
        traced = tf.function(decide, autograph=False)
        return lambda *reports: (traced if tf.executing_eagerly() else decide)(*reports)

    def _nest(self, leaves: Sequence[Any], none: tf.TypeSpec | None = None) -> Any:
        count, packing = len(self.components.specs), self.packing
        parts = packing.leaves(count, leaves, none) if packing else leaves
        element = self.components.unflatten(parts, none)
        return PaddedStep(element, leaves[-1]) if self.remainder == "pad" else element


class _Pipelines(_compat.Composite):
    """A layout, with a plain dataset or iterator for each of its pipelines."""

    _layout: StepLayout

    @property
    def element_spec(self) -> Any:
        """The type specs of a step."""
        return self._layout.element_spec


class StepIterator(
    _Pipelines,
    tf.distribute.DistributedIterator,  # type: ignore[misc]
    _compat.Trackable,  # type: ignore[misc]
):
    """Gives one step at a time. `tf.train.Checkpoint` saves and restores its position."""

    def __init__(self, layout: StepLayout, parts: Sequence[tf.data.Iterator]) -> None:
        super().__init__(layout, parts)
        # A position holds rows that were read ahead, so no other host may restore it.
        for host, iterator in zip(layout.hosts, parts, strict=True):
            _compat.track(self, iterator, f"host_{host.number}")

    def __iter__(self) -> "StepIterator":
        return self

    @plain_python
    def __next__(self) -> Any:
        try:
            return self.get_next()
        except tf.errors.OutOfRangeError:
            raise StopIteration from None

    @plain_python
    def get_next(self, name: str | None = None) -> Any:
        """Returns the next step, or raises `OutOfRangeError`."""
        reports, pieces = self._read()
        if self._layout.num_pipelines == 1:
            return self._layout.step(pieces)
        go_on = self._layout.has_step(*reports)
        if tf.executing_eagerly():
            if not go_on:
                raise tf.errors.OutOfRangeError(None, None, "End of sequence")
            return self._layout.step(pieces)
        not_ended = tf.cond(go_on, lambda: tf.constant(0, tf.int64), _end_of_sequence)
        with tf.control_dependencies([not_ended]):
            return self._layout.step(list(map(tf.identity_n, pieces)))

    @plain_python
    def get_next_as_optional(self) -> tf.experimental.Optional:
        """Returns the next step in a `tf.experimental.Optional`, which is empty at the end."""
        get_pieces: Callable[[], list[Pieces]]
        if self._layout.num_pipelines == 1:
            with tf.device(self._layout.hosts[0].device):
                optional = self._parts[0].get_next_as_optional()
            has_value, get_pieces = optional.has_value(), lambda: [optional.get_value()[1]]
        else:
            reports, pieces = self._read()
            has_value, get_pieces = self._layout.has_step(*reports), lambda: pieces
        return tf.cond(
            has_value,
            lambda: tf.experimental.Optional.from_value(self._layout.step(get_pieces())),
            lambda: tf.experimental.Optional.empty(self.element_spec),
        )

    def _read(self) -> tuple[list[tf.Tensor], list[Pieces]]:
        elements = []
        for host, iterator in zip(self._layout.hosts, self._parts, strict=True):
            with tf.device(host.device):
                elements.append(iterator.get_next())
        return [report for report, _ in elements], [pieces for _, pieces in elements]


class StepDataset(_Pipelines, _compat.DistributedDatasetBase):  # type: ignore[misc]
    """A `tf.distribute.DistributedDataset` whose every replica has the same static batch size."""

    def __init__(
        self,
        layout: StepLayout,
        parts: Sequence[tf.data.Dataset],
        steps: int = tf.data.UNKNOWN_CARDINALITY,
        start_at: Callable[[int], "StepDataset"] | None = None,
    ) -> None:
        super().__init__(layout, parts)
        self._steps, self._start_at = steps, start_at

    @property
    def cardinality(self) -> int:
        """The number of steps, or `tf.data.UNKNOWN_CARDINALITY` or `INFINITE_CARDINALITY`."""
        return self._steps

    def __len__(self) -> int:
        if self._steps < 0:
            raise TypeError("The number of steps is unknown or infinite.")
        return self._steps

    def __bool__(self) -> bool:
        return True

    @plain_python
    def __iter__(self) -> StepIterator:
        iterators = []
        for host, dataset in zip(self._layout.hosts, self._parts, strict=True):
            with tf.device(host.device):
                iterators.append(iter(dataset))
        return StepIterator(self._layout, iterators)

    def skip(self, steps: int) -> "StepDataset":
        """Returns this dataset without its first steps, to resume a run.

        Args:
            steps: The number of steps to leave out. Their rows are still read.

        Raises:
            SpecError: The dataset is an argument of a `tf.function`. Call `skip` before that.
        """
        if self._start_at is None:
            raise SpecError("Call skip before passing the dataset to a tf.function.")
        return self._start_at(whole_number("steps", steps, minimum=0, maximum=2**62))


def _end_of_sequence() -> tf.Tensor:
    """Raises `OutOfRangeError` from inside a graph, which only an iterator can."""
    return iter(tf.data.Dataset.range(0)).get_next()
