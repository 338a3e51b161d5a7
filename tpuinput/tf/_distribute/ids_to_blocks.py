"""The part of `distribute` that turns a batch's ids into each replica's buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tpuinput._pack.minibatches import Agree
from tpuinput._plan.plan import Plan
from tpuinput._plan.stack import Replicated
from tpuinput._spec.specs import FeatureSpec
from tpuinput.tf._elements import Components
from tpuinput.tf._ids.locating import FeatureInput, find_ids
from tpuinput.tf._rows import Component
from tpuinput.tf._sparsecore import planned
from tpuinput.tf._sparsecore.lengths import cleaned_lengths
from tpuinput.tf._sparsecore.replicated import as_one, dense_ids
from tpuinput.tf._sparsecore.writer import BlockWriter
from tpuinput.tf._splitting import shard_spec


@dataclass(frozen=True)
class IdsToBlocks:
    """Which of an element's components are packed, by their numbers, and into what."""

    ids: tuple[int, ...]  # For each feature.
    weights: tuple[int | None, ...]
    masks: tuple[int, ...]
    keys: tuple[planned.BlocksKey, ...]  # For each feature. They are equal as strings.
    beside: tuple[str, ...]  # The keys of what comes with the blocks.
    specs: tuple[tf.TensorSpec, ...]  # Of one replica's blocks, then of each of `beside`.
    replicated: tuple[Replicated, ...]
    sequences: tuple[tuple[int, str, FeatureSpec], ...]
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
        form = planned.format_of(plan, replicas * cores_per_replica, cleaned)
        rows, beside = cores_per_replica * plan.per_core_batch_size, {}
        replicated = planned.replicated_of(plan, cleaned)
        if width := sum(feature.spec.max_length or 1 for feature in replicated):
            beside[planned.REPLICATED] = tf.TensorSpec([rows, 2 * width], tf.int32)
        if sequences := planned.sequences_of(plan, cleaned):
            beside[planned.LENGTHS] = tf.TensorSpec([rows, len(sequences)], tf.int32)
        name = planned.key_of(plan, cleaned)

        def key_for(feature: FeatureInput) -> planned.BlocksKey:
            key = planned.BlocksKey(name)
            key.ids = shard_spec(feature.ids, rows)
            key.weights = None if feature.weights is None else shard_spec(feature.weights, rows)
            return key

        return cls(
            ids=ids,
            weights=weights,
            masks=masks,
            keys=tuple(map(key_for, location.inputs(element_spec))),
            beside=tuple(beside),
            specs=(tf.TensorSpec([cores_per_replica, form.words], tf.int32), *beside.values()),
            replicated=replicated,
            sequences=sequences,
            calls_python=agree is not None,
            writer=BlockWriter(form, agree),
        )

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
        if self.sequences:
            with tf.control_dependencies(whole[:1]):  # Packing reports a bad id most clearly.
                lengths = [
                    cleaned_lengths(path, spec, ids[leaf], weights[leaf], mask)
                    for leaf, path, spec in self.sequences
                ]
            shape = [replicas * self.specs[-1].shape[0], len(lengths)]
            whole.append(tf.reshape(tf.stack(lengths, axis=1), shape))
        return [piece for tensor in whole for piece in tf.split(tensor, replicas)]

    def leaves(self, count: int, columns: Sequence[Any], none: tf.TypeSpec | None) -> list[Any]:
        """Returns all `count` components of a step, from those that pass and then the blocks."""
        rest, taken = iter(columns), self.ids + self.weights
        leaves = [none if number in taken else next(rest) for number in range(count)]
        blocks, beside = next(rest), {key: next(rest) for key in self.beside}
        # At every feature, so that a model may pick them out by name.
        for number, key in zip(self.ids, self.keys, strict=True):
            leaves[number] = {key: blocks, **beside}
        return leaves
