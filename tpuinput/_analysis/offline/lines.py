"""A vocabulary file's new content, from its table's counts, ordered to balance the SparseCores."""

import warnings
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._analysis import unknown
from tpuinput._analysis.offline import _native
from tpuinput._analysis.offline.counting import Counted
from tpuinput._analysis.offline.repeats import Repeats
from tpuinput._analysis.words import count_of
from tpuinput._batch.id_batch import Array
from tpuinput._config.counts import counts_file, counts_path
from tpuinput._config.model import Config, sources_of
from tpuinput._config.vocabulary import Vocabulary, digest_of
from tpuinput._config.vocabulary_forms import refuse_other_forms
from tpuinput._parse.spelling import spelling_of
from tpuinput._parse.words import buckets_of, lines_of
from tpuinput._sources.layouts import buffers_of, matches
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import BatchError, SpecError

_WORDS_SHOWN = 8
_HASHED_AT_ONCE = 2**20
Figures: TypeAlias = "Mapping[str, float | Figures | None]"  # What is reported of a table.


class _Choice(NamedTuple):
    new: Array  # The words that get a line, commonest first.
    ids: Array  # Theirs, balanced.
    others: Array  # For every word: its old id, its bucket if it stays unknown, or -1.


def contents(
    config: Config,
    table: str,
    counted: Counted,
    shards: int,
    repeats: Repeats,
    new_rows: Counted | None,
) -> tuple[dict[str, bytes], Figures]:
    """Returns by path the vocabulary with its new lines, and its counts; and the figures.

    All input rows, `counted`, decide which values get a line. If the stored counts include some of
    those rows, `new_rows` has the others, and only they are added to the counts.
    """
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
    new, ids, figures = _order(old, counted, known, fits, shards)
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
    if new_rows is not None:
        ids, counted = ids[compute.index_in(new_rows.words, words).to_numpy()], new_rows
    uses = np.zeros(old.oov_buckets + old.size + len(new), np.int64)
    np.add.at(uses, ids[ids >= 0], counted.counts[ids >= 0, 0])
    if before := repeats.before:
        uses[: len(before.uses)] += before.uses
    lists_all = not before or before.lists_all_files
    stored = counts_file(digest_of(text), uses, repeats.files, lists_all_files=lists_all)
    # The vocabulary is replaced first, since `counts_to_extend` accepts counts that lag behind it.
    return {old.path: text, counts_path(old): stored}, figures


def _fit_lines(words: pa.Array) -> Array:
    data, offsets = buffers_of(words)
    stored = data[: offsets[-1]].tobytes()
    if stored.isascii() and not any(mark in stored for mark in b"\n\r\0"):
        return np.ones(len(words), bool)
    # The pattern of a string is UTF-8, in which a class matches no invalid byte.
    return matches(words.view(pa.large_string()), r"^[^\n\r\x00\x{feff}][^\n\r\x00]*$")


def _order(
    old: Vocabulary, counted: Counted, known: Array, fits: Array, shards: int
) -> tuple[pa.Array, Array, Figures]:
    """Returns the words to add after those of `old`, each word's id or -1, and the figures.

    `known` has each word's line in `old`, or -1; `fits` tells whether a line can hold it.
    """
    words, (uses, held_out) = counted.words, counted.counts.T
    ranked = _native.rank_words(*buffers_of(words), uses * ((known < 0) & fits), old.min_count)
    uses, held_out = np.ascontiguousarray(uses), np.ascontiguousarray(held_out)

    def try_out() -> Figures:
        """A vocabulary of the other rows shows what new data can expect."""
        rest = uses - held_out
        common = ranked[np.argsort(-rest[ranked], kind="stable")]
        common = common[: np.count_nonzero(rest[common] >= old.min_count)]
        return _figures(old, _choose(old, words, known, common, rest, shards), held_out, shards)

    trial = try_out()
    choice = _choose(old, words, known, ranked, uses, shards)
    lines = np.empty_like(choice.new)
    lines[choice.ids - old.oov_buckets - old.size] = choice.new
    sizes = {"size": old.size + len(lines), "added": len(lines), "ids": int(uses.sum())}
    figures = {"distinct": int(np.count_nonzero(uses)), **_figures(old, choice, uses, shards)}
    choice.others[choice.new] = choice.ids
    return (
        words.take(lines),
        choice.others,
        {
            **sizes,
            **figures,
            "oov_buckets": old.oov_buckets,
            "held_out": trial,
        },
    )


def _choose(
    old: Vocabulary, words: pa.Array, known: Array, ranked: Array, uses: Array, shards: int
) -> _Choice:
    new = ranked[: old.max_size and max(old.max_size - old.size, 0)]
    first = old.oov_buckets + old.size
    whole_number("The table's rows", first + len(new), minimum=0)
    others = np.where(known < 0, np.int32(min(old.oov_buckets, 1) - 1), known + old.oov_buckets)
    others[new] = -1
    unknown = np.flatnonzero((known < 0) & (others == 0)) if old.oov_buckets > 1 else new[:0]
    for start in range(0, len(unknown), _HASHED_AT_ONCE):
        part = unknown[start : start + _HASHED_AT_ONCE]
        others[part] = buckets_of(words.take(part), old.oov_buckets)
    loads = _loads(others, uses, shards).tolist()
    return _Choice(new, _native.balance_ids(uses[new], first, loads), others)


def _loads(ids: Array, uses: Array, shards: int) -> Array:
    if ids.min(initial=0) < 0:
        ids, uses = ids[used := ids >= 0], uses[used]
    places = ids % shards if shards & shards - 1 else ids & shards - 1
    return np.bincount(places, uses, shards).astype(np.int64)


def _figures(old: Vocabulary, choice: _Choice, uses: Array, shards: int) -> Figures:
    """The skew is the busiest SparseCore's ids over the mean."""
    added, others = uses[choice.new], _loads(choice.others, uses, shards)
    in_file = int(added.sum() + uses[choice.others >= old.oov_buckets].sum())

    def skew(ids: Array) -> float | None:
        loads = others + _loads(ids, added, shards)
        return float(loads.max() / loads.mean()) if loads.any() and shards > 1 else None

    return {
        "unknown_share": 1 - in_file / total if (total := int(uses.sum())) else None,
        "skew": skew(choice.ids),
        "skew_by_count": skew(np.arange(len(added), dtype=np.int32) + old.oov_buckets + old.size),
    }
