"""Works out from a text file's first lines where its header is and what delimits its cells."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from tpuinput._config.columns import needed_columns
from tpuinput._config.model import Config, sources_of
from tpuinput._sources.names import TYPE_NAME, find_columns, lacking, plain_name
from tpuinput._spec.errors import BatchError
from tpuinput._spec.rules import MISSING_WORD
from tpuinput._storage.files import File

MAX_TITLE_LINES = 50
SAMPLE_LINES = MAX_TITLE_LINES + 30
MAX_COLUMNS = 100_000
UNIT_SEPARATOR = "\x1f"  # Stands in where there is no delimiter.
_NUMBER = re.compile(r"[+-]?\d*\.?\d+")
_DELIMITERS = (",", "\t", ";", "|", "::", "\x01", " ")


class FileDialect(NamedTuple):
    delimiter: str
    num_cells: int
    places: dict[str, int]  # Of the config's columns among the cells.
    header_lines: int  # All lines above the first row.
    has_header: bool
    # The plain names, where a second header would be hashed as a row and so must be looked for.
    risky_header: tuple[str, ...] = ()


class _Sample(NamedTuple):
    """The first lines, split by one of the possible delimiters."""

    delimiter: str
    lines: list[list[str]]

    def fit(self, num_cells: int, first: int) -> float:
        """Returns the share of the lines from `first` on that could be rows of `num_cells`."""
        rows = [cells for cells in self.lines[first:] if any(cells)]
        shortest = min(num_cells, 2) if self.delimiter == "\t" else num_cells
        fits = sum(len(cells) >= shortest and not any(cells[num_cells:]) for cells in rows)
        return fits / len(rows) if rows else 1.0

    def heads_rows(self, at: int) -> bool:
        """Tells whether this line has several cells, and most of those below have as many."""
        return len(self.lines[at]) > 1 and self.fit(len(self.lines[at]), at + 1) >= 0.5


def detect_dialect(file: File, config: Config, lines: Sequence[str]) -> FileDialect:
    """Returns the dialect of a file that starts with `lines`, not counting `skip_lines`."""
    data = config.data
    if data.backslash_escapes:  # Here only the cells' ends matter.
        lines = [re.sub(r"\\.", "_", line) for line in lines]
    delimiters = [data.delimiter] if data.delimiter else _DELIMITERS
    samples = [
        _Sample(delimiter, [_split(line, delimiter, data.quoting is not False) for line in lines])
        for delimiter in [*delimiters, UNIT_SEPARATOR]
        if delimiter in (data.delimiter, UNIT_SEPARATOR) or any(delimiter in x for x in lines)
    ]
    hint = ""
    header = None if data.columns and data.header is False else _find_header(file, config, samples)
    if header:
        sample, at = header
        _refuse_rows_above(file, sample, at)
    elif data.columns:
        sample = _choose_delimiter(file, config, data.columns, samples)
        at = _title_lines(file, config, data.columns, sample, lines) - 1
        if _starts_with_header(file, config, sample.lines[at + 1 :]):
            at += 1
    else:
        sample, at = _likeliest_header(needed_columns(config), samples)
        hint = (
            "If the file has no header, name its columns with columns = [...] under [data]. If "
            "it has an unusual delimiter, set delimiter there. A column that some files "
            "lack can be listed under optional."
        )
    names: Sequence[str] = sample.lines[at] if header or not data.columns else []
    if data.columns and not (names and _names_all(file, config, names)):
        names = data.columns
    if len(names) > MAX_COLUMNS:
        raise BatchError(f"{file.name} has {len(names)} columns; at most {MAX_COLUMNS} are read.")
    places = find_columns(file, config, names, hint)

    below = "".join(lines[at + 1 : at + 2])
    if header and sample.delimiter in "| " and re.fullmatch("[-:|+ ]{3,}", below):
        at += "---" in below  # The rule under the header of a printed table.

    # A header that ends in a delimiter has no further column, unless the rows fill one.
    num_cells = len(names)
    while not names[num_cells - 1] and sample.fit(num_cells - 1, at + 1) == 1:
        num_cells -= 1
    sources = sources_of(config)
    is_all_words = not (data.label or data.dense or data.sample_weight) and all(
        source.reads_words and not source.weights for source in sources
    )
    risky = tuple(map(plain_name, names[:num_cells])) if is_all_words and num_cells > 1 else ()
    return FileDialect(sample.delimiter, num_cells, places, at + 1, bool(header), risky)


def is_header(line: str, dialect: FileDialect) -> bool:
    cells = _split(line.removeprefix("\ufeff"), dialect.delimiter, True)[: dialect.num_cells]
    return tuple(map(plain_name, cells)) == dialect.risky_header


def _starts_with_header(file: File, config: Config, rows: Sequence[list[str]]) -> bool:
    """Tells a header whose names are not those under `columns`."""
    if config.data.header is not None or not rows:
        return bool(config.data.header)
    first, rest = rows[0], [row for row in rows[1:] if any(row)]
    if all(re.fullmatch(rf".+:{TYPE_NAME}", cell) for cell in first):
        return True
    is_names = len(first) > 1 and all(re.fullmatch(r"[^\W\d][\w .-]*", cell) for cell in first)
    if is_names and len(rest) > 1:
        for name, *cells in zip(first, *rest, strict=False):
            is_name = not re.fullmatch(f"{MISSING_WORD}|[0-9a-fA-F]+", name)
            if is_name and name not in config.data.missing and all(map(str.isdecimal, cells)):
                raise BatchError(
                    f"{file.name} starts with {name[:40]!r} above a column of numbers, so its "
                    "first line may be a header. Under [data], set header = true (or skip_lines) "
                    "if it is, or header = false."
                )
    return False


def _split(line: str, delimiter: str, quoting: bool) -> list[str]:
    if quoting and '"' in line:
        try:
            tidy = line.strip(" ").replace(delimiter, UNIT_SEPARATOR)
            cells = next(csv.reader([tidy], delimiter=UNIT_SEPARATOR, skipinitialspace=True))
            cells = [cell.replace(UNIT_SEPARATOR, delimiter).strip() for cell in cells]
            return [cell for cell in cells if cell or delimiter != " "]
        except csv.Error:  # A cell is longer than that module takes.
            pass
    if delimiter == " ":
        return re.split(" +", line.strip(" "), maxsplit=MAX_COLUMNS)
    return [cell.strip() for cell in line.split(delimiter, MAX_COLUMNS)]


def _find_header(
    file: File, config: Config, samples: Sequence[_Sample]
) -> tuple[_Sample, int] | None:
    listed = set(map(plain_name, config.data.columns or ()))
    enough = len(listed) // 2 + 1
    options = []
    for sample in samples:
        delimiter = sample.delimiter
        for at, cells in enumerate(sample.lines[: MAX_TITLE_LINES + 1]):
            among_listed = len(listed.intersection(map(plain_name, cells)))
            named = among_listed >= enough if listed else _names_all(file, config, cells)
            if named and (len(cells) > 1 or delimiter in (UNIT_SEPARATOR, config.data.delimiter)):
                # A title can hold a column's name too, but the lines below do not follow it.
                fits = sample.heads_rows(at)
                options.append(((not fits, delimiter == " ", at, -len(cells)), sample, at))
                if fits:
                    break
            is_title = delimiter == " " and re.search("[A-Za-z]{3}", " ".join(cells))
            if listed and not is_title and sum(map(bool, cells)) >= enough:
                break  # This is a row, so what follows is no header.
    return min(options, key=lambda option: option[0])[1:] if options else None


def _names_all(file: File, config: Config, cells: Sequence[str]) -> bool:
    return any(cells) and not lacking(file, config, cells).difference(config.data.optional)


def _refuse_rows_above(file: File, sample: _Sample, header: int) -> None:
    """A title is dropped, so it must not look like a row."""
    for cells in sample.lines[:header]:
        filled = list(filter(None, cells))
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in filled)
        is_as_wide = len(cells) == len(sample.lines[header]) and len(filled) > 1
        is_terse = sample.delimiter != " " and not any(" " in cell for cell in filled)
        is_row = is_as_wide and (numbers or is_terse) and filled[0][0] != "#"
        if is_row or 0 < numbers == len(filled):
            raise BatchError(
                f"{file.name} has {sample.delimiter.join(cells)[:60]!r} above its header, and "
                "that looks like a row. Move it below the header; or, if it is part of a title, "
                "set skip_lines under [data] to the number of lines above the header."
            )


def _likeliest_header(needed: dict[str, str], samples: Sequence[_Sample]) -> tuple[_Sample, int]:
    """Returns the line to quote when none names every column."""
    wanted = set(map(plain_name, needed))

    def rank(option: tuple[_Sample, int]) -> tuple[int, bool, bool, int]:
        sample, at = option
        named = len(wanted.intersection(map(plain_name, sample.lines[at])))
        return named, sample.heads_rows(at), sample.delimiter != " ", -at

    places = range(min(len(samples[0].lines), MAX_TITLE_LINES + 1))
    return max(((r, at) for r in samples for at in places if any(r.lines[at])), key=rank)


def _choose_delimiter(
    file: File, config: Config, columns: Sequence[str], samples: Sequence[_Sample]
) -> _Sample:
    """Returns the sample with the right delimiter, for a file with no header."""
    if config.data.delimiter or len(columns) == 1 or len(samples) == 1:
        return samples[0 if config.data.delimiter else -1]
    # What stands inside cells is a delimiter only if nothing else is.
    inner = {" ", config.data.decimal, *(source.separator for source in sources_of(config))}
    fits = [(one.fit(len(columns), 0), one.delimiter not in inner) for one in samples[:-1]]
    ranks = [(fit >= 0.5, is_outer, fit) for fit, is_outer in fits]
    best = [one for one, rank in zip(samples, ranks, strict=False) if rank == max(ranks)]
    if len(best) > 1 and max(ranks)[0]:
        raise BatchError(
            f"{file.name}: both {best[0].delimiter!r} and {best[1].delimiter!r} split its lines "
            f"into {len(columns)} cells. Set delimiter under [data] to the right one."
        )
    return max(best, key=lambda sample: sum(map(len, sample.lines)))


def _title_lines(
    file: File, config: Config, columns: Sequence[str], sample: _Sample, lines: Sequence[str]
) -> int:
    """Counts the lines above the first row of a file with no header."""
    count = 0
    for at, cells in enumerate(sample.lines[:MAX_TITLE_LINES]):
        if re.fullmatch("sep=.", lines[at]):
            count = at + 1
        elif any(cells):
            is_words = not re.fullmatch(r"(?i)[\d.+-]*|true|false", cells[0])
            if len(columns) == 1 or any(cells[1:]) or not is_words:
                break
            if config.data.label and not re.fullmatch(r"\w*\d\w*", cells[0]):
                count = at + 1  # With no label and no id, it is no row.
            elif len(cells) == 1 and sample.delimiter == "\t" and not config.data.short_lines:
                raise BatchError(
                    f"{file.name} starts with {cells[0][:60]!r}, which could be a title or a row "
                    "with one cell. Under [data], set skip_lines for a title, or "
                    'short_lines = "pad" for a row.'
                )
            else:
                break
    return count if any(map(any, sample.lines[count:])) else 0
