"""What `profile` counts of each feature. No tally grows with the rows."""

import contextlib
import dataclasses
from bisect import bisect_right
from collections import Counter
from typing import NamedTuple, Self

import numpy as np

import tpuinput._analysis._counters as _counters
from tpuinput._analysis.words import count_of
from tpuinput._batch.cleaning import clean, first_fault, lenient
from tpuinput._batch.id_batch import Array, IdBatch, held_by, holding, trimmed
from tpuinput._config.columns import columns_behind
from tpuinput._config.model import FeatureSource
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import is_present
from tpuinput._parse.words import Words, words_in
from tpuinput._plan.memory import table_bytes
from tpuinput._sources.layouts import matches
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.rules import MISSING_WORD, Fault
from tpuinput._spec.specs import FeatureSpec

_LENGTH_BINS = ("0", "1", "2-3", "4-7", "8-15", "16-31", "32-63", "64-127", "128+")
_BIN_STARTS = (0, 1, 2, 4, 8, 16, 32, 64, 128)
MOST_REPLICATED_BYTES = 32 * 2**20  # A core. Each step sums the copies' gradients over all cores.
_COMMON_IDS_KEPT = 64
_ODD_ROWS, _WORDS_SHOWN = 2048, 8


class _Summary(NamedTuple):
    """Some rows of int32 ids, and what one pass over them finds."""

    ids: IdBatch
    rows_by_length: dict[int, int]
    least: int
    most: int
    # An id that matters is among the commonest of a sample of nearly every chunk.
    common: list[tuple[int, int]]  # Those ids, each with its count in all these rows.


def _summary_of(ids: IdBatch) -> _Summary:
    """The values must fit int32."""
    values, weights, offsets, width, rows = held_by(trimmed(ids))
    values = np.require(values, np.int32, ("C", "A"))
    if width >= 0 or offsets is None:
        by_length = {width: rows} if rows else {}
    else:
        offsets = np.require(offsets, np.int64, ("C", "A"))
        counts = np.bincount(np.diff(offsets))
        lengths = np.flatnonzero(counts)
        by_length = dict(zip(lengths.tolist(), counts[lengths].tolist(), strict=True))
    ids = holding((values, weights, offsets, width, rows))
    return _Summary(ids, by_length, *_counters.summarize(values))


def _summary_if_clean(spec: FeatureSpec, raw: IdBatch) -> _Summary | None:
    """Returns None unless it is cheap to see that cleaning would change nothing."""
    values, size = raw.values, spec.table.vocabulary_size
    if raw.weights is not None or spec.padding_id is not None:
        return None
    if values.dtype != np.int32 and not (
        values.dtype == np.int64 and values.view(np.uint64).max(initial=0) < size
    ):
        return None
    found = _summary_of(raw)
    too_long = spec.max_length and max(found.rows_by_length, default=0) > spec.max_length
    return None if too_long or found.least < 0 or found.most >= size else found


class FeatureTally:
    """One feature's ids after cleaning, and those that its rules refuse."""

    def __init__(self, source: FeatureSource, shards: int, vocabulary: Vocabulary | None) -> None:
        self.vocabulary = vocabulary  # In prepared data, that of the raw rows.
        self.words: list[str] = []  # A few, as the cells have them.
        # The ids of each owner, but for rotation. Only a table that could be replicated has them.
        is_small = table_bytes(source.spec.table) <= MOST_REPLICATED_BYTES
        self.loads = np.zeros(shards * is_small, np.int64)
        self._source, spec, self.table = source, source.spec, source.spec.table.name
        self._lenient = lenient(spec)
        self._uncut = dataclasses.replace(spec, max_length=None, sequence=False, truncate="error")
        self.counts: Counter[str] = Counter()  # Of ids by kind, such as "unknown".
        self._least: dict[str, int] = {}
        self.most: dict[str, int] = {}
        self._lengths = np.zeros(len(_LENGTH_BINS), np.int64)
        self._common: Counter[int] = Counter()
        self._odd_words: Counter[str] = Counter()
        self.examples: dict[str, str] = {}  # The first bad cell of each kind.

    def add(self, chunk: Chunk | None, raw: IdBatch) -> IdBatch:
        """Returns the ids after cleaning, with none that is refused.

        Rows with histories come with no chunk, and their cells have been checked.
        """
        path, spec = self._source.path, self._source.spec
        invalid = truncated = gaps = 0
        if self._source.history and raw.weights is not None:  # No limit depends on a weight.
            gaps = int(np.count_nonzero((raw.weights == 0) & (raw.values == 0))) * spec.sequence
            raw = holding((raw.values, None, *held_by(raw)[2:]))
        if not (summary := _summary_if_clean(spec, raw)):
            cleaned, invalid, truncated, _ = clean(path, self._lenient, raw)
            summary = _summary_of(cleaned)
        ids = summary.ids
        self._count(summary)
        unreadable, example = (chunk.unreadable if chunk else {}).get(path, (0, ""))
        if invalid or truncated or unreadable:
            self.counts.update(invalid=invalid, truncated=truncated, unreadable=unreadable)
        if chunk and self._source.reads_words:
            for name in self._source.columns:
                with contextlib.suppress(Fault):  # Parsing has dealt with it.
                    cells = chunk.cells(name)[:_ODD_ROWS]
                    self._look_at(words_in(cells, chunk.data, self._source))
            self._odd_words = Counter(dict(self._odd_words.most_common(_COMMON_IDS_KEPT)))
        if vocabulary := self.vocabulary:
            buckets = vocabulary.oov_buckets
            unknown = int(np.count_nonzero(ids.values < buckets)) - gaps if buckets else 0
            known = len(ids.values) - gaps - unknown
            self.counts.update(known=known, unknown=unknown if buckets else invalid)
            self.counts["line 1"] += int(np.count_nonzero(ids.values == buckets))

        if unreadable:
            self.examples.setdefault("unreadable", example)
        if invalid and spec.on_invalid == "error":
            padding = spec.padding_id
            self._widen("raw", raw.values if padding is None else raw.values[raw.values != padding])
            self._note("invalid", chunk, raw, self._uncut)
        if truncated and spec.truncate == "error":
            uncut = dataclasses.replace(self._uncut, on_invalid=self._lenient.on_invalid)
            self._widen("raw length", np.diff(clean(path, uncut, raw).ids.offsets))
            strict_length = dataclasses.replace(spec, on_invalid=uncut.on_invalid)
            self._note("truncated", chunk, raw, strict_length)
        return ids

    def _count(self, summary: _Summary) -> None:
        values = summary.ids.values
        self.counts["ids"] += len(values)
        for length, rows in summary.rows_by_length.items():
            self._lengths[bisect_right(_BIN_STARTS, length) - 1] += rows
        if lengths := summary.rows_by_length:
            self._widen_to("length", min(lengths), max(lengths))
        if len(values):
            self._widen_to("id", summary.least, summary.most)
        for value, count in summary.common:
            self._common[value] += count
        if len(self._common) > 2 * _COMMON_IDS_KEPT:
            self._common = Counter(dict(self._common.most_common(_COMMON_IDS_KEPT)))
        if len(self.loads):
            _counters.add_owner_loads(values, self.loads)

    def _look_at(self, words: Words) -> None:
        """Counts the words that look like a null, or have spaces at an end."""
        places = words.rows.values
        places = places[(places >= 0) & is_present(words.rows)]
        counts = np.bincount(places, minlength=len(words.plain))
        odd = matches(words.plain, rf"(?s)^({MISSING_WORD}|\s.*|.*\s)$")

        def text(place: int) -> str:
            return str(words.plain[int(place)].as_py().decode(errors="replace"))

        for place in np.flatnonzero(odd & (counts > 0))[:_COMMON_IDS_KEPT]:
            self._odd_words[text(place)] += int(counts[place])
        self.words = self.words or list(map(text, np.flatnonzero(counts)[:_WORDS_SHOWN]))

    def merge(self, later: Self) -> None:
        self.counts.update(later.counts)
        self._common.update(later._common)
        self._odd_words.update(later._odd_words)
        self.loads += later.loads
        self.words = self.words or later.words
        self._lengths += later._lengths
        for key, least in later._least.items():
            self._widen_to(key, least, later.most[key])
        self.examples = later.examples | self.examples

    def _widen(self, key: str, values: Array) -> None:
        if len(values):
            self._widen_to(key, int(values.min()), int(values.max()))

    def _widen_to(self, key: str, least: int, most: int) -> None:
        self._least[key] = min(least, self._least.get(key, least))
        self.most[key] = max(most, self.most.get(key, most))

    def _note(self, kind: str, chunk: Chunk | None, raw: IdBatch, spec: FeatureSpec) -> None:
        if kind not in self.examples:
            error = first_fault(spec, raw)
            assert error is not None
            self.examples[kind] = (
                chunk.place(error.row, columns_behind(chunk.config, self._source))
                if chunk
                else "a row's history"
            )

    def problems(self) -> list[str]:
        """Words each kind of bad id, with its count, its first example and the way out."""
        spec, found = self._source.spec, []
        for kind, example in self.examples.items():
            count = count_of(self.counts[kind], "id")
            if kind == "unreadable":
                text = f"{count} cannot be read. The first: {example}"
            elif kind == "truncated":
                text = (
                    f"{count} past max_length={spec.max_length}. The first: {example}. The longest "
                    f'row has {self.most["raw length"]}; or set truncate="keep_first" or '
                    '"keep_last".'
                )
            else:
                least, most = self._least["raw"], self.most["raw"]
                ways = [f"If {least} marks padding, set padding_id={least}"] if least < 0 else []
                if most >= INT32_MAX:
                    ways.append(f'No table can hold id {most}. Set parse = "hash"')
                elif most >= spec.table.vocabulary_size:
                    ways.append(f"The table needs at least {most + 1} rows")
                text = (
                    f'{count} outside table "{spec.table.name}" (vocabulary_size='
                    f"{spec.table.vocabulary_size}). The first: {example}. {'. '.join(ways)}; or "
                    'set on_invalid="drop" or "mod".'
                )
            found.append(f'feature "{self._source.path}": {text}')
        return found

    def result(self) -> dict[str, str | float | dict[str, int] | None]:
        counts, rows = self.counts, int(self._lengths.sum())
        wrapped = counts["invalid"] if self._source.spec.on_invalid == "mod" else 0
        read = counts["ids"] + counts["invalid"] - wrapped
        unknown = {"unknown_share": counts["unknown"] / max(read, 1)}
        top_id, top_count = next(iter(self._common.most_common(1)), (None, 0))
        return {
            "table": self.table,
            "ids": counts["ids"],
            "empty_rows": int(self._lengths[0]),
            "min_id": self._least.get("id"),
            "max_id": self.most.get("id"),
            "min_length": self._least["length"],
            "mean_length": counts["ids"] / rows,
            "max_length": self.most["length"],
            "rows_by_length": dict(zip(_LENGTH_BINS, self._lengths.tolist(), strict=True)),
            "invalid_ids": counts["invalid"] - wrapped + counts["unreadable"],
            "wrapped_ids": wrapped,
            "truncated_ids": counts["truncated"],
            **(unknown if self._source.vocabulary else {}),
            "odd_words": dict(self._odd_words.most_common(8)),
            "commonest_id": top_id,
            "commonest_id_count": top_count,
        }
