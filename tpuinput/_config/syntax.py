"""TOML text to plain data, with hints for the usual slips."""

import re
import tomllib
from datetime import date, time

from tpuinput._spec.errors import SpecError
from tpuinput._spec.nest import MAX_DEPTH

TomlValue = str | int | float | date | time | list["TomlValue"] | dict[str, "TomlValue"]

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
