"""The config that `prepare` writes."""

from collections.abc import Iterator, Mapping
from typing import Any

import tomli_w

from tpuinput._analysis.prepared import shards
from tpuinput._analysis.prepared.writing import NO_ID
from tpuinput._config import counts
from tpuinput._config.loading import VERSION
from tpuinput._config.model import (
    Config,
    dense_widths,
    histories_of,
    sources_of,
    statistics_of,
    structure_of,
)
from tpuinput._config.syntax import ORIGIN
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._config.writing import data_keys, feature_keys, history_keys, join_keys, keys_of
from tpuinput._parse.histories.events import ids_name, weights_name

VOCABULARIES = "vocabularies"


def vocabulary_files(config: Config) -> Iterator[tuple[str, bytes]]:
    """Yields the name and content of each vocabulary's copy, and of any counts."""
    for name, vocabulary in _copies_of(config).values():
        yield name, vocabulary.lines()
        if (uses := counts.read_counts(vocabulary)) is not None:
            yield name + counts.SUFFIX, counts.counts_file(vocabulary.digest, uses)


def _copies_of(config: Config) -> dict[str, tuple[str, Vocabulary]]:
    """Returns by table the name that a vocabulary's copy has in the folder, and the vocabulary."""
    found = (config.prepared_from or config).vocabularies
    # Two tables may have the same lines, and each has its own counts.
    each = enumerate(found.items())
    return {table: (f"{VOCABULARIES}/{n}-{one.digest}.txt", one) for n, (table, one) in each}


def text_of(
    config: Config,
    top: dict[str, Any],
    format: str,
    side_tables: Mapping[str, str],
    *,
    has_split: bool,
) -> str:
    """Its ids are clean, so it has no rule that changes one. `config` knows its dense widths.

    `side_tables` has by join the name of its copy in the folder.
    """
    data, tables, features = config.data, {}, []
    for source in sources_of(config):
        table, spec = source.spec.table, source.spec
        tables[table.name] = keys_of(table, "vocabulary_size", "dim", "combiner")
        keys = {
            "table": table.name,
            "column": shards.ids_column(source.path),
            "weights": source.is_weighted and shards.weights_column(source.path),
            "padding_id": shards.may_pad(source, format) and NO_ID,
            **keys_of(spec, "max_length", "sequence"),
        }
        if source.history:
            keys |= keys_of(spec, *["truncate"] * (spec.truncate != "error"))
            keys["column"], keys["padding_id"] = source.named(ids_name(source)), None
            keys["weights"] = source.weights and source.named(weights_name(source))
        if source.crosses_history:
            keys = {"table": table.name, **keys_of(source, "cross")}
            keys |= keys_of(spec, "max_length", "truncate")
        features.append({key: value for key, value in keys.items() if value})
    settings = keys_of(config, "on_overflow", "layout", "replicate_below")
    if stacking := config.stacking:
        settings["stacking"] = stacking if isinstance(stacking, str) else dict(stacking)
    dense = {"dense": [shards.DENSE]} if data.dense else {}
    copied = ("label", "sample_weight", "keep", "sequences", "sequence_types")
    document = {
        "version": VERSION,
        **top,
        **settings,
        "data": keys_of(data, *copied, *["split_by"] * has_split) | dense,
        **({"histories": history_keys(config)} if histories_of(config) else {}),
        "tables": tables,
        "features": structure_of(config).unflatten(features),
        ORIGIN: _origin(config.prepared_from or config, side_tables),
    }
    return tomli_w.dumps(document)


def _origin(config: Config, side_tables: Mapping[str, str]) -> dict[str, Any]:
    """Returns how the raw rows became ids, which is what a served model must do too."""
    origin: dict[str, Any] = {
        "dense_widths": list(dense_widths(config)),
        "data": data_keys(config.data),
        "tables": {
            table: {"vocabulary": name, **keys_of(one, "oov_buckets", "size", "digest")}
            for table, (name, one) in _copies_of(config).items()
        },
        "features": {one.path: feature_keys(one) for one in sources_of(config)},
    }
    if histories_of(config):
        origin["histories"] = history_keys(config)
    if side_tables:
        origin["joins"] = join_keys(config, side_tables)
    if statistics := statistics_of(config):
        origin["statistics"] = statistics.document()
    return origin
