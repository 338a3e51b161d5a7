"""Takes the ids out of a host's element, and builds each replica's element around its buffers."""

from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.errors import ShapeError
from tpuinput.tf._elements import TENSOR_SPECS, check_batched, is_none
from tpuinput.tf._ids.locating import (
    check_ids,
    check_weights,
    find_ids,
    follow,
    masks_along,
    replace_items,
    unpair,
)
from tpuinput.tf._rows import count_rows, with_rows
from tpuinput.tf._sparsecore.writer import check_rows
from tpuinput.tf._splitting import join, shard_spec, split


class HostBatches:
    """Where a dataset's elements hold their ids, weights and masks."""

    def __init__(self, plan: Plan, spec: Any, weighted: bool | None, masked: bool) -> None:
        self._plan, self._spec, self._masked = plan, spec, masked
        self._route, self._paired = find_ids(plan.features, spec, weighted, masked)
        for path, ids, weights in zip(view_of(plan).paths, *self._ids(spec), strict=True):
            check_ids(path, ids)
            if weights is not None:
                check_weights(path, weights)
                check_rows(f"{path} (weights)", weights.shape[0], plan.per_host_batch_size)
            check_rows(path, ids.shape[0], plan.per_host_batch_size)
        for path, other in self._others(spec).items():
            check_batched(path, other)
            check_rows(path, other.shape[0], plan.per_host_batch_size)

    def inputs(self, element: Any) -> tuple[list[Any], list[Any], Any]:
        """Returns each feature's ids, each feature's weights or None, and the mask or None."""
        masks = [follow(element, keys) for keys in masks_along(element, self._route, self._masked)]
        return *self._ids(element), tf.reduce_all(masks, axis=0) if masks else None

    def other_rows(self, element: Any) -> dict[str, Any]:
        """Returns the rows of each tensor that passes through and has no static size, by path."""
        others = self._others(element).items()
        return {path: count_rows(tensor) for path, tensor in others if tensor.shape[0] is None}

    def cut(self, element: Any, buffers: list[Any]) -> list[Any]:
        """Returns an element for each replica, with its buffers in the place of the ids."""
        plan, specs = self._plan, self._others(self._spec)
        others, rows = self._others(element), plan.per_core_batch_size
        shards = {}
        # Packing checks the rows of every tensor, and words that error best.
        with tf.control_dependencies(tf.nest.flatten(buffers)[:1]):
            for path, tensor in others.items():
                pieces = split(path, tensor, range(len(buffers)), len(buffers), rows)
                joined = join(shard_spec(specs[path], rows), iter(pieces), len(buffers))
                shards[path] = [with_rows(shard, rows) for shard in joined]
        return [
            self._rebuilt(element, lambda path, _, core=core: shards[path][core], own)
            for core, own in enumerate(buffers)
        ]

    def _ids(self, element: Any) -> tuple[list[Any], list[Any]]:
        structure = view_of(self._plan).structure
        ids, weights = unpair(follow(element, self._route), self._paired)
        leaves = structure.match(weights, "the weights", optional=True)
        return (
            structure.match(ids, "the ids' place in the element"),
            [None if is_none(leaf) else leaf for leaf in leaves],
        )

    def _others(self, element: Any) -> dict[str, Any]:
        """Returns the tensors that are neither ids nor their weights, by path."""
        found: dict[str, Any] = {}
        self._rebuilt(element, found.setdefault, None)
        return found

    def _rebuilt(self, value: Any, change: Any, buffers: Any, keys: tuple[Any, ...] = ()) -> Any:
        """Returns an element with `buffers` for its ids, and `change(path, it)` for the rest."""
        if keys == self._route:
            return buffers
        if isinstance(value, Mapping):
            items: Iterable[tuple[Any, Any]] = value.items()
        elif isinstance(value, tuple):
            items = enumerate(value)
        elif is_none(value):
            return None
        else:
            path = "/".join(map(str, keys))
            if isinstance(value, tf.TypeSpec) and not isinstance(value, TENSOR_SPECS):
                raise ShapeError(f'"{path}" must be a dense, ragged or sparse tensor.')
            return change(path, value)
        changed = {key: self._rebuilt(item, change, buffers, (*keys, key)) for key, item in items}
        return replace_items(value, changed)
