"""Finds the config's columns among a file's names."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from tpuinput._config.model import Config, needed_columns, position_in
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File

SECOND_HEADER = "this is a second header, as when files are joined. Pass the files separately."
# As RecBole, Pig and others write them in a header.
TYPE_NAME = (
    r"(?:(?:token|float)(?:_seq)?|u?int\d*|float\d\d|integer|bigint|long|double|str|string|text"
    r"|varchar|chararray|bool|boolean|object|category)"
)


@lru_cache(2**12)
def plain_name(name: str) -> str:
    """Drops what people vary in a header: case, spaces, a leading comment mark and a type."""
    name = re.sub(r"(?<=\d)[\s_-]+(?=\d)", "\0", unicodedata.normalize("NFKC", name).casefold())
    return re.sub(rf"^#|(?<=.):\s*{TYPE_NAME}\s*$|[\s_\-\ufeff\u200b]", "", name)


def partitions_of(file: File) -> dict[str, str | None]:
    return {plain_name(key): value for key, value in file.partitions.items()}


def lacking(file: File, config: Config, names: Iterable[str]) -> set[str]:
    """Returns the config's columns that neither these names nor the file's folders give."""
    known = {*map(plain_name, names), *partitions_of(file)}
    each = ((name, position_in(name)[0]) for name in needed_columns(config))
    return {forms[0] for forms in each if known.isdisjoint(map(plain_name, forms))}


def find_columns(
    file: File, config: Config, names: Sequence[str], hint: str = ""
) -> dict[str, int]:
    """Returns the place among `names` of each needed column. An exact name beats a near one.

    For a position such as `X[0]` it gives `X`. A column that is optional, or that only the file's
    folders name, is left out.
    """
    needed, alike, found = needed_columns(config), dict[str, list[int]](), dict[str, int]()
    optional = config.data.optional
    for place, name in enumerate(names):
        alike.setdefault(plain_name(name), []).append(place)
    for wanted, user in needed.items():
        name = wanted if plain_name(wanted) in alike else position_in(wanted)[0]
        places = alike.get(plain_name(name), [])
        exact = [place for place in places if names[place].strip() == name]
        places = exact or [place for place in places if names[place].strip() not in needed]
        if not places and (plain_name(name) in partitions_of(file) or wanted in optional):
            continue
        if not places:
            near = difflib.get_close_matches(plain_name(name), alike, n=3, cutoff=0.5)
            listed = [names[alike[key][0]] for key in near] or names
            others = len(lacking(file, config, names) - {wanted, *optional})
            empty = f'If its cells are all empty here, set optional = ["{wanted}"] under [data].'
            empty *= wanted not in (*config.data.labels, config.data.sample_weight)
            raise BatchError(
                f'{file.name} has no column "{wanted}", for {user}'
                f"{f', and lacks {others} more' if others else ''}. "
                f"{'The nearest names are' if near else 'It has'} "
                f"{quoted(one[:40] for one in listed) or 'none'}. {file.if_stray or hint or empty}"
            )
        if len(places) > 1:
            raise BatchError(
                f'{file.name} has {len(places)} columns that could be "{name}": numbers '
                f"{', '.join(str(place + 1) for place in places[:8])}. Rename one; or, for a text "
                "file, name the columns yourself with columns and skip_lines under [data]."
            )
        found[name] = places[0]
    return found


def stored_names(file: File, config: Config, names: Sequence[str]) -> dict[str, str]:
    """Returns the file's name for each column that `find_columns` finds."""
    return {name: names[place] for name, place in find_columns(file, config, names).items()}


def refuse_respelling(place: str, number: int, absent: str, present: Iterable[str]) -> None:
    """Where each row names its own columns, one that seems absent may be spelled another way."""
    for name in present:
        if plain_name(name) == plain_name(absent):
            found = f'{place} {number} has "{name}" in place of "{absent}"'
            raise BatchError(f"{found}. Spell it one way in the whole file.", row=number)
