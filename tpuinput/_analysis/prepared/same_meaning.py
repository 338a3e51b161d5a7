"""What must not change in a config between the runs that add to one folder of periods."""

from collections.abc import Mapping
from typing import Any

from tpuinput._config import model, writing
from tpuinput._config.columns import join_of, used_joins
from tpuinput._config.data_section import LAYOUT_KEYS
from tpuinput._config.model import Config, FeatureSource
from tpuinput._config.statistics import numerals_among
from tpuinput._spec.errors import SpecError
from tpuinput._storage.places import Place

ADVICE = "Change it back, or prepare all the files again in a new folder."
_FREE_KEYS = {*LAYOUT_KEYS, "on_bad_row", "max_bad_rows", "batched_records", "missing"}


def with_shapes_of(then: Config, config: Config) -> Config:
    """The dense widths and sequence types that the first run found hold for every later run."""
    config = model.with_sequence_types(config, then.data.sequence_types or {})
    is_open = config.dense_widths is None and config.data.dense == then.data.dense
    return model.with_dense_widths(config, model.dense_widths(then)) if is_open else config


def check_same_meaning(then: Config, now: Config, folder: Place) -> None:
    """Refuses a config under which the folder's rows would have had other ids or numbers."""
    old, new = _meaning(then), _meaning(now)
    for path in then.sources.keys() & now.sources.keys():
        place = f'feature "{path}"'
        new[place] = _as_before(then.sources[path], now.sources[path], old[place], new[place])
    # Errors advise these two. A new word such as "NA" would have stopped a column of numbers.
    added = sorted(set(now.data.missing) - set(then.data.missing))
    # A hashed word of a stored event cannot be taken out again.
    hashes = any(one.history and one.parse == "hash" for one in then.sources.values())
    if set(then.data.missing) <= set(now.data.missing) and not (hashes or numerals_among(added)):
        new["[data]"]["missing"] = old["[data]"]["missing"]
    types, earlier = now.data.sequence_types or {}, then.data.sequence_types or {}
    if types and all(kind in (earlier.get(name), "float32") for name, kind in types.items()):
        new["[data]"]["sequence_types"] = dict(earlier)
    for place in sorted(old | new, reverse=True):  # A feature can change the default split_by.
        before, after = old.get(place, {}), new.get(place, {})
        for key in (key for key in before | after if before.get(key) != after.get(key)):
            was, is_now = (repr(one[key]) if key in one else "unset" for one in (before, after))
            raise SpecError(
                f"{folder} was prepared with another config. In {place}, {key} was {was}, and now "
                f"it is {is_now}. {ADVICE}"
            )


def check_same_events(then: Config, copies: Mapping[str, str], folder: Place) -> None:
    """Refuses a new version of a side table that has decided which events were stored, or whose.

    `copies` has by join the name that its copy would have now.
    """
    for history in model.histories_of(then):
        for name in (*history.by, *history.where):
            if (join := join_of(then, name)) and join.files != (copies[join.name],):
                raise SpecError(
                    f"The side table of [joins.{join.name}] has changed since {folder} was "
                    f'prepared, and [histories.{history.name}] chose its events by "{name}". '
                    f"{ADVICE}"
                )


def _meaning(config: Config) -> dict[str, dict[str, Any]]:
    data = {k: one for k, one in writing.data_keys(config.data).items() if k not in _FREE_KEYS}
    data |= {"missing": config.data.missing, "dense_widths": model.dense_widths(config)}
    if statistics := model.statistics_of(config):
        data["statistics"] = statistics.digest
    found = {"[data]": data}
    found |= {f"[histories.{k}]": one for k, one in writing.history_keys(config).items()}
    found |= {f"[joins.{x.name}]": {"key": (x.keys, x.side_keys)} for x in used_joins(config)}
    for path, source in config.sources.items():
        table, words = source.spec.table, source.vocabulary
        keys = {"table": table.name, "vocabulary_size": table.vocabulary_size}
        keys |= {"oov_buckets": words.oov_buckets, "vocabulary": words.digest} if words else {}
        found[f'feature "{path}"'] = writing.feature_keys(source) | keys
    return found


def _as_before(
    then: FeatureSource, now: FeatureSource, old: dict[str, Any], new: dict[str, Any]
) -> dict[str, Any]:
    """Undoes in a feature's keys the changes that leave each earlier row as it is."""
    free, words = [], then.vocabulary
    if words and now.vocabulary and now.vocabulary.starts_with(words.size, words.digest):
        free += ["vocabulary", "vocabulary_size"]
    if then.reads_integers and old["on_invalid"] == "error":  # Every earlier id was in the table.
        free += ["vocabulary_size"] * (new["vocabulary_size"] > old["vocabulary_size"])
        is_outside = not 0 <= new.get("padding_id", -1) < old["vocabulary_size"]
        free += ["padding_id"] * ("padding_id" not in old and is_outside)
    free += ["on_invalid"] * (old["on_invalid"] == "error")
    if old["truncate"] == "error" and new.get("max_length", 2**31) >= old.get("max_length", 2**31):
        free += ["truncate", "max_length"]
    return {k: one for k, one in new.items() if k not in free} | {
        k: old[k] for k in free if k in old
    }
