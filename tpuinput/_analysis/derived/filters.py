"""Finds the values of a history's `where` that no row has, which are probably misspelled."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from pyarrow import compute

from tpuinput._analysis.words import count_of
from tpuinput._config.model import History
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.histories.events import listed_in
from tpuinput._parse.joins.keys import keys_in
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import BatchError

_SHOWN = 8


def where_advice(histories: Iterable[History], chunks: Iterable[Chunk]) -> list[str]:
    """Reads chunks only until every listed value has been seen."""
    unseen = [(x.name, k, value) for x in histories for k in x.where for value in x.where[k]]
    words, rows = {column: Counter[str]() for _, column, _ in unseen}, 0
    for chunk in chunks if unseen else ():
        with suppress(BatchError):  # The run reports it.
            unseen = [one for one in unseen if not _has(chunk, *one[1:])]
            if not unseen:
                break
            rows += len(chunk.loaded)
            for column in {column for _, column, _ in unseen}:
                found = compute.unique(chunk.read(column, keys_in, column).words())[:_SHOWN]
                words[column].update(x.decode(errors="replace")[:40] for x in found.to_pylist())
    return [
        f'[histories.{history}]: where lists {value!r} for column "{column}", but none of the '
        f"{count_of(rows, 'row')} sampled has that value, so it adds no event to any history. "
        f"Check its spelling. The rows have {quoted(sorted(words[column]), most=_SHOWN) or 'none'}."
        for history, column, value in unseen
        if rows
    ]


def _has(chunk: Chunk, column: str, value: object) -> bool:
    return bool(chunk.read_rows(column, listed_in, column, (value,)).values.any())
