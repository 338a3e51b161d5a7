"""What `profile` counts of each feature. No tally grows with the rows."""

import contextlib
import dataclasses
from collections import Counter
from itertools import pairwise
from typing import Any, Self

import numpy as np
from pyarrow import compute

from tpuinput._analysis.replication import MOST_BYTES
from tpuinput._analysis.words import count_of
from tpuinput._batch.cleaning import clean, first_fault
from tpuinput._batch.id_batch import Array, IdBatch, width_of
from tpuinput._config.model import FeatureSource
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.words import Words, words_in
from tpuinput._plan.memory import table_bytes
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.rules import MISSING_WORD, Fault

LENGTH_BINS = (0, 1, 2, 4, 8, 16, 32, 64, 128)  # Each runs up to the next.
_SAMPLED_IDS, _COUNTED_IDS, _COMMON_IDS_KEPT = 256, 2, 64
_ODD_ROWS, _WORDS_SHOWN = 2048, 8


class FeatureTally:
    """One feature's ids after cleaning, and those that its rules refuse."""

    def __init__(self, source: FeatureSource, shards: int, vocabulary: Vocabulary | None) -> None:
        self.vocabulary = vocabulary  # In prepared data, that of the raw rows.
        self.words: list[str] = []  # A few, as the cells have them.
        # The ids of each owner, but for rotation. Only a table that could be replicated has them.
        self.loads = np.zeros(shards * (table_bytes(source.spec.table) <= MOST_BYTES), np.int64)
        self._source, spec = source, source.spec
        self._lenient = dataclasses.replace(
            spec,
            on_invalid=spec.on_invalid.replace("error", "drop"),
            truncate=spec.truncate.replace("error", "keep_first" if spec.max_length else "error"),
        )
        self._counts: Counter[str] = Counter()
        self._least: dict[str, int] = {}
        self._most: dict[str, int] = {}
        self._lengths = np.zeros(len(LENGTH_BINS), np.int64)
        self._common: Counter[int] = Counter()
        self._odd_words: Counter[str] = Counter()
        self.examples: dict[str, str] = {}  # The first bad cell of each kind.

    def add(self, chunk: Chunk, raw: IdBatch) -> IdBatch:
        """Returns the ids after cleaning, with none that is refused."""
        path, spec = self._source.path, self._source.spec
        ids, invalid, truncated, _ = clean(path, self._lenient, raw)
        unreadable, example = chunk.unreadable.get(path, (0, ""))
        self._counts.update(
            ids=len(ids.values), invalid=invalid, truncated=truncated, unreadable=unreadable
        )
        for name in self._source.columns if self._source.reads_words else ():
            with contextlib.suppress(Fault):  # Parsing has dealt with it.
                self._look_at(words_in(chunk.columns[name][:_ODD_ROWS], chunk.data, self._source))
        self._odd_words = Counter(dict(self._odd_words.most_common(_COMMON_IDS_KEPT)))
        if vocabulary := self.vocabulary:
            buckets = vocabulary.oov_buckets
            self._counts["unknown"] += (
                int(np.count_nonzero(ids.values < buckets)) if buckets else invalid
            )
            self._counts["known"] += int(np.count_nonzero(ids.values >= buckets))
            self._counts["line 1"] += int(np.count_nonzero(ids.values == buckets))
        width = width_of(ids)
        by_length = (
            np.bincount(np.diff(ids.offsets)) if width < 0 else np.bincount([width]) * len(ids)
        )
        lengths = np.flatnonzero(by_length)
        np.add.at(
            self._lengths,
            np.searchsorted(LENGTH_BINS, lengths, side="right") - 1,
            by_length[lengths],
        )
        self._widen("length", lengths)
        self._widen("id", ids.values)
        # An id that matters is among the commonest of a sample of nearly every chunk.
        values, counts = np.unique(
            ids.values[:: len(ids.values) // _SAMPLED_IDS | 1], return_counts=True
        )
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
            self._note(
                "truncated", chunk, raw, dataclasses.replace(spec, on_invalid=uncut.on_invalid)
            )
        return ids

    def uses(self, key: str) -> int:
        """Counts the values that are "known", "unknown" or "line 1" in the vocabulary."""
        return self._counts[key]

    def _look_at(self, words: Words) -> None:
        """Counts the words that look like a null, or have spaces at an end."""
        places, marks = words.rows.values, words.rows.weights
        counts = np.bincount(
            places[(places >= 0) & (marks is None or marks > 0)], minlength=len(words.plain)
        )
        odd = compute.match_substring_regex(
            words.plain, rf"(?s)^({MISSING_WORD}|\s.*|.*\s)$"
        ).to_numpy(False)

        def text(place: int) -> str:
            return str(words.plain[int(place)].as_py().decode(errors="replace"))

        self._odd_words.update(
            {
                text(place): int(counts[place])
                for place in np.flatnonzero(odd & (counts > 0))[:_COMMON_IDS_KEPT]
            }
        )
        self.words = self.words or list(map(text, np.flatnonzero(counts)[:_WORDS_SHOWN]))

    def merge(self, later: Self) -> None:
        self._counts.update(later._counts)
        self._common.update(later._common)
        self._odd_words.update(later._odd_words)
        self.loads += later.loads
        self.words = self.words or later.words
        self._lengths += later._lengths
        for key, least in later._least.items():
            self._widen(key, np.array([least, later._most[key]], object))
        self.examples = later.examples | self.examples

    def _widen(self, key: str, values: Array) -> None:
        if len(values):
            least, most = int(values.min()), int(values.max())
            self._least[key] = min(least, self._least.get(key, least))
            self._most[key] = max(most, self._most.get(key, most))

    def _note(self, kind: str, chunk: Chunk, raw: IdBatch, spec: Any) -> None:
        if kind not in self.examples:
            error = first_fault(spec, raw)
            assert error is not None
            self.examples[kind] = chunk.place(error.row, self._source.columns)

    def problems(self) -> list[str]:
        """Words each kind of bad id, with its count, its first example and the way out."""
        spec, found = self._source.spec, []
        for kind, example in self.examples.items():
            count = count_of(self._counts[kind], "id")
            if kind == "unreadable":
                text = f"{count} cannot be read. The first: {example}"
            elif kind == "truncated":
                text = (
                    f"{count} past max_length={spec.max_length}. The first: {example}. The longest "
                    f'row has {self._most["raw length"]}; or set truncate="keep_first" or '
                    '"keep_last".'
                )
            else:
                least, most = self._least["raw"], self._most["raw"]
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

    def result(self) -> dict[str, Any]:
        counts, rows = self._counts, int(self._lengths.sum())
        wrapped = counts["invalid"] if self._source.spec.on_invalid == "mod" else 0
        read = counts["ids"] + counts["invalid"] - wrapped
        top_id, top_count = next(iter(self._common.most_common(1)), (None, 0))
        return {
            "table": self._source.spec.table.name,
            "ids": counts["ids"],
            "empty_rows": int(self._lengths[0]),
            "min_id": self._least.get("id"),
            "max_id": self._most.get("id"),
            "min_length": self._least["length"],
            "mean_length": counts["ids"] / rows,
            "max_length": self._most["length"],
            "rows_by_length": dict(zip(_bin_names(), self._lengths.tolist(), strict=True)),
            "invalid_ids": counts["invalid"] - wrapped + counts["unreadable"],
            "wrapped_ids": wrapped,
            "truncated_ids": counts["truncated"],
            **(
                {"unknown_share": counts["unknown"] / max(read, 1)}
                if self._source.vocabulary
                else {}
            ),
            "odd_words": dict(self._odd_words.most_common(8)),
            "commonest_id": top_id,
            "commonest_id_count": top_count,
        }


def _bin_names() -> list[str]:
    pairs = pairwise(LENGTH_BINS)
    names = [str(low) if high == low + 1 else f"{low}-{high - 1}" for low, high in pairs]
    return [*names, f"{LENGTH_BINS[-1]}+"]
