"""A loaded config's sections as plain data, for the configs that tpuinput writes."""

from collections.abc import Mapping
from typing import Any

from tpuinput._config.columns import used_joins
from tpuinput._config.data_section import DATA_KEYS
from tpuinput._config.feature_sections import (
    KEEP_PADDING_ID,
    SOURCE_KEYS,
    SPEC_KEYS,
    removes_real_words,
)
from tpuinput._config.histories.section import EVENT_KEYS
from tpuinput._config.model import PARSES, Config, Data, FeatureSource, histories_of


def keys_of(owner: Any, *keys: str) -> dict[str, Any]:
    """Returns those of the attributes that are set."""
    found = {key: getattr(owner, key) for key in keys}
    found = {key: dict(one) if isinstance(one, Mapping) else one for key, one in found.items()}
    return {key: value for key, value in found.items() if value not in (None, "", (), {})}


def data_keys(data: Data) -> dict[str, Any]:
    """Returns `[data]`, but for the name of the statistics file."""
    # Earlier releases know no on_bad_row, and can read a folder that does without it.
    left_out = {"statistics", *["on_bad_row"] * (not data.skips_bad_rows)}
    return keys_of(data, *(key for key in DATA_KEYS if key not in left_out))


def feature_keys(source: FeatureSource) -> dict[str, Any]:
    """Returns a feature's section, but for its table."""
    left_out = [] if source.parse in PARSES else ["parse", "lists"]
    left_out += ["boundaries"] * bool(source.quantiles)
    keys = (key for key in SOURCE_KEYS if key not in left_out)
    found = keys_of(source, *keys) | keys_of(source.spec, *SPEC_KEYS[1:])
    if removes_real_words(source):
        found[KEEP_PADDING_ID] = True
    if source.history:
        found |= keys_of(source.event_spec, *EVENT_KEYS)
        found |= {"column": list(map(source.named, source.columns))} if source.columns[1:] else {}
        found |= {
            k: source.named(found[k]) for k in ("column", "weights") if type(found.get(k)) is str
        }
    return found


def history_keys(config: Config) -> dict[str, Any]:
    """Returns `[histories]`."""
    keys = ("by", "length", "min_length", "where")
    return {one.name: keys_of(one, *keys) for one in histories_of(config)}


def join_keys(config: Config, files: Mapping[str, str]) -> dict[str, Any]:
    """Returns `[joins]`, where `files` has by join the name of its side table's copy."""
    return {
        one.name: {"files": files[one.name], "key": dict(zip(one.keys, one.side_keys, strict=True))}
        for one in used_joins(config)
    }
