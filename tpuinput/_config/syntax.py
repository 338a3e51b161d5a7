"""TOML text to plain data of the expected types, with hints for the usual mistakes."""

import re
import reprlib
import tomllib
from collections import Counter
from collections.abc import Sequence
from datetime import date, time
from typing import Any

from tpuinput._spec.checks import quoted, suggest
from tpuinput._spec.errors import SpecError
from tpuinput._spec.nest import MAX_DEPTH

TomlValue = str | int | float | date | time | list["TomlValue"] | dict[str, "TomlValue"]
ORIGIN = "prepared_from"
_PLAN_KEYS = ("global_batch_size", "tpu", "num_hosts", "stacking", "on_overflow", "layout")
_SECTIONS = ("data", "joins", "histories", "tables", "features", ORIGIN)
TOP_KEYS = ("version", *_PLAN_KEYS, "replicate_below", *_SECTIONS)

# tomllib takes quadratic time over a long dotted key, so one is refused before it looks.
_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?m)(?:^|[\[{{,])(?:{_KEY_PART}\.){{{2 * MAX_DEPTH}}}")


def parse_toml(text: str) -> dict[str, TomlValue]:
    too_deep = SpecError(f"A config may be at most {MAX_DEPTH} levels deep.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        message = f"This is not valid TOML: {error}."
        if place := re.search(r"at line (\d+)", str(error)):
            line = text.split("\n")[int(place[1]) - 1].strip()
            message += f" The line is {line[:100]!r}."
            if re.search("[\u2018\u2019\u201c\u201d\u00a0]", line):
                message += " It has curly quotes or a no-break space; type plain ones."
            elif re.search(r"=\s*(True|False|TRUE|FALSE)\b", line):
                message += " Write true and false in lower case."
            elif re.search(r"=\s*(?!true|false)[A-Za-z]", line):
                message += " Put text in quotes."
        raise SpecError(message) from None


def section_of(value: TomlValue, known: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SpecError(f"This must be a section of keys, not {reprlib.repr(value)}.")
    for key in value:
        if known and key not in known:
            hint = suggest(key, known)
            if key in TOP_KEYS:
                hint = " It belongs at the top of the file, above the first [section]."
            raise SpecError(f'There is no key "{key}".{hint} The keys are {quoted(known, 32)}.')
    return value


def text_of(key: str, value: TomlValue) -> str:
    if not isinstance(value, str) or not value:
        raise SpecError(f"{key} must be text in quotes, and not empty; found {value!r:.60}.")
    return value


def texts_of(key: str, value: TomlValue) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise SpecError(f'{key} must be a list, as in ["a", "b"], not {reprlib.repr(value)}.')
    texts = tuple(text_of(f"each of {key}", item) for item in value)
    for name, count in Counter(texts).most_common(1):
        if count > 1:
            raise SpecError(f'{key} lists "{name}" {count} times. Give each name once.')
    return texts


def one_or_more(key: str, value: TomlValue) -> str | tuple[str, ...]:
    return texts_of(key, value) if isinstance(value, list) and value else text_of(key, value)


def switch_of(key: str, value: TomlValue) -> bool:
    if not isinstance(value, bool):
        raise SpecError(f"{key} must be true or false, not {reprlib.repr(value)}.")
    return value
