"""Refuses to resume a checkpoint under settings that would give its weights another meaning.

Refused: other tables, features, dense columns, labels, --holdout, --task, --hidden_units or
--model; any rule that would change an id; and any change to the events that a history holds.

Allowed: a table that has grown with each old id in its row; relaxing a rule that used to raise,
such as `on_invalid`; and other hosts, batch size, limits, --epochs or --learning_rate. The reader's
state decides which changes to the files are allowed in the middle of an epoch.
"""

import dataclasses
import re
from typing import Any

from tpuinput import SpecError
from tpuinput._config.columns import for_serving, sequences_of, used_joins
from tpuinput._config.histories.section import EVENT_KEYS
from tpuinput._config.model import PARSES, Config, Data, histories_of, statistics_of
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.job.job import Job, with_data

# How the training files are written. Files for evaluation may be written another way.
_FORMAT_KEYS = ("columns", "decimal", "encoding", "quoting", "backslash_escapes")
_SIZE_KEYS = {"vocabulary_size", "vocabulary"}
_IF_SET_KEYS = {"history", "sequences"}  # A record that lacks one had none.
_DATA = "[data]"
_MODEL = "--model"
DENSE_WIDTHS = "the dense widths"
SEQUENCE_TYPES = "sequence_types"  # For an export. A model takes floats, so they may change.


def _settings_of(job: Job) -> dict[str, Any]:
    """Returns what decides the variables, and the held-out share."""
    settings: dict[str, Any] = {
        "--task": job.task,
        "--hidden_units": list(job.hidden_units),
        "--holdout": job.options.holdout,
        "dense": list(job.origin.data.dense),
    }
    if job.options.model:
        settings[_MODEL] = job.options.model
    if set(job.widths) - {1}:
        settings[DENSE_WIDTHS] = list(job.widths)
    if types := job.typed_origin.data.sequence_types:
        settings[SEQUENCE_TYPES] = dict(types)
    for path, source in job.origin.sources.items():
        spec = source.spec
        positions = spec.max_length if spec.sequence else 1
        table = f"{spec.table.name}[{spec.table.vocabulary_size}, {spec.table.dim}]"
        settings[f'feature "{path}"'] = f"{positions} x {table}"
    return settings


def _rules_of(job: Job) -> dict[str, dict[str, Any]]:
    """Returns what turns the files into ids and numbers: for `[data]`, histories and features."""
    data, sources = job.origin.data, job.origin.sources
    hashes = any(source.reads_words for source in sources.values()) or bool(used_joins(job.origin))
    histories = _rules_of_histories(job.origin)
    hashes |= bool(histories)  # Their users are strings, as the keys of a join are.
    has_times = any(source.time_part for source in sources.values())
    of_data = _stored(data, "label", "sample_weight", "columns", "decimal")
    of_data["dense_transform"] = _transforms_of(data)
    if statistics := statistics_of(job.origin):
        of_data["statistics"] = statistics.digest
    # What a side table holds may change, as the rows of a new day do.
    for join in used_joins(for_serving(job.origin)):
        of_data[f"key of [joins.{join.name}]"] = dict(zip(join.keys, join.side_keys, strict=True))
    # Where nothing is hashed, any other string stopped the run, and so trained nothing.
    readable = r"[\da-fA-F.+-]+" + r"|\d{4}.*" * has_times
    missing = (word for word in data.missing if hashes or re.fullmatch(readable, word))
    of_data["missing"] = sorted(missing)
    if hashes:
        of_data |= _stored(data, "encoding", "quoting", "hash_floats", "backslash_escapes")
        is_first = data.rules_version == 1  # Then None is neither true nor false.
        booleans = "as_written" if is_first else "as_integers"
        of_data["strip_spaces"] = data.strip_spaces if is_first else data.strip_spaces is not False
        of_data["hash_booleans"] = data.hash_booleans or booleans
    if data.sequences:
        of_data["sequences"] = sorted(data.sequences)
    rules = {_DATA: of_data} | histories
    for path, source in sources.items():
        rule = _stored(source, "column", "parse", "separator", "weights", "padding")
        rule |= _stored(source.spec.table, "combiner", "vocabulary_size")
        if source.parse not in PARSES:
            rule |= _stored(source, "quantiles", "time_part", "time_unit", "cross")
            rule["boundaries"] = [] if source.quantiles else list(source.boundaries)
        if source.vocabulary:
            rule["vocabulary"] = _stored(source.vocabulary, "oov_buckets", "size", "digest")
        rule = ({"history": source.history} if source.history else {}) | rule
        rule |= _stored(source.spec, "max_length", "sequence", "truncate")
        rules[f'feature "{path}"'] = rule | _stored(source.of_event.spec, *EVENT_KEYS)
    return rules


def _rules_of_histories(config: Config) -> dict[str, dict[str, Any]]:
    """Returns what chooses the events that a model sees. `min_length` only chooses rows."""
    data, rules = config.data, {}
    for history in histories_of(config):
        numbers = list(map(history.own_name, sequences_of(config, history)))
        if numbers or any(one.history == history.name for one in config.sources.values()):
            rules[f"[histories.{history.name}]"] = {
                "by": sorted(history.by),
                "length": history.length,
                "where": {k: sorted(set(one), key=repr) for k, one in history.where.items()},
                "time": data.time,
                # A sequence of times is in that unit, even where the files need none.
                "time_unit": data.time_unit or ("s" if data.time in numbers else None),
            }
    return rules


def _transforms_of(data: Data) -> str | dict[str, str]:
    """Returns one name if all columns have the same, however the config writes that."""
    if isinstance(data.dense_transform, str):
        return data.dense_transform
    if len(set(data.transforms)) > 1:
        return dict(zip(data.dense, data.transforms, strict=True))
    return next(iter(data.transforms), "none")


def _stored(settings: Any, *keys: str) -> dict[str, Any]:
    """Returns some attributes as they come back from JSON."""
    values = {key: getattr(settings, key) for key in keys}
    return {key: list(one) if isinstance(one, tuple) else one for key, one in values.items()}


def record_of(job: Job) -> RunRecord:
    """Returns the record of a run that has taken no step."""
    return RunRecord(_settings_of(job), _rules_of(job), job.origin.data.rules_version, job.holdout)


def adopted(job: Job, saved: RunRecord) -> Job:
    """Returns the job with a checkpoint's settings, where no flag gives others."""
    if "hidden_units" not in job.options.given:
        job = dataclasses.replace(job, hidden_units=tuple(saved.settings["--hidden_units"]))
    if job.options.task == "auto":
        job = dataclasses.replace(job, task=saved.settings["--task"])
    return _under_rules_of(job, saved.rules_version)


def _under_rules_of(job: Job, version: int) -> Job:
    """A model resumes under the rules for values that it was trained with."""
    config, data = job.config, job.origin.data
    if data.rules_version == version:
        return job
    if not config.prepared_from:
        return dataclasses.replace(job, config=with_data(config, rules_version=version))
    if data.missing or any(source.reads_words for source in job.origin.sources.values()):
        raise SpecError(
            f"The checkpoint reads values by rules_version = {version}, and this data was prepared "
            f"by {data.rules_version}, so some have other ids. Set rules_version = {version} under "
            "[data] in the first config, and run tpuinput prepare again."
        )
    origin = with_data(job.origin, rules_version=version)
    return dataclasses.replace(job, config=dataclasses.replace(config, prepared_from=origin))


def _grown(saved: RunRecord, job: Job) -> RunRecord:
    """Returns the record with the job's tables, wherever each old id has kept its row."""
    settings, rules, now = dict(saved.settings), dict(saved.rules), record_of(job)
    for path, source in job.origin.sources.items():
        place, table = f'feature "{path}"', source.spec.table
        old = saved.rules.get(place)
        if not old or old["vocabulary_size"] > table.vocabulary_size:
            continue
        if words := source.vocabulary:
            then = old.get("vocabulary") or {}
            alike = then.get("oov_buckets") == words.oov_buckets
            keeps_rows = alike and words.starts_with(then["size"], then["digest"])
        else:
            is_hashed = source.reads_words or source.cross
            keeps_rows = not is_hashed and old["on_invalid"] != "mod"
        if keeps_rows:
            new = now.rules[place]
            rules[place] = old | {key: new[key] for key in new.keys() & _SIZE_KEYS}
            sizes = f"[{old['vocabulary_size']}, ", f"[{table.vocabulary_size}, "
            settings[place] = settings[place].replace(*sizes)
    return dataclasses.replace(saved, settings=settings, rules=rules)


def check_warm_start(found: FoundCheckpoint, job: Job) -> None:
    saved = _grown(found.record, job)
    saved = dataclasses.replace(saved, settings=saved.settings | {"--holdout": job.options.holdout})
    remedy = (
        "Change it back, or leave out --warm_start. A table may grow only so that each id keeps "
        "its row, as under `tpuinput vocabulary --extend`."
    )
    check_unchanged(found._replace(record=saved), job, training=False, remedy=remedy)


def check_resuming(found: FoundCheckpoint, job: Job) -> None:
    """A run that trains may resume with tables that have grown."""
    training, larger = not job.options.eval_only, _grown(found.record, job)
    remedy = "Change it back, or use another --model_dir."
    if not training and larger != found.record and not _changed_settings(larger, record_of(job)):
        remedy = "Change it back, or first train on the data that made the table grow."
    found = found._replace(record=larger) if training else found
    check_unchanged(found, job, training=training, remedy=remedy)


def has_grown(saved: RunRecord, job: Job) -> bool:
    """Tells whether some table is larger than the checkpoint's."""
    return _grown(saved, job).settings != saved.settings


def check_unchanged(found: FoundCheckpoint, job: Job, *, training: bool, remedy: str) -> None:
    """Refuses a checkpoint of another model, other ids or another held-out split."""
    path, saved, now = found.path, found.record, record_of(job)
    # A module may move, so only the name counts. Its variables are compared when they are loaded.
    # The checkpoint's is not used by default, since a stored file must not decide what code runs.
    models = [record.settings.get(_MODEL, "") for record in (saved, now)]
    if len({model.rpartition(":")[2] for model in models}) > 1:
        how = f"--model={models[0]}. Pass that" if models[0] else "no --model. Leave it out"
        raise SpecError(f'"{path}" was trained with {how}, or use another --model_dir.')

    def refuse(name: str, then: Any, value: Any) -> SpecError:
        if name == f"{_DATA}: statistics" and (statistics := statistics_of(job.origin)):
            return SpecError(
                f'"{path}" was trained with other figures than {statistics.name} now has. Put the '
                "old file back, or train anew in another --model_dir."
            )
        return SpecError(
            f'"{path}" was trained with {name} = {then}, and now it is {value}. {remedy}',
            value=value,
        )

    for name in _changed_settings(saved, now):
        then, value = saved.settings.get(name), now.settings.get(name)
        # Any files may be evaluated whole. Another share of them would mix in training rows.
        if training or name != "--holdout" or value:
            raise refuse(name, then, value)
    # The features come first: a change of theirs can change what is recorded of [data].
    for place, old in sorted(saved.rules.items(), reverse=True):
        new = now.rules.get(place, {})
        for key, then in (dict.fromkeys(_IF_SET_KEYS & new.keys()) | old).items():
            applies = training or key not in _FORMAT_KEYS
            if applies and then != new.get(key) and not _only_relaxes(key, old, new):
                raise refuse(f"{place}: {key}", repr(then), repr(new.get(key)))


def _changed_settings(saved: RunRecord, now: RunRecord) -> list[str]:
    names = (saved.settings.keys() | now.settings.keys()) - {_MODEL, SEQUENCE_TYPES}
    return sorted(name for name in names if saved.settings.get(name) != now.settings.get(name))


def _only_relaxes(key: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Tells whether a change only accepts rows that were errors, and alters no trained row."""
    if key in ("on_invalid", "truncate"):
        return old[key] == "error" and (key == "on_invalid" or _is_no_shorter(old, new))
    if key == "max_length":
        return old["truncate"] == "error" and _is_no_shorter(old, new)
    if key == "padding_id":
        inside = new[key] is None or 0 <= new[key] < new["vocabulary_size"]
        return old[key] is None and old["on_invalid"] == "error" and not inside
    asked = ("hash_floats", "quoting", "backslash_escapes", "strip_spaces", "time_unit")
    return key in asked and old[key] is None


def _is_no_shorter(old: dict[str, Any], new: dict[str, Any]) -> bool:
    if new["max_length"] is None or new["truncate"] == "error":
        return True  # No row is cut.
    return old["max_length"] is not None and new["max_length"] >= old["max_length"]
