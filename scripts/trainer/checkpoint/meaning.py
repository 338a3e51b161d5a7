"""What gives a checkpoint's weights their meaning, and so must not change when a run goes on."""

import dataclasses
import re
from typing import Any

import tpuinput
from trainer.checkpoint.record import Record
from trainer.job import Job, with_data
from trainer.options import FLAGS

# How the training files are written. Files for evaluation may be written another way.
_FORMAT_KEYS = ("columns", "decimal", "encoding", "quoting", "backslash_escapes")
_VOCABULARY_KEYS = ("oov_buckets", "size", "digest")
_SIZE_KEYS = {"vocabulary_size", "vocabulary"}
_ANOTHER_FOLDER = "Change it back, or use another --model_dir."
_DATA = "[data]"
DENSE_WIDTHS = "the dense widths"


def settings_of(job: Job, task: str) -> dict[str, Any]:
    """Returns what decides the variables, and the held-out share."""
    settings = {
        "--task": task,
        "--hidden_units": list(job.units),
        "--holdout": FLAGS.holdout,
        "dense": list(job.origin.data.dense),
    }
    if set(job.widths) - {1}:
        settings[DENSE_WIDTHS] = list(job.widths)
    for path, source in job.origin.sources.items():
        spec = source.spec
        positions = spec.max_length if spec.sequence else 1
        table = f"{spec.table.name}[{spec.table.vocabulary_size}, {spec.table.dim}]"
        settings[f'feature "{path}"'] = f"{positions} x {table}"
    return settings


def rules_of(job: Job) -> dict[str, dict[str, Any]]:
    """Returns what turns the files into ids and numbers: for `[data]`, and for each feature."""
    data, sources = job.origin.data, job.origin.sources
    hashes = any(source.reads_words for source in sources.values())
    rules: dict[str, dict[str, Any]] = {
        _DATA: {
            "label": _stored(data.label),
            "sample_weight": data.sample_weight,
            "dense_transform": data.dense_transform,
            "columns": data.columns and list(data.columns),
            "decimal": data.decimal,
            # Where nothing is hashed, any other word stopped the run, and so trained nothing.
            "missing": sorted(
                w for w in data.missing if hashes or re.fullmatch(r"[\da-fA-F.+-]+", w)
            ),
        }
    }
    if hashes:
        keys = ("encoding", "quoting", "hash_floats", "backslash_escapes")
        rules[_DATA] |= {key: getattr(data, key) for key in keys}
        is_first = data.rules_version == 1  # Then None is neither true nor false.
        rules[_DATA]["strip_spaces"] = (
            data.strip_spaces if is_first else data.strip_spaces is not False
        )
        rules[_DATA]["hash_booleans"] = data.hash_booleans or (
            "as_written" if is_first else "as_integers"
        )
    for path, source in sources.items():
        keys = ("column", "parse", "separator", "weights", "padding")
        own = {key: _stored(getattr(source, key)) for key in keys}
        table = source.spec.table
        own |= {"combiner": table.combiner, "vocabulary_size": table.vocabulary_size}
        if words := source.vocabulary:
            own["vocabulary"] = {key: getattr(words, key) for key in _VOCABULARY_KEYS}
        keys = ("max_length", "sequence", "truncate", "padding_id", "on_invalid")
        rules[f'feature "{path}"'] = own | {key: getattr(source.spec, key) for key in keys}
    return rules


def _stored(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def record_of(job: Job, task: str) -> Record:
    """Returns the record of a run that has taken no step."""
    version, rules = job.origin.data.rules_version, rules_of(job)
    return Record(settings_of(job, task), rules, True, rules_version=version, holdout=job.holdout)


def adopted(job: Job, task: str, saved: Record) -> tuple[Job, str]:
    """Returns the job and the task with a checkpoint's settings, where no flag gives others."""
    if not FLAGS["hidden_units"].present:
        job = dataclasses.replace(job, hidden_units=tuple(saved.settings["--hidden_units"]))
    job = _under_rules_of(job, saved.rules_version)
    return job, saved.settings["--task"] if FLAGS.task == "auto" else task


def _under_rules_of(job: Job, version: int) -> Job:
    """A model goes on under the rules for values that it was trained with."""
    config, data = job.config, job.origin.data
    if data.rules_version == version:
        return job
    if not config.prepared_from:
        return dataclasses.replace(job, config=with_data(config, rules_version=version))
    if data.missing or any(source.reads_words for source in job.origin.sources.values()):
        raise tpuinput.SpecError(
            f"The checkpoint reads values by rules_version = {version}, and this data was prepared "
            f"by {data.rules_version}, so some have other ids. Set rules_version = {version} under "
            "[data] in the first config, and run tpuinput prepare again."
        )
    origin = with_data(job.origin, rules_version=version)
    return dataclasses.replace(job, config=dataclasses.replace(config, prepared_from=origin))


def grown(saved: Record, job: Job, now: Record) -> Record:
    """Returns the record with the job's table sizes, wherever each old id has kept its row."""
    settings, rules = dict(saved.settings), dict(saved.rules)
    for path, source in job.origin.sources.items():
        place, table = f'feature "{path}"', source.spec.table
        old = saved.rules.get(place)
        if not old or old["vocabulary_size"] >= table.vocabulary_size:
            continue
        if words := source.vocabulary:
            then = old.get("vocabulary") or {}
            alike = then.get("oov_buckets") == words.oov_buckets
            keeps_rows = alike and words.starts_with(then["size"], then["digest"])
        else:
            keeps_rows = not source.reads_words and old["on_invalid"] != "mod"
        if keeps_rows:
            new = now.rules[place]
            rules[place] = old | {key: new[key] for key in new.keys() & _SIZE_KEYS}
            sizes = f"[{old['vocabulary_size']}, ", f"[{table.vocabulary_size}, "
            settings[place] = settings[place].replace(*sizes)
    return dataclasses.replace(saved, settings=settings, rules=rules)


def check_unchanged(
    path: str, saved: Record, now: Record, *, training: bool, way_out: str = _ANOTHER_FOLDER
) -> None:
    """Refuses to go on from a checkpoint of another model, other ids or another held-out split."""

    def refuse(name: str, then: Any, value: Any) -> tpuinput.SpecError:
        return tpuinput.SpecError(
            f'"{path}" was trained with {name} = {then}, and now it is {value}. {way_out}',
            value=value,
        )

    for name in sorted(saved.settings.keys() | now.settings.keys()):
        then, value = saved.settings.get(name), now.settings.get(name)
        # Any files may be evaluated whole. Another share of them would mix in training rows.
        if then != value and (training or name != "--holdout" or value):
            raise refuse(name, then, value)
    # The features come first: a change of theirs can change what is recorded of [data].
    for place, old in sorted(saved.rules.items(), reverse=True):
        new = now.rules[place]
        for key, then in old.items():
            applies = training or key not in _FORMAT_KEYS
            if applies and then != new.get(key) and not _only_takes_more(key, old, new):
                raise refuse(f"{place}: {key}", repr(then), repr(new.get(key)))


def _only_takes_more(key: str, old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Tells a change that errors advise, which leaves every row that was trained on as it was."""
    if key in ("on_invalid", "truncate"):
        return old[key] == "error" and (key == "on_invalid" or _is_no_shorter(old, new))
    if key == "max_length":
        return old["truncate"] == "error" and _is_no_shorter(old, new)
    if key == "padding_id":
        inside = new[key] is None or 0 <= new[key] < new["vocabulary_size"]
        return old[key] is None and old["on_invalid"] == "error" and not inside
    return (
        key in ("hash_floats", "quoting", "backslash_escapes", "strip_spaces") and old[key] is None
    )


def _is_no_shorter(old: dict[str, Any], new: dict[str, Any]) -> bool:
    if new["max_length"] is None or new["truncate"] == "error":
        return True  # No row is cut.
    return old["max_length"] is not None and new["max_length"] >= old["max_length"]
