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
    """Returns a step for `Dataset.apply` that checks and cleans ids, as `tpuinput.to_ids` does.

    `TPUEmbedding.enqueue` takes its ids straight from the dataset, and the chip does not check
    them, so clean them in the input pipeline. The step uses only TensorFlow ops. The dataset can
    therefore be checkpointed, and can run on a tf.data service worker that has no tpuinput.

    The dataset must be batched. The ids may be the element itself, the first item of a tuple, or
    the `"features"` or `"sparse_features"` of a dict, at any depth. Everything else passes through,
    including other keys beside the ids. Lists come out as tuples, so keep features in dicts.

    | Element | Option | Result |
    |---|---|---|
    | `ids` or `(ids, label)` | | The same form |
    | `(ids, weights)` or `((ids, weights), label)` | | The same form |
    | Any | `dense=True` | `(ids, weights)` replaces the ids |
    | Any | `count_dropped=True` | `(ids, weights, dropped)` replaces the ids |
    | `(batch, mask)` | `masked=True` | The same form; rows marked False have no ids |

    Ids come out as int32 and weights as float32. Weights are not divided by the combiner.

    | Feature | Ids | Weights |
    |---|---|---|
    | One dense id a row, which no mask or rule can remove, unweighted | `[batch]` | None |
    | Any other, including sparse ids and sequences | Ragged `[batch, None]` | Ragged, or None |
    | Any, with `dense=True` | `[batch, width]` | `[batch, width]` |

    A sequence keeps one row for each sample, but `TPUEmbeddingV2.enqueue` expects one for each
    position. On SparseCores, give sequences to our Keras layer or to `pack`, which convert them.

    Args:
        features: Any nest of `FeatureSpec`.
        dense: Whether to give dense ids and weights, for XLA and Keras 3. Padding has id 0 and
            weight 0. The width is the feature's `max_length`, or else that of its dense input.
        weighted: Whether the ids are the first of a pair `(ids, weights)`. By default they are if
            the second item holds floats under the features' names. Pass False for labels that look
            like that, and True for the dense weights of a single `FeatureSpec`.
        masked: Whether the elements are `(batch, mask)`, as `remainder="pad"` gives. A `"mask"` key
            beside `"features"` is applied without this option.
        count_dropped: Whether to add `dropped`. It has a `[batch]` tensor for each feature, which
            counts the ids that `on_invalid="drop"` and `truncate` removed from each row.

    Returns:
        A function from dataset to dataset. It raises `BatchError` or `ShapeError` at once for wrong
        types and shapes, and `SpecError` if `dense=True` finds no width. An id or a weight that
        breaks a rule raises `tf.errors.InvalidArgumentError` when its batch is read.

    Example:
        >>> import tensorflow as tf
        >>> import tpuinput.tf
        >>> from tpuinput import FeatureSpec, TableSpec
        >>> features = {"history": FeatureSpec(TableSpec("movies", 100, 8), padding_id=0)}
        >>> rows = {"history": [[0, 2, 4], [0, 0, 0]]}
        >>> batches = tf.data.Dataset.from_tensors((rows, [1.0, 0.0]))
        >>> ids, label = batches.apply(tpuinput.tf.clean(features)).get_single_element()
        >>> ids["history"].to_list()
        [[2, 4], []]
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
