"""A vocabulary file's new content, from its table's counts."""

import warnings

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._analysis import unknown
from tpuinput._analysis.offline.counting import Counted
from tpuinput._analysis.offline.ordering import Figures, order
from tpuinput._analysis.words import count_of
from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config, sources_of
from tpuinput._config.vocabulary_forms import refuse_other_forms
from tpuinput._parse.spelling import spelling_of
from tpuinput._parse.words import lines_of
from tpuinput._sources.layouts import buffers_of, matches
from tpuinput._spec.errors import BatchError, SpecError

_WORDS_SHOWN = 8


def contents(config: Config, table: str, counted: Counted, shards: int) -> tuple[bytes, Figures]:
    """Returns the old lines and those to add, and the figures to report."""
    source = next(s for s in sources_of(config) if s.vocabulary and s.spec.table.name == table)
    old = config.vocabularies[table]
    words, used = counted.words, counted.counts[:, 0] > 0
    known = np.full(len(words), -1, np.int32)
    if old.size:
        known = lines_of(old, spelling_of(source, config.data), words, words)
        shown = [x.decode(errors="replace") for x in words.filter(used)[:_WORDS_SHOWN].to_pylist()]
        # Adding the values below lines of another form would leave those as dead rows.
        if known[used].max(initial=-1) < 0 and unknown.twin_lines(old, shown):
            raise BatchError(unknown.all_unknown(table, old, shown))
    fits = _fit_lines(words)
    if len(odd := np.flatnonzero(~fits & used)):
        warnings.warn(
            f'table "{table}": {count_of(len(odd), "value")} left out as unknown, such as '
            f"{words[int(odd[0])].as_py()[:80]!r}. A line of UTF-8 cannot hold a line break, a "
            "zero byte, a byte-order mark, or bytes that are not text.",
            stacklevel=1,
        )
    new, figures = order(old, counted, known, fits, shards)
    end, nothing = (pa.scalar(text, words.type) for text in (b"\n", b""))
    data, offsets = buffers_of(compute.binary_join_element_wise(new, end, nothing))
    text = (old.lines() if old.size else b"") + data[: offsets[-1]].tobytes()
    try:
        if not old.verbatim:
            refuse_other_forms(old.name, text)
    except SpecError:
        first = text[:60].splitlines()[0].decode(errors="ignore")
        raise SpecError(
            f'table "{table}": its values, such as {first!r}, look like '
            "another form of vocabulary. Set verbatim = true for the table, and run this again."
        ) from None
    return text, figures


def _fit_lines(words: pa.Array) -> Array:
    data, offsets = buffers_of(words)
    stored = data[: offsets[-1]].tobytes()
    if stored.isascii() and not any(mark in stored for mark in b"\n\r\0"):
        return np.ones(len(words), bool)
    # The pattern of a string is UTF-8, in which a class matches no invalid byte.
    return matches(words.view(pa.large_string()), r"^[^\n\r\x00\x{feff}][^\n\r\x00]*$")
