"""Text, tables and help for a terminal. Names and cells from the user stay plain text."""

import io
import json
import re
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from absl import flags

from tpuinput._analysis.words import count_of
from tpuinput._console import printable

WIDTH = 100
_FLAG_COLUMN = 24


class Table(NamedTuple):
    """A table for the terminal or the report. The first `num_names` columns are text."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    num_names: int = 1


class CommandHelp(NamedTuple):
    """What `--help` prints around a command's flags. The texts are printed as they are written."""

    about: str  # Its first line says what the command lets you do.
    notes: str  # They follow the flags.
    example: str  # Lines of shell, which the tests run.
    groups: Mapping[str, str] | None = None  # By heading, flags' names between spaces.


def show_help(usage: str, text: CommandHelp, options: flags.FlagValues) -> None:
    parts = [text.about.strip(), usage]
    for heading, names in (text.groups or {"Flags": " ".join(options)}).items():
        described = (_described(options[name]) for name in names.split() if options[name].help)
        parts.append("\n".join([f"{heading}:", *described]))
    example = textwrap.indent(text.example.strip(), "  ")
    _write("\n\n".join([*parts, text.notes.strip(), f"Example:\n{example}"]))


def _described(flag: flags.Flag) -> str:
    text = flag.help.partition(";\n")[0]  # absl adds its own words on a flag that repeats.
    text = re.sub(r"^<.*?>: ", "", text)  # absl lists an enum's choices, and so does our text.
    if not (flag.boolean or "Default:" in text or "Required" in text):
        text += f" Default: {'none' if flag.default in (None, []) else flag.default_unparsed}."
    return textwrap.fill(
        f"  --{flag.name} ".ljust(_FLAG_COLUMN) + text,
        WIDTH,
        subsequent_indent=" " * _FLAG_COLUMN,
        break_on_hyphens=False,
    )


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def show_json(result: Any) -> None:
    _write(json.dumps(result, indent=2, allow_nan=False))


def show_text(text: str = "", lead: str = "") -> None:
    lines = textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_on_hyphens=False,
    )
    _write("\n".join(lines))


def skipped_rows(result: dict[str, Any]) -> str:
    """Returns a sentence on an offline tool's bad rows, after a space; or nothing."""
    count = result["bad_rows"]
    return f" Skipped {count_of(count, 'bad row')}." if count else ""


def show_list(title: str, items: Iterable[str]) -> None:
    for number, item in enumerate(items):
        if not number:
            _write(f"\n{title}")
        show_text(item, "  - ")


def show_table(table: Table) -> None:
    from rich import console, text
    from rich import table as rich_table

    grid = rich_table.Table(box=None, pad_edge=False, padding=(0, 1))
    for index, heading in enumerate(table.headings):
        is_name = index < table.num_names
        side: console.JustifyMethod = "left" if is_name else "right"
        grid.add_column(heading, justify=side, overflow="fold", no_wrap=not is_name)
    for row in table.rows:
        grid.add_row(*(text.Text(printable(cell)) for cell in row))
    drawn = io.StringIO()
    console.Console(file=drawn, width=WIDTH - 2, color_system=None).print(grid)
    lines = (f"  {line}".rstrip() for line in drawn.getvalue().splitlines())
    _write("\n".join(["", table.title, *lines]))
