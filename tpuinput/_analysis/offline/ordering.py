"""From a table's counts to its vocabulary, in an order that balances the SparseCores."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tpuinput._analysis.offline import _native
from tpuinput._analysis.offline.counting import Counted
from tpuinput._batch.id_batch import Array
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._parse.words import buckets_of
from tpuinput._sources.layouts import buffers_of
from tpuinput._spec.checks import whole_number

_HASHED_AT_ONCE = 2**20
Figures: TypeAlias = "Mapping[str, float | Figures | None]"  # What is reported of a table.


class _Choice(NamedTuple):
    new: Array  # The words that get a line, commonest first.
    ids: Array  # Theirs, balanced.
    others: Array  # For every word: its old id, its bucket if it stays unknown, or -1.


def order(
    old: Vocabulary, counted: Counted, known: Array, fits: Array, shards: int
) -> tuple[pa.Array, Figures]:
    """Returns the words to add after those of `old`, and the figures to report.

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
    return words.take(lines), {
        **sizes,
        **figures,
        "oov_buckets": old.oov_buckets,
        "held_out": trial,
    }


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
