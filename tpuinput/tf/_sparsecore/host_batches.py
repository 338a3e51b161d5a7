"""Takes the ids out of a host's element, and builds each replica's element around its buffers."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpuinput._plan.plan import Plan, view_of
from tpuinput.tf._elements import Components, check_batched, is_none
from tpuinput.tf._ids import locating
from tpuinput.tf._rows import Component, count_rows, with_rows
from tpuinput.tf._sparsecore.writer import check_rows
from tpuinput.tf._splitting import join, shard_spec, split


class HostBatches:
    """Where a dataset's elements hold their ids, weights and masks."""

    def __init__(self, plan: Plan, spec: Any, weighted: bool | None, masked: bool) -> None:
        self._plan, self._masked = plan, masked
        self._route, self._paired = locating.find_ids(plan.features, spec, weighted, masked)
        for path, ids, weights in zip(view_of(plan).paths, *self._ids(spec), strict=True):
            locating.check_ids(path, ids)
            if weights is not None:
                locating.check_weights(path, weights)
                check_rows(f"{path} (weights)", weights.shape[0], plan.per_host_batch_size)
            check_rows(path, ids.shape[0], plan.per_host_batch_size)
        self._components = Components.of(spec)
        self._other_specs = self._others(spec)
        for path, other in self._other_specs.items():
            check_batched(path, other)
            check_rows(path, other.shape[0], plan.per_host_batch_size)

    def inputs(
        self, element: Any
    ) -> tuple[list[Component], list[Component | None], tf.Tensor | None]:
        """Returns each feature's ids, each feature's weights or None, and the mask or None."""
        routes = locating.masks_along(element, self._route, self._masked)
        masks = [locating.follow(element, route) for route in routes]
        return *self._ids(element), tf.reduce_all(masks, axis=0) if masks else None

    def other_rows(self, element: Any) -> dict[str, tf.Tensor]:
        """Returns the rows of each tensor that passes through and has no static size, by path."""
        others = self._others(element).items()
        return {path: count_rows(tensor) for path, tensor in others if tensor.shape[0] is None}

    def cut(self, element: Any, buffers: Sequence[Any]) -> list[Any]:
        """Returns an element for each replica, with its buffers in the place of the ids."""
        rows, count, shards = self._plan.per_core_batch_size, len(buffers), {}
        # Packing checks the rows of every tensor, and words that error best.
        with tf.control_dependencies(tf.nest.flatten(buffers)[:1]):
            for path, tensor in self._others(element).items():
                pieces = split(path, tensor, range(count), count, rows)
                joined = join(shard_spec(self._other_specs[path], rows), iter(pieces), count)
                shards[path] = [with_rows(shard, rows) for shard in joined]
        columns = [shards.get(path, [None] * count) for path in self._components.paths]
        elements = map(self._components.unflatten, zip(*columns, strict=True))
        return [_put(*pair, self._route) for pair in zip(elements, buffers, strict=True)]

    def _ids(self, element: Any) -> tuple[list[Any], list[Any]]:
        structure = view_of(self._plan).structure
        ids, weights = locating.unpair(locating.follow(element, self._route), self._paired)
        leaves = structure.match(weights, "the weights", optional=True)
        return (
            structure.match(ids, "the ids' place in the element"),
            [None if is_none(leaf) else leaf for leaf in leaves],
        )

    def _others(self, element: Any) -> dict[str, Any]:
        """Returns the tensors that are neither ids nor their weights, by path."""
        leaves = self._components.flatten(_put(element, None, self._route))
        pairs = zip(self._components.paths, leaves, strict=True)
        return {path: leaf for path, leaf in pairs if leaf is not None}


def _put(nest: Any, value: Any, route: locating.Keys) -> Any:
    """Returns a copy of `nest` that has `value` at the end of a route of keys."""
    if not route:
        return value
    return locating.replace_items(nest, {route[0]: _put(nest[route[0]], value, route[1:])})
