"""Reads and checks `[data]`, and the `[joins]` that add columns to it."""

import codecs
import re
import reprlib
from dataclasses import fields
from typing import Any

from tpuinput._config import columns
from tpuinput._config.model import SEQUENCE_TYPES, TIME_UNITS, Config, Data, Join, joins_of
from tpuinput._config.syntax import (
    TomlValue,
    one_or_more,
    section_of,
    switch_of,
    text_of,
    texts_of,
)
from tpuinput._plan.plan import FrozenMap
from tpuinput._spec.checks import one_of, suggest, whole_number
from tpuinput._spec.errors import SpecError, within
from tpuinput._storage.places import Place, shown

DATA_KEYS = tuple(field.name for field in fields(Data))
# Each side table has its own. The other keys of `[data]` hold for it too, or do not apply.
LAYOUT_KEYS = (
    *("columns", "delimiter", "encoding", "skip_lines", "quoting", "short_lines", "empty_lines"),
    *("backslash_escapes", "header", "partitions", "optional"),
)
_LIST_KEYS = (
    "columns",
    "dense",
    "missing",
    "keep",
    "partitions",
    "optional",
    "split_by",
    "sequences",
)
_TRANSFORMS = ("none", "log1p", "standard")


def data_of(section: dict[str, Any]) -> Data:
    settings = dict(section)
    choices = {
        "time_unit": tuple(TIME_UNITS),
        "decimal": (".", ","),
        "short_lines": ("pad", "error"),
        "empty_lines": ("skip", "keep"),
        "hash_floats": ("as_integers", "as_written"),
        "hash_booleans": ("as_integers", "as_written"),
        "on_bad_row": ("error", "skip"),
    }
    for key, value in section.items():
        if key in choices:
            one_of(key, value, choices[key])
        elif key in _LIST_KEYS:
            settings[key] = texts_of(key, value)
        elif key == "label":
            settings[key] = one_or_more(key, value)
        elif key in ("quoting", "strip_spaces", "batched_records", "backslash_escapes", "header"):
            switch_of(key, value)
        elif key == "rules_version":
            whole_number(key, value, maximum=2)
        elif key == "max_bad_rows":
            if type(value) not in (int, float) or not 0 <= value <= 1:
                found = reprlib.repr(value)
                raise SpecError(f"{key} must be a share from 0 to 1, such as 0.01, not {found}.")
        elif key == "skip_lines":
            whole_number(key, value, minimum=0, maximum=1000)
        elif key not in ("dense_transform", "sequence_types"):
            text_of(key, value)
    if "dense_transform" in section:
        given = section["dense_transform"]
        settings["dense_transform"] = _transforms(given, settings.get("dense", ()))
    if "sequence_types" in section:
        with within("sequence_types"):
            given = section_of(section["sequence_types"])
        settings["sequence_types"] = _choices(
            "sequence_types", given, SEQUENCE_TYPES, "sequences", settings.get("sequences", ())
        )
    if "statistics" in section:
        settings["statistics"] = shown(section["statistics"])
    data = Data(**settings)
    if data.columns == ():
        raise SpecError("columns is empty. List the file's columns, or leave the key out.")
    if data.delimiter == "\\t":
        raise SpecError('Write a tab in double quotes: delimiter = "\\t".')
    if data.delimiter and re.search('["\r\n\0]', data.delimiter):
        raise SpecError(f"delimiter cannot contain a quote or a newline; found {data.delimiter!r}.")
    try:
        "".encode(data.encoding or "utf-8")
        codecs.getincrementaldecoder(data.encoding or "utf-8")
    except (LookupError, ValueError):
        raise SpecError(
            f'There is no encoding "{data.encoding}". Use a name such as "utf-8" or "shift_jis".'
        ) from None
    return data


def _transforms(value: TomlValue, dense: tuple[str, ...]) -> str | FrozenMap[str]:
    if not isinstance(value, dict):
        one_of("dense_transform", value, _TRANSFORMS)
        return str(value)
    return _choices("dense_transform", value, _TRANSFORMS, "dense", dense)


def _choices(
    key: str, section: dict[str, Any], choices: tuple[str, ...], under: str, names: tuple[str, ...]
) -> FrozenMap[str]:
    """Reads a choice for each of some columns, which must be among the `names` of key `under`."""
    flat = by_column(section)
    for name, choice in flat.items():
        if name not in names:
            hint = suggest(name, names)
            raise SpecError(f'{key} has "{name}", which is not under {under}.{hint}')
        one_of(f'{key} of "{name}"', choice, choices)
    return FrozenMap(flat)


def by_column(section: dict[str, TomlValue]) -> dict[str, Any]:
    """TOML reads the key movies.year, with no quotes, as a section in a section."""
    flat: dict[str, Any] = {}
    for key, value in section.items():
        inner = by_column(value) if isinstance(value, dict) else None
        flat |= {f"{key}.{name}": one for name, one in inner.items()} if inner else {key: value}
    return flat


def widths_of(section: TomlValue, data: Data) -> tuple[int, ...]:
    """Reads `dense_widths`."""
    widths = section_of(by_column(section_of(section)), data.dense or ["NAME"])
    return tuple(whole_number(name, widths.get(name, 1), maximum=2**20) for name in data.dense)


def joins_in(sections: TomlValue, folder: Place) -> tuple[Join, ...]:
    with within("[joins]"):
        named = section_of(sections)
    return tuple(_join(name, section, folder) for name, section in named.items())


def _join(name: str, section: TomlValue, folder: Place) -> Join:
    with within(f"[joins.{name}]"):
        settings = dict(section_of(section, ("files", "key", *LAYOUT_KEYS)))
        if not re.fullmatch(r"[\w-]+", name):
            raise SpecError("A join's name may contain only letters, digits, _ and -.")
        for key, example in (("files", f"{name}.csv"), ("key", "id")):
            if key not in settings:
                raise SpecError(f'{key} is missing, as in {key} = "{example}".')
        files, keys = names_of("files", settings.pop("files")), settings.pop("key")
        if not isinstance(keys, dict) or not keys:
            keys = {one: one for one in names_of("key", keys)}
        keys = by_column(keys)
        side_keys = texts_of("key", list(keys.values()))
        paths = tuple(folder.resolve(one).full for one in files)
        return Join(name, tuple(map(shown, files)), paths, (*keys,), side_keys, data_of(settings))


def names_of(key: str, value: TomlValue) -> tuple[str, ...]:
    names = one_or_more(key, value)
    return (names,) if isinstance(names, str) else names


def check_columns(config: Config) -> None:
    """Refuses columns that the files cannot have, or that a join cannot give or use as a key."""
    data = config.data
    for join in joins_of(config):
        for key in join.keys:
            if other := columns.join_of(config, key):
                raise SpecError(
                    f'[joins.{join.name}]: the key "{key}" comes from [joins.{other.name}], and a '
                    "key must be a column of the rows. Merge the two side tables into one."
                )
            if columns.separator_of(config, key):
                raise SpecError(
                    f'[joins.{join.name}]: the key "{key}" has a separator, but a key must be one '
                    f'value. To join by its first item, write "{key}[0]".'
                )
    for name in data.split_by:
        if side := columns.join_of(config, name):
            raise SpecError(
                f'split_by has the joined column "{name}", so rows would move into or out of the '
                f'holdout when the side table changes. Split by its key, "{side.keys[0]}".'
            )
    _check_listed("[data]", data, columns.needed_columns(config))
    for join, names in columns.used_joins(config).items():
        needed = {join.own_name(name): f'"{name}"' for name in names}
        needed |= dict.fromkeys(join.side_keys, "the key")
        _check_listed(f"[joins.{join.name}]", join.layout, needed)


def _check_listed(place: str, data: Data, needed: dict[str, str]) -> None:
    listed = {*(data.columns or ()), *data.partitions, *data.optional}
    for name, user in needed.items():
        if data.columns and not {name, columns.position_in(name)[0]} & listed:
            raise SpecError(
                f'{place} columns has no "{name}", for {user}.{suggest(name, data.columns)} '
                "If it comes from the folders' names, list it under partitions."
            )
