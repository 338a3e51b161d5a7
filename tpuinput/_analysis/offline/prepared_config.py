"""The config that `prepare` writes."""

from typing import Any

import tomli_w

from tpuinput._analysis.offline import shards
from tpuinput._analysis.offline.writing import NO_ID
from tpuinput._config.loading import DATA_KEYS, ORIGIN, SOURCE_KEYS, VERSION
from tpuinput._config.model import Config, dense_widths, sources_of, structure_of
from tpuinput._config.vocabulary import Vocabulary

VOCABULARIES = "vocabularies"


def copies_of(config: Config) -> dict[str, tuple[str, Vocabulary]]:
    """Returns by table the name that a vocabulary's copy has in the folder, and the vocabulary."""
    found = (config.prepared_from or config).vocabularies
    return {table: (f"{VOCABULARIES}/{one.digest}.txt", one) for table, one in found.items()}


def text_of(config: Config, top: dict[str, Any], format: str, *, has_split: bool) -> str:
    """Its ids are clean, so it has no rule that changes one. `config` knows its dense widths."""
    data, tables, features = config.data, {}, []
    for source in sources_of(config):
        table, spec = source.spec.table, source.spec
        tables[table.name] = _fields(table, "vocabulary_size", "dim", "combiner")
        keys = {
            "table": table.name,
            "column": shards.ids_column(source.path),
            "weights": source.is_weighted and shards.weights_column(source.path),
            "padding_id": shards.may_pad(source, format) and NO_ID,
            **_fields(spec, "max_length", "sequence"),
        }
        features.append({key: value for key, value in keys.items() if value})
    settings = _fields(config, "on_overflow", "layout", "replicate_below")
    if stacking := config.stacking:
        settings["stacking"] = stacking if isinstance(stacking, str) else dict(stacking)
    dense = {"dense": [shards.DENSE]} if data.dense else {}
    document = {
        "version": VERSION,
        **top,
        **settings,
        "data": _fields(data, "label", "sample_weight", "keep", *["split_by"] * has_split) | dense,
        "tables": tables,
        "features": structure_of(config).unflatten(features),
        ORIGIN: _origin(config.prepared_from or config),
    }
    return tomli_w.dumps(document)


def _origin(config: Config) -> dict[str, Any]:
    """Returns how the raw rows became ids, which is what a served model must do too."""
    rules = ("max_length", "sequence", "truncate", "padding_id", "on_invalid")
    # Earlier releases know no on_bad_row, and can read a folder that does without it.
    keys = [key for key in DATA_KEYS if key != "on_bad_row" or config.data.skips_bad_rows]
    return {
        "dense_widths": list(dense_widths(config)),
        "data": _fields(config.data, *keys),
        "tables": {
            table: {"vocabulary": name, **_fields(one, "oov_buckets", "size", "digest")}
            for table, (name, one) in copies_of(config).items()
        },
        "features": {
            one.path: _fields(one, *SOURCE_KEYS) | _fields(one.spec, *rules)
            for one in sources_of(config)
        },
    }


def _fields(owner: Any, *keys: str) -> dict[str, Any]:
    found = {key: getattr(owner, key) for key in keys}
    return {key: value for key, value in found.items() if value not in (None, "", ())}
