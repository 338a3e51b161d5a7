"""What `profile` counts of each feature. No tally grows with the rows."""

import contextlib
import dataclasses
from collections import Counter
from typing import Self

import numpy as np

from tpuinput._analysis.words import count_of
from tpuinput._batch.cleaning import clean, first_fault
from tpuinput._batch.id_batch import Array, IdBatch, width_of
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
_SAMPLED_IDS, _COUNTED_IDS, _COMMON_IDS_KEPT = 256, 2, 64
_ODD_ROWS, _WORDS_SHOWN = 2048, 8


class FeatureTally:
    """One feature's ids after cleaning, and those that its rules refuse."""

    def __init__(self, source: FeatureSource, shards: int, vocabulary: Vocabulary | None) -> None:
        self.vocabulary = vocabulary  # In prepared data, that of the raw rows.
        self.words: list[str] = []  # A few, as the cells have them.
        # The ids of each owner, but for rotation. Only a table that could be replicated has them.
        is_small = table_bytes(source.spec.table) <= MOST_REPLICATED_BYTES
        self.loads = np.zeros(shards * is_small, np.int64)
        self._source, spec, self.table = source, source.spec, source.spec.table.name
        self._lenient = dataclasses.replace(
            spec,
            on_invalid=spec.on_invalid.replace("error", "drop"),
            truncate=spec.truncate.replace("error", "keep_first" if spec.max_length else "error"),
        )
        self.counts: Counter[str] = Counter()  # Of ids by kind, such as "unknown".
        self._least: dict[str, int] = {}
        self.most: dict[str, int] = {}
        self._lengths = np.zeros(len(_LENGTH_BINS), np.int64)
        self._common: Counter[int] = Counter()
        self._odd_words: Counter[str] = Counter()
        self.examples: dict[str, str] = {}  # The first bad cell of each kind.

    def add(self, chunk: Chunk, raw: IdBatch) -> IdBatch:
        """Returns the ids after cleaning, with none that is refused."""
        path, spec = self._source.path, self._source.spec
        ids, invalid, truncated, _ = clean(path, self._lenient, raw)
        unreadable, example = chunk.unreadable.get(path, (0, ""))
        self.counts.update(invalid=invalid, truncated=truncated, unreadable=unreadable)
        self.counts["ids"] += len(ids.values)
        for name in self._source.columns if self._source.reads_words else ():
            with contextlib.suppress(Fault):  # Parsing has dealt with it.
                self._look_at(words_in(chunk.columns[name][:_ODD_ROWS], chunk.data, self._source))
        self._odd_words = Counter(dict(self._odd_words.most_common(_COMMON_IDS_KEPT)))
        if vocabulary := self.vocabulary:
            buckets = vocabulary.oov_buckets
            known = int(np.count_nonzero(ids.values >= buckets))
            self.counts.update(known=known, unknown=len(ids.values) - known if buckets else invalid)
            self.counts["line 1"] += int(np.count_nonzero(ids.values == buckets))
        if (width := width_of(ids)) < 0:
            by_length = np.bincount(np.diff(ids.offsets))
        else:
            by_length = np.bincount([width]) * len(ids)
        lengths = np.flatnonzero(by_length)
        bins = np.searchsorted(_BIN_STARTS, lengths, side="right") - 1
        np.add.at(self._lengths, bins, by_length[lengths])
        self._widen("length", lengths)
        self._widen("id", ids.values)
        # An id that matters is among the commonest of a sample of nearly every chunk.
        sample = ids.values[:: len(ids.values) // _SAMPLED_IDS | 1]
        values, counts = np.unique(sample, return_counts=True)
        for value in values[np.argsort(-counts, kind="stable")[:_COUNTED_IDS]].tolist():
            self._common[value] += int(np.count_nonzero(ids.values == value))
        if len(self._common) > 2 * _COMMON_IDS_KEPT:
            self._common = Counter(dict(self._common.most_common(_COMMON_IDS_KEPT)))
        if shards := len(self.loads):
            self.loads += np.bincount(ids.values & shards - 1, minlength=shards)

        if unreadable:
            self.examples.setdefault("unreadable", example)
        uncut = dataclasses.replace(spec, max_length=None, sequence=False, truncate="error")
        if invalid and spec.on_invalid == "error":
            padding = spec.padding_id
            self._widen("raw", raw.values if padding is None else raw.values[raw.values != padding])
            self._note("invalid", chunk, raw, uncut)
        if truncated and spec.truncate == "error":
            uncut = dataclasses.replace(uncut, on_invalid=self._lenient.on_invalid)
            self._widen("raw length", np.diff(clean(path, uncut, raw).ids.offsets))
            strict_length = dataclasses.replace(spec, on_invalid=uncut.on_invalid)
            self._note("truncated", chunk, raw, strict_length)
        return ids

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
            self._widen(key, np.array([least, later.most[key]], object))
        self.examples = later.examples | self.examples

    def _widen(self, key: str, values: Array) -> None:
        if len(values):
            least, most = int(values.min()), int(values.max())
            self._least[key] = min(least, self._least.get(key, least))
            self.most[key] = max(most, self.most.get(key, most))

    def _note(self, kind: str, chunk: Chunk, raw: IdBatch, spec: FeatureSpec) -> None:
        if kind not in self.examples:
            error = first_fault(spec, raw)
            assert error is not None
            self.examples[kind] = chunk.place(error.row, self._source.columns)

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
