"""`to_ids` for a dataset."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec, flatten_features
from tpuinput.tf._elements import (
    check_dataset,
    is_none,
    map_elements,
    static_rows,
)
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.locating import (
    check_ids,
    check_weights,
    fill,
    find_ids,
    follow,
    is_mask,
    prune,
    replace_items,
    unpair,
)
from tpuinput.tf._rows import common_rows, with_rows


def clean(
    features: Any,
    *,
    dense: bool = False,
    weighted: bool | None = None,
    masked: bool = False,
    count_dropped: bool = False,
) -> Callable[[Any], Any]:
    """Returns a step for `Dataset.apply` that does what `to_ids` does, in TensorFlow ops.

    Examples:
        >>> from tpuinput import FeatureSpec, TableSpec
        >>> features = {"history": FeatureSpec(TableSpec("movies", 100, 8), padding_id=0)}
        >>> rows = {"history": [[0, 2, 4], [0, 0, 0]]}
        >>> batches = tf.data.Dataset.from_tensors((rows, [1.0, 0.0]))
        >>> ids, label = batches.apply(clean(features)).get_single_element()
        >>> ids["history"].to_list()
        [[2, 4], []]

    The dataset must be batched. The ids are the element itself, or the first item of a tuple, or
    the `"features"` or `"sparse_features"` of a dict, at any depth. Their place may hold
    `(ids, weights)` instead.
    Everything else in the element passes through, other keys beside the ids too.

    Ids come out as int32 and weights as float32, in forms that `TPUEmbedding.enqueue` accepts:
    `[batch]` for one unweighted id a row that no rule can remove, and ragged otherwise. The
    weights of an unweighted feature are None.

    Args:
        features: Any nest of `FeatureSpec`.
        dense: Whether to give `(ids, weights)` of shape `[batch, width]` instead, for XLA and
            Keras 3. Gaps hold id 0 with weight 0. The width is `max_length`, or else the input's.
        weighted: Whether the ids are the first of a pair `(ids, weights)`. By default they are
            if the second holds floats and follows `features`.
        masked: Whether elements are `(batch, mask)`, from `remainder="pad"`. GraphIds marked False
            then give no ids. A `"mask"` beside `"features"` has that effect without this.
        count_dropped: Whether to give `(ids, weights, dropped)`. For each feature, `dropped` has
            the ids of each row that `on_invalid="drop"` and `truncate` removed, as `[batch]`.

    Returns:
        A function from dataset to dataset. It raises `BatchError` or `ShapeError` for wrong types
        and shapes. An id or a weight that breaks a rule raises `InvalidArgumentError` when read.
    """
    flatten_features(features)

    def apply(dataset: Any) -> Any:
        check_dataset(dataset)
        cleaner = _Cleaner(features, dense, count_dropped)
        spec = dataset.element_spec
        route, paired = find_ids(features, spec, weighted, masked)
        cleaner.check(*unpair(follow(spec, route), paired))

        def descend(value: Any, route: tuple[Any, ...], mask: Any) -> Any:
            if not route:
                return cleaner.run(*unpair(value, paired), mask)
            if isinstance(value, Mapping) and is_mask(value.get("mask")):
                mask = value["mask"] if mask is None else mask & value["mask"]
            return replace_items(value, {route[0]: descend(value[route[0]], route[1:], mask)})

        def run(element: Any) -> Any:
            return descend(element, route, element[1] if masked else None)

        return map_elements(dataset, run, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)

    return apply


@dataclass(frozen=True)
class _Cleaner:
    features: Any
    dense: bool
    count_dropped: bool

    def check(self, ids: Any, weights: Any) -> None:
        """Refuses what the type specs show to be wrong."""
        paths, specs = [], []
        for path, feature, id_spec, weight_spec in self._leaves(ids, weights):
            check_ids(path, id_spec)
            if self.dense and _width(feature, id_spec) is None:
                raise SpecError(
                    f'feature "{path}" has rows of any length, and dense=True needs a fixed '
                    "width. Give it a max_length."
                )
            paths.append(path)
            specs.append(id_spec)
            if weight_spec is not None:
                paths.append(f"{path} (weights)")
                specs.append(weight_spec)
                check_weights(path, weight_spec)
        static_rows(paths, specs)

    def run(self, ids: Any, weights: Any, mask: Any) -> Any:
        """Returns what takes the place of the ids and their weights."""
        leaves = self._leaves(ids, weights)
        named = {path: tensor for path, _, tensor, _ in leaves}
        named |= {
            f"{path} (weights)": tensor for path, _, _, tensor in leaves if tensor is not None
        }
        named |= {} if mask is None else {"the mask": mask}
        known = static_rows(list(named), list(named.values()))
        with tf.control_dependencies([common_rows(list(named), list(named.values()))]):
            results = [self._feature(*leaf, mask, known and known[1]) for leaf in leaves]
        new_ids, new_weights, dropped = (iter(column) for column in zip(*results, strict=True))
        ids = fill(self.features, ids, new_ids)
        if weights is None and not self.dense and not self.count_dropped:
            return ids
        pair = ids, fill(self.features, None, new_weights)
        return (*pair, fill(self.features, None, dropped)) if self.count_dropped else pair

    def _leaves(self, ids: Any, weights: Any) -> list[tuple[str, FeatureSpec, Any, Any]]:
        structure, specs = flatten_features(self.features)
        id_leaves = structure.match(prune(self.features, ids), "the element")
        weight_leaves = structure.match(weights, "the weights", optional=True)
        weight_leaves = [None if is_none(leaf) else leaf for leaf in weight_leaves]
        return list(zip(structure.paths, specs, id_leaves, weight_leaves, strict=True))

    def _feature(
        self, path: str, spec: FeatureSpec, ids: Any, weights: Any, mask: Any, size: int | None
    ) -> tuple[Any, ...]:
        rows, dropped = graph_rules.clean(
            graph_rules.in_batch(path), spec, graph_rules.read(path, ids, weights), mask
        )

        def ragged(values: Any) -> Any:
            return tf.RaggedTensor.from_row_splits(values, rows.splits, validate=False)

        if self.dense:
            forms = list(rows.dense(None, _width(spec, ids)))
        elif weights is None and mask is None and _keeps_one_id(spec, ids):
            forms = [rows.values, None]
        else:
            forms = [ragged(rows.values), None if weights is None else ragged(rows.weights)]
        return tuple(None if form is None else with_rows(form, size) for form in (*forms, dropped))


def _input_width(ids: Any) -> int | None:
    return 1 if ids.shape.rank == 1 else ids.shape[1]


def _width(spec: FeatureSpec, ids: Any) -> int | None:
    # A sparse tensor may repeat an index, so its shape does not bound the ids of a row.
    sparse = isinstance(ids, tf.SparseTensor | tf.SparseTensorSpec)
    return spec.max_length or (None if sparse else _input_width(ids))


def _keeps_one_id(spec: FeatureSpec, ids: Any) -> bool:
    removes = spec.padding_id is not None or spec.on_invalid == "drop"
    return isinstance(ids, tf.Tensor) and _input_width(ids) == 1 and not (removes or spec.sequence)
