"""The part of `distribute` that turns a batch's ids into each replica's buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tpuinput._pack.minibatches import Agree
from tpuinput._plan.plan import Plan
from tpuinput._plan.stack import Replicated
from tpuinput.tf._elements import Components
from tpuinput.tf._ids.locating import find_ids
from tpuinput.tf._rows import Component
from tpuinput.tf._sparsecore.planned import REPLICATED, format_of, key_of, replicated_of
from tpuinput.tf._sparsecore.replicated import as_one, dense_ids
from tpuinput.tf._sparsecore.writer import BlockWriter


@dataclass(frozen=True)
class IdsToBlocks:
    """Which of an element's components are packed, by their numbers, and into what."""

    ids: tuple[int, ...]  # For each feature.
    weights: tuple[int | None, ...]
    masks: tuple[int, ...]
    key: str
    specs: tuple[tf.TensorSpec, ...]  # Of one replica's blocks, then of any replicated features.
    replicated: tuple[Replicated, ...]
    calls_python: bool
    writer: BlockWriter = field(compare=False)

    @classmethod
    def of(
        cls,
        plan: Plan,
        element_spec: Any,
        *,
        replicas: int,
        cores_per_replica: int,
        cleaned: bool,
        weighted: bool | None,
        masked: bool,
        agree: Agree | None,
    ) -> "IdsToBlocks":
        """Finds the ids as `clean` does. `replicas` are those that one pipeline feeds."""
        location = find_ids(plan.features, element_spec, weighted, masked)
        for feature in location.inputs(element_spec):
            feature.check()
        components = Components.of(element_spec)
        numbered = components.unflatten(range(len(components.specs)))
        inputs, masks = location.inputs(numbered), tuple(location.masks(numbered))
        ids, weights = tuple(one.ids for one in inputs), tuple(one.weights for one in inputs)
        form = format_of(plan, replicas * cores_per_replica, cleaned)
        specs = [tf.TensorSpec([cores_per_replica, form.words], tf.int32)]
        replicated = replicated_of(plan, cleaned)
        if width := sum(feature.spec.max_length or 1 for feature in replicated):
            rows = cores_per_replica * plan.per_core_batch_size
            specs.append(tf.TensorSpec([rows, 2 * width], tf.int32))
        key, writer = key_of(plan, cleaned), BlockWriter(form, agree)
        return cls(ids, weights, masks, key, tuple(specs), replicated, agree is not None, writer)

    def blocks(
        self, tensors: Mapping[int, Component], mask: tf.Tensor | None, replicas: int
    ) -> list[tf.Tensor]:
        """Returns each replica's piece of each of `specs`, from these replicas' rows alone."""
        masks = [tensors[number] for number in self.masks] + ([] if mask is None else [mask])
        ids = [tensors[number] for number in self.ids]
        weights = [None if number is None else tensors[number] for number in self.weights]
        mask = tf.reduce_all(masks, axis=0) if masks else None
        whole = [self.writer(ids, weights, mask, {})]
        if self.replicated:
            rows = replicas * self.specs[1].shape[0]
            whole.append(as_one(dense_ids(self.replicated, ids, weights, mask, rows)))
        return [piece for tensor in whole for piece in tf.split(tensor, replicas)]

    def leaves(self, count: int, columns: Sequence[Any], none: tf.TypeSpec | None) -> list[Any]:
        """Returns all `count` components of a step, from those that pass and then the blocks."""
        rest, taken = iter(columns), self.ids + self.weights
        leaves = [none if number in taken else next(rest) for number in range(count)]
        keys = [self.key, REPLICATED][: len(self.specs)]
        packed = {key: next(rest) for key in keys}
        for number in self.ids:  # At every feature, so that a model may pick them out by name.
            leaves[number] = dict(packed)
        return leaves
