"""`to_ids` for a dataset."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import flatten_features
from tpuinput.tf._elements import check_dataset, map_elements, static_rows
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.locating import FeatureInput, IdLocation, fill, find_ids, replace_at
from tpuinput.tf._rows import Component, common_rows, with_rows


def clean(
    features: Any,
    *,
    dense: bool = False,
    weighted: bool | None = None,
    masked: bool = False,
    count_dropped: bool = False,
) -> Callable[[tf.data.Dataset], tf.data.Dataset]:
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
        masked: Whether elements are `(batch, mask)`, from `remainder="pad"`. Rows marked False
            then give no ids. A `"mask"` beside `"features"` has that effect without this.
        count_dropped: Whether to give `(ids, weights, dropped)`. For each feature, `dropped` has
            the ids of each row that `on_invalid="drop"` and `truncate` removed, as `[batch]`.

    Returns:
        A function from dataset to dataset. It raises `BatchError` or `ShapeError` for wrong types
        and shapes. An id or a weight that breaks a rule raises `InvalidArgumentError` when read.
    """
    flatten_features(features)

    def cleaned(location: IdLocation, element: Any) -> Any:
        inputs, masks = location.inputs(element), location.masks(element)
        mask = functools.reduce(tf.logical_and, masks) if masks else None
        named = {one.path: one.ids for one in inputs}
        named |= {f"{one.path} (weights)": one.weights for one in inputs if one.weights is not None}
        named |= {} if mask is None else {"the mask": mask}
        known = static_rows(list(named), list(named.values()))
        with tf.control_dependencies([common_rows(list(named), list(named.values()))]):
            results = [_clean_feature(one, mask, known and known[1], dense) for one in inputs]
        new_ids, new_weights, dropped = map(iter, zip(*results, strict=True))
        ids, weights = location.pair(element)
        place = fill(features, ids, new_ids)
        if count_dropped:
            place = place, fill(features, None, new_weights), fill(features, None, dropped)
        elif dense or weights is not None:
            place = place, fill(features, None, new_weights)
        return replace_at(element, location.route, place)

    def apply(dataset: tf.data.Dataset) -> tf.data.Dataset:
        check_dataset(dataset)
        location = find_ids(features, dataset.element_spec, weighted, masked)
        for feature in location.inputs(dataset.element_spec):
            feature.check()
            if dense and _width(feature) is None:
                raise SpecError(
                    f'feature "{feature.path}" has rows of any length, and dense=True needs a '
                    "fixed width. Give it a max_length."
                )
        run = functools.partial(cleaned, location)
        return map_elements(dataset, run, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)

    return apply


def _clean_feature(
    feature: FeatureInput, mask: tf.Tensor | None, size: int | None, dense: bool
) -> list[Component | None]:
    """Returns the ids, their weights or None, and each row's count of dropped ids."""
    path, spec, ids, weights = feature
    rows = graph_rules.read(path, ids, weights)
    rows, dropped = graph_rules.clean(graph_rules.in_batch(path), spec, rows, mask)
    if dense:
        forms = list(rows.dense(None, _width(feature)))
    elif weights is None and mask is None and _keeps_one_id(feature):
        forms = [rows.values, None]
    else:
        forms = [rows.ragged(rows.values), None if weights is None else rows.ragged(rows.weights)]
    return [None if form is None else with_rows(form, size) for form in (*forms, dropped)]


def _input_width(feature: FeatureInput) -> int | None:
    # A sparse tensor may repeat an index, so its shape does not bound the ids of a row.
    if isinstance(feature.ids, tf.SparseTensor | tf.SparseTensorSpec):
        return None
    return 1 if feature.ids.shape.rank == 1 else feature.ids.shape[1]


def _width(feature: FeatureInput) -> int | None:
    return feature.spec.max_length or _input_width(feature)


def _keeps_one_id(feature: FeatureInput) -> bool:
    spec = feature.spec
    removes = spec.padding_id is not None or spec.on_invalid == "drop"
    one_id = isinstance(feature.ids, tf.Tensor) and _input_width(feature) == 1
    return one_id and not (removes or spec.sequence)
