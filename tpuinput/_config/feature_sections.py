"""Reads and checks `[features]`."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import pairwise
from typing import Any

import numpy as np

from tpuinput._config.model import PARSES, TIME_PARTS, TIME_UNITS, Data, FeatureSource
from tpuinput._config.syntax import TomlValue, one_or_more, section_of, switch_of, text_of
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._spec.checks import one_of, quoted, suggest, whole_number
from tpuinput._spec.errors import SpecError, within
from tpuinput._spec.nest import MAX_DEPTH
from tpuinput._spec.specs import FeatureSpec, TableSpec

MAX_BUCKETS = 10_000
_MAX_CROSSED = 16
# The keys that make a feature a derived one, each with its `parse`.
_DERIVED = {"boundaries": "buckets", "quantiles": "buckets", "time_part": "time", "cross": "cross"}
SPEC_KEYS = tuple(field.name for field in fields(FeatureSpec))
_CELL_KEYS = ("column", "parse", "separator", "weights", "padding", "lists")
SOURCE_KEYS = (*_CELL_KEYS, *_DERIVED, "time_unit")
KEEP_PADDING_ID = "keep_padding_id"

Tables = Mapping[str, tuple[TableSpec, Vocabulary | None]]
Keys = tuple[str, ...]  # From the outermost group to a feature's name.


def sections_in(group: dict[str, Any], parents: Keys = ()) -> Iterator[tuple[Keys, dict[str, Any]]]:
    """Yields each feature's section, from groups of any depth."""
    if len(parents) == MAX_DEPTH:
        raise SpecError(f"Features may be at most {MAX_DEPTH} levels deep.")
    for name, section in group.items():
        keys, inner = (*parents, name), section if isinstance(section, dict) else {}
        if inner and all(isinstance(value, dict) for value in inner.values()):
            yield from sections_in(inner, keys)
        else:
            with within(place_of(keys)):
                checked = section_of(section, (*SPEC_KEYS, *SOURCE_KEYS, KEEP_PADDING_ID))
            yield keys, checked


def place_of(keys: Keys) -> str:
    return f"[features.{'.'.join(keys)}]"


def ids_given(section: dict[str, Any]) -> int | None:
    """Returns how many ids a feature of buckets or of a time part has, and None for any other."""
    if "boundaries" in section:
        return len(_boundaries(section["boundaries"])) + 1
    if "quantiles" in section:
        return whole_number("quantiles", section["quantiles"], minimum=2, maximum=MAX_BUCKETS)
    if "time_part" in section:
        one_of("time_part", section["time_part"], tuple(TIME_PARTS))
        return TIME_PARTS[section["time_part"]]
    return None


def _boundaries(value: TomlValue) -> tuple[float, ...]:
    if not isinstance(value, list) or not value or {*map(type, value)} - {int, float}:
        found = reprlib.repr(value)
        raise SpecError(f"boundaries must be a list of numbers, as in [18, 25, 35], not {found}.")
    whole_number("The number of buckets", len(value) + 1, maximum=MAX_BUCKETS)
    given: list[Any] = value
    if not all(abs(one) <= float(np.finfo(np.float32).max) for one in given):
        raise SpecError("Each boundary must be a finite float32. The end buckets need none.")
    rounded = np.array(given, np.float32).tolist()
    for at, (low, high) in enumerate(pairwise(rounded)):
        if low >= high:
            why = "are one number in float32" if given[at] < given[at + 1] else "do not"
            pair = f"{given[at]} and {given[at + 1]}"
            raise SpecError(f"boundaries must increase, but {pair} {why}.")
    # An integer asks for an exact edge. Past 2^24, a value just below it can round up to it.
    for exact, edge in zip(given, rounded, strict=True):
        if type(exact) is int and (edge != exact or np.float32(exact - 1) == edge):
            raise SpecError(
                "Buckets are compared as float32, which holds about 7 digits, so an integer "
                f"close to the boundary {exact} could get the wrong bucket. For exact buckets, "
                "store a smaller number in the column, such as days in place of seconds. If 7 "
                f"digits are enough, write each such boundary as a float: {exact}.0."
            )
    return tuple(rounded)


def pads_inside_table(spec: FeatureSpec) -> bool:
    return spec.padding_id is not None and 0 <= spec.padding_id < spec.table.vocabulary_size


def removes_real_words(source: FeatureSource) -> bool:
    """Tells whether a hash or a vocabulary can give a real word the feature's `padding_id`."""
    return source.reads_words and pads_inside_table(source.of_event.spec)


def confirms_padding_id(section: dict[str, Any]) -> bool:
    """Exported configs confirm it with `padding = false`."""
    is_kept = switch_of(KEEP_PADDING_ID, section.get(KEEP_PADDING_ID, False))
    return is_kept or section.get("padding") is False


def padding_id_error(source: FeatureSource) -> SpecError:
    number = source.of_event.spec.padding_id
    advice = f'Replace it with the text of your padding, as in padding = "{number}".'
    if source.padding:
        advice = f'Leave padding_id out: padding = "{source.padding}" already removes the padding.'
    return SpecError(
        f"padding_id = {number} would silently remove every real word that gets id {number}. "
        f"{advice} For a model that was trained with it, add {KEEP_PADDING_ID} = true."
    )


def source_of(keys: Keys, section: dict[str, Any], tables: Tables, data: Data) -> FeatureSource:
    if "table" not in section:
        raise SpecError(f"table is missing. The tables are {quoted(tables) or 'none'}.")
    plain = ["table", "parse", "separator", "weights"]
    plain += ["padding"] * (section.get("padding") is not False)
    texts = {key: text_of(key, section[key]) for key in plain if key in section}
    table = texts["table"]
    if table not in tables:
        raise SpecError(
            f'There is no table "{table}".{suggest(table, tables)} '
            f"Add [tables.{table}] with vocabulary_size and dim."
        )
    table_spec, vocabulary = tables[table]
    one_of("parse", texts.setdefault("parse", "vocabulary" if vocabulary else "int"), PARSES)
    if texts["parse"] == "vocabulary" and not vocabulary:
        raise SpecError(f'parse = "vocabulary" needs vocabulary = "FILE" under [tables.{table}].')
    if texts["parse"] == "hash" and vocabulary:
        raise SpecError(
            f'Table "{table}" has a vocabulary, so hashed ids would collide with its ids. '
            "Leave parse out."
        )
    if re.search("[0-9a-fA-F]" if texts["parse"] == "hex" else "[0-9]", texts.get("separator", "")):
        raise SpecError(f"separator cannot contain a digit; found {texts['separator']!r}.")
    is_derived = not _DERIVED.keys().isdisjoint(section)
    if "time_unit" in section and "time_part" not in section:
        raise SpecError("time_unit is for a feature with time_part.")
    if "padding" in texts and not is_derived and texts["parse"] not in ("hash", "vocabulary"):
        raise SpecError(f'padding is for words. With parse = "{texts["parse"]}", set padding_id.')
    spec = FeatureSpec(table_spec, **{k: section[k] for k in SPEC_KEYS[1:] if k in section})
    source = FeatureSource(
        "/".join(keys),
        spec,
        one_or_more("column", section.get("column", keys[-1])),
        texts["parse"],
        texts.get("separator", ""),
        texts.get("weights"),
        texts.get("padding"),
        switch_of("lists", section.get("lists", True)),
        vocabulary if texts["parse"] == "vocabulary" else None,
    )
    return _derived(source, section, data) if is_derived else source


def _derived(source: FeatureSource, section: dict[str, Any], data: Data) -> FeatureSource:
    key, *others = (key for key in _DERIVED if key in section)
    table, count = source.spec.table, ids_given(section)
    unused = [*others, "parse", "padding", "padding_id", "lists"]
    unused += ["column", "separator", "weights"] * (key == "cross")
    for other in filter(section.__contains__, unused):
        way_out = "Leave one out."
        if other.startswith("padding") and key != "cross":
            way_out = "To leave values out, list them under missing in [data]."
        raise SpecError(f"{other} does not go with {key}. {way_out}")
    if source.vocabulary:
        raise SpecError(
            f'Table "{table.name}" has a vocabulary, so this feature\'s ids would collide with '
            "its ids. Give the feature a table of its own."
        )
    if count and count > table.vocabulary_size:
        raise SpecError(
            f'It has {count} ids, but table "{table.name}" has {table.vocabulary_size} rows. Set '
            f"its vocabulary_size to {count}."
        )
    source = replace(source, parse=_DERIVED[key])
    if key == "boundaries":
        return replace(source, boundaries=_boundaries(section[key]))
    if key == "quantiles":
        if source.columns[1:]:
            raise SpecError("quantiles takes one column. Give each column a feature of its own.")
        return replace(source, quantiles=count)
    if key == "time_part":
        if (unit := section.get("time_unit", data.time_unit)) is not None:
            one_of("time_unit", unit, tuple(TIME_UNITS))
        column = source.column if "column" in section else data.time or source.column
        return replace(source, column=column, time_part=section[key], time_unit=unit)
    crossed = one_or_more(key, section[key])
    if isinstance(crossed, str) or not 2 <= len(crossed) <= _MAX_CROSSED:
        raise SpecError(f'cross needs 2 to {_MAX_CROSSED} features, as in ["user", "genres"].')
    return replace(source, column=(), cross=crossed)


def with_crosses(sources: Mapping[str, FeatureSource]) -> dict[str, FeatureSource]:
    """Checks what each cross names, and notes whether its rows may have several ids."""

    def resolved(source: FeatureSource) -> FeatureSource:
        with within(place_of(tuple(source.path.split("/")))):
            for path in source.cross:
                if path not in sources:
                    raise SpecError(
                        f'cross takes features, and there is no feature "{path}".'
                        f"{suggest(path, sources)} To cross a column, give it a feature first."
                    )
                if sources[path].cross:
                    raise SpecError(f'"{path}" is a cross itself. List its features in its place.')
        return replace(source, crosses_lists=any(sources[k].is_multivalent for k in source.cross))

    return {path: resolved(one) if one.cross else one for path, one in sources.items()}
