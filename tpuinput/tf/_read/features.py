"""A batch's features, dense input and split, from its columns. `_parse` is the definition."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array
from tpuinput._config import model
from tpuinput._config.columns import columns_behind, split_sources
from tpuinput._config.model import Config, FeatureSource, sources_of, structure_of
from tpuinput._parse import faults, split
from tpuinput._parse.ids import invalid_id
from tpuinput._parse.numbers import standard_scaling
from tpuinput._parse.spelling import spelling_of
from tpuinput._spec import rules
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.specs import FeatureSpec
from tpuinput.tf._assertions import text
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._ids.graph_rules import GraphIds
from tpuinput.tf._read import lists
from tpuinput.tf._read.columns import Column
from tpuinput.tf._read.derived import crosses, times
from tpuinput.tf._read.derived.buckets import buckets_in
from tpuinput.tf._read.joins.joined import JoinedColumn
from tpuinput.tf._read.numerals import is_in
from tpuinput.tf._read.refusals import CheckedColumn, together
from tpuinput.tf._read.words import VocabularyLookup, keys_of_words

Columns = Mapping[str, Column | JoinedColumn]
Lookups = Mapping[str, VocabularyLookup]  # By table.


def element_of(
    config: Config,
    ids: Sequence[tf.Tensor],
    weights: Sequence[tf.Tensor | None],
    splits: Sequence[tf.Tensor],
    others: Mapping[str, Any],
) -> dict[str, Any]:
    """Builds an element of `read_dataset` from each feature's flat values and row splits."""

    def nest(flats: Sequence[tf.Tensor | None]) -> Any:
        return structure_of(config).unflatten(
            None if flat is None else tf.RaggedTensor.from_row_splits(flat, cuts, validate=False)
            for flat, cuts in zip(flats, splits, strict=True)
        )

    gains = [w if s.is_weighted else None for s, w in zip(sources_of(config), weights, strict=True)]
    weighted = any(source.is_weighted for source in sources_of(config))
    features = (nest(ids), nest(gains)) if weighted else nest(ids)
    return {"features": features, **others}


def parsed(
    config: Config,
    columns: Columns,
    lookups: Lookups,
    size: int | None,
    of_histories: Mapping[str, GraphIds] | None = None,
    **others: Any,
) -> dict[str, Any]:
    """Returns the element of checked features and dense input, with `others`' keys too."""
    found = features_of(config, columns, lookups, of_histories)
    features = [found[source.path] for source in sources_of(config)]
    dense = _dense(config, columns, tf.size(features[0].lengths))
    first, others = next(iter(columns.values())), {"dense": dense, **others}
    for source, rows in zip(sources_of(config), features, strict=True):
        if source.spec.sequence:
            lengths = graph_rules.cleaned_lengths(source.spec, rows)
            others.setdefault("lengths", {})[source.path] = lengths
    if first.skips:
        features, others = _emptied(features, others, first.skips.mask())
    ids, splits, weights = zip(*features, strict=True)
    with tf.control_dependencies(first.checks):
        splits, others = tf.nest.map_structure(tf.identity, (splits, others))
    cuts = [tf.ensure_shape(one, [None if size is None else size + 1]) for one in splits]
    others = tf.nest.map_structure(lambda x: tf.ensure_shape(x, [size, *x.shape[1:]]), others)
    return element_of(config, ids, weights, cuts, others)


def _emptied(
    features: Sequence[GraphIds], others: dict[str, Any], skipped: tf.Tensor
) -> tuple[list[GraphIds], dict[str, Any]]:
    """Leaves no id in the skipped rows, and zeros everywhere else, as in their mask."""

    def zeroed(values: tf.Tensor) -> tf.Tensor:
        rows = skipped if values.shape.rank == 1 else skipped[:, None]
        return tf.where(rows, tf.zeros_like(values), values)

    def without() -> list[list[tf.Tensor]]:
        ends = (tf.where(skipped, one.splits[:-1], one.splits[1:]) for one in features)
        return parts_of(
            one.narrow(one.splits[:-1], x) for one, x in zip(features, ends, strict=True)
        )

    def parts_of(each: Iterable[GraphIds]) -> list[list[tf.Tensor]]:
        return [[part for part in one if part is not None] for one in each]

    parts = tf.cond(tf.reduce_any(skipped), without, lambda: parts_of(features))
    return [GraphIds(*one) for one in parts], tf.nest.map_structure(zeroed, others) | {
        "skipped": skipped
    }


def places(config: Config, columns: Mapping[str, Column]) -> tf.Tensor:
    """Returns the key "split"."""
    shift, widths = tf.bitwise.right_shift, model.dense_widths(config)

    def sums(column: Column, source: FeatureSource | None) -> tf.Tensor:
        if source is None:
            numbers = column.fixed(widths[config.data.dense.index(column.name)])
            return tf.reduce_sum(split.mixed(_keys_of_numbers(numbers), shift), 1)
        if source.parse == "buckets":
            rows = column.numbers(source.separator)
            keys, absent = _keys_of_numbers(rows.values), tf.math.is_nan(rows.values)
        elif source.parse == "time":
            rows, absent = times.seconds_in(column, source)
            keys = rows.values
        elif source.reads_words:
            spelling = spelling_of(source, split.rules_for(config, source, column.data))
            rows, plain, absent = column.words(source, spelling)
            keys = keys_of_words(plain)
        else:
            (rows, absent), padding = column.integers(source), source.spec.padding_id
            keys, pads = rows.values, [padding] if padding is not None and padding < 2**63 else []
            absent = is_in(keys, pads) | (absent is not None and absent)
        mixed = tf.where(absent, np.int64(0), split.mixed(keys, shift))
        return tf.reduce_sum(rows.with_values(mixed), 1)

    if config.prepared_from:
        return columns[model.SPLIT_COLUMN].fixed(1)[:, 0]
    each = (sums(columns[name], one) for name, one in split_sources(config).items())
    return tf.cast(split.places_of(each, shift), tf.float32) / 2**24


def _keys_of_numbers(numbers: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.bitcast(tf.where(numbers == 0, 0.0, numbers), tf.int32), tf.int64)


def _dense(config: Config, columns: Columns, size: tf.Tensor) -> tf.Tensor:
    data, parts = config.data, [tf.zeros([size, 0])]
    is_all_log1p = data.dense_transform == "log1p"  # Then one set of ops does for all columns.
    each = zip(data.dense, model.dense_widths(config), data.transforms, strict=True)
    for name, width, transform in each:
        if isinstance(column := columns[name], JoinedColumn):
            values = column.dense()
        else:
            values = column.fixed(width, keeps_nan=transform == "standard")
        if transform == "standard":
            values = _standardized(values, *standard_scaling(config, name, width))
        parts.append(_signed_log1p(values) if transform == "log1p" and not is_all_log1p else values)
    dense = tf.concat(parts, axis=1)
    return _signed_log1p(dense) if is_all_log1p else dense


def _standardized(values: tf.Tensor, mean: Array, scale: Array) -> tf.Tensor:
    scaled = tf.clip_by_value((values - mean) / scale, tf.float32.min, tf.float32.max)
    return tf.where(tf.math.is_nan(values), 0.0, scaled)


def _signed_log1p(values: tf.Tensor) -> tf.Tensor:
    return tf.sign(values) * tf.math.log1p(tf.abs(values))


def features_of(
    config: Config,
    columns: Columns,
    lookups: Lookups,
    of_histories: Mapping[str, GraphIds] | None = None,
) -> dict[str, GraphIds]:
    """Returns by path the ids of each feature, given those of any histories."""
    sources, found = config.sources, dict(of_histories or {})
    to_cross = cache(lambda path: crosses.ids_to_cross(sources[path], found[path]))
    plain = (one for one in sources.values() if not one.history)
    for source in sorted(plain, key=lambda one: bool(one.cross)):
        behind = together([columns[name] for name in columns_behind(config, source)])
        if source.cross:
            rows = crosses.crossed(behind, source, list(map(to_cross, source.cross)))
        else:
            rows = _feature(source, columns, lookups)
        is_in_table = not (source.reads_integers or source.reads_words)
        if source.spec.max_length or not is_in_table:
            _check_clean(behind, source.spec, rows)
        found[source.path] = rows
    return found


def _feature(source: FeatureSource, columns: Columns, lookups: Lookups) -> GraphIds:
    parts = [_ids(source, columns[name], lookups) for name in source.columns]
    ids = tf.concat([rows for rows, _ in parts], 1)
    rows = GraphIds(ids.values, ids.row_splits)
    if source.weights:  # Each id's place in its row, until it has a weight.
        rows = rows._replace(weights=tf.ragged.range(rows.lengths).values)
    if any(absent is not None for _, absent in parts):
        each = [part.with_values(is_in(part.values, []) if x is None else x) for part, x in parts]
        rows = rows.select(~(tf.concat(each, 1) if each[1:] else each[0]).values)
    if source.weights:
        if isinstance(column := columns[source.weights], JoinedColumn):
            given = column.weights(source)
        else:
            given = column.numbers(source.separator)
        counts, found = ids.row_lengths(), given.row_lengths()
        wrong = (rows.lengths > 0) & (counts != found)
        column.refuse(wrong, lambda row: rules.uneven_weights(counts[row], found[row]))
        with column.after_checks():
            at = tf.repeat(given.row_starts(), rows.lengths) + rows.weights
        if column.serving:
            rows = rows._replace(weights=tf.gather(given.values, at))
            rows = graph_rules.finite_weights(column.place, rows)
        else:  # A skipped row with too few weights reads on, at most to a 0 after the last.
            padded = tf.concat([given.values, [0.0]], 0)
            rows = rows._replace(weights=tf.gather(padded, tf.minimum(at, given.row_splits[-1])))
            is_nan, items = tf.math.is_nan(rows.weights), rows.ragged(rows.weights)
            column.refuse(is_nan, lambda _: rules.infinite_weight("nan"), items, quoted=False)
    return rows


def _check_clean(column: CheckedColumn, spec: FeatureSpec, rows: GraphIds) -> None:
    if not column.serving:
        _refuse_unclean(column, spec, rows)
    elif rules.may_refuse_ids(spec):  # Only the refusals count: the ids stay as they are.
        with column.after_checks():
            stored = GraphIds(tf.identity(rows.values), tf.identity(rows.splits))
        column.checks.append(graph_rules.clean(column.place, spec, stored, None)[0].splits)


def _refuse_unclean(column: CheckedColumn, spec: FeatureSpec, rows: GraphIds) -> None:
    """Refuses what cleaning would, but row by row, so that each can be skipped."""
    ids, padding = rows.values, spec.padding_id
    outside = (ids < 0) | (ids >= spec.table.vocabulary_size)
    pads = is_in(ids, [padding] if padding is not None and padding < 2**63 else [])

    def why_outside(at: tf.Tensor) -> rules.Parts:
        value = ids[at]
        ways = rules.may_be_padding(value), rules.needs_rows(value + 1), rules.fits_no_table()
        way = tf.math.count_nonzero([value >= 0, value >= INT32_MAX])
        return rules.outside_table(spec, value, [], [tf.gather(list(map(text, ways)), way)])

    def why_long(row: tf.Tensor) -> rules.Parts:
        return rules.too_long(spec, lengths[row], tf.reduce_max(lengths))

    if spec.on_invalid == "error":
        column.refuse(outside & ~pads, why_outside, rows.ragged(ids), quoted=False)
    if spec.max_length and spec.truncate == "error":
        lengths = rows.select(~pads if spec.on_invalid == "mod" else ~pads & ~outside).lengths
        column.refuse(lengths > spec.max_length, why_long)


def _ids(
    source: FeatureSource, column: Column | JoinedColumn, lookups: Lookups
) -> tuple[tf.RaggedTensor, tf.Tensor | None]:
    """Returns what `Column.integers` does. A word with no id gets an invalid one."""
    if isinstance(column, JoinedColumn):
        return column.ids(source)
    if source.parse == "buckets":
        numbers = (rows := column.numbers(source.separator)).values
        return rows.with_values(buckets_in(numbers, source)), tf.math.is_nan(numbers)
    if source.parse == "time":
        rows, absent = times.seconds_in(column, source)
        return rows.with_values(times.time_parts(rows.values, source)), absent
    if not source.reads_words:
        return column.integers(source)
    rows, plain, absent = column.words(source, spelling_of(source, column.data))
    vocabulary, invalid = source.vocabulary, np.int64(invalid_id(source))
    buckets = vocabulary.oov_buckets if vocabulary else source.spec.table.vocabulary_size
    hashed = tf.strings.to_hash_bucket_fast
    ids = hashed(plain, buckets) if buckets else tf.fill(tf.shape(plain), invalid)
    if (lookup := lookups.get(source.spec.table.name)) is not None:
        ids = tf.where((found := lookup(rows.values, plain)) < 0, ids, found + buckets)
    if source.spec.on_invalid == "drop":
        ids = tf.where(plain == lists.NULL, invalid, ids)
    elif vocabulary and not buckets:
        column.refuse((ids < 0) & ~absent, faults.unknown(vocabulary.name), rows)
    return rows.with_values(ids), absent
