"""Counts the rows whose key a side table lacks."""

from typing import Any, Self

import numpy as np

from tpuinput._analysis.words import percent
from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import used_joins
from tpuinput._config.model import Config
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.joins.joined import JoinedChunk

_NOTABLE_SHARE = 0.1


class JoinTally:
    """For each join, the rows with no match. It pickles."""

    def __init__(self, config: Config) -> None:
        self._rows, self._unmatched = 0, {join.name: 0 for join in used_joins(config)}
        self._examples: dict[str, tuple[str, str]] = {}  # Such a row, and a key of the side table.

    def add(self, chunk: Chunk, is_good: Array) -> None:
        """`is_good` marks the rows that count, among those that the chunk has loaded."""
        if not isinstance(chunk, JoinedChunk) or not is_good.any():
            return
        self._rows += int(np.count_nonzero(is_good))
        for join in used_joins(chunk.config):
            table, rows = chunk.matches(join)
            unmatched = (rows < 0) & is_good
            self._unmatched[join.name] += int(np.count_nonzero(unmatched))
            if self._unmatched[join.name] and join.name not in self._examples:
                row = chunk.place(int(unmatched.argmax()), join.keys)
                self._examples[join.name] = row, table.key_place(0)

    def merge(self, later: Self) -> None:
        self._rows += later._rows
        self._unmatched = {name: n + later._unmatched[name] for name, n in self._unmatched.items()}
        self._examples = later._examples | self._examples

    def results(self) -> dict[str, dict[str, Any]]:
        return {
            name: {
                "unmatched_rows": count,
                "unmatched_share": count / max(self._rows, 1),
                "first_unmatched": self._examples[name][0] if count else None,
            }
            for name, count in self._unmatched.items()
        }

    def advice(self, rows: str = "the rows") -> list[str]:
        return [
            f"{percent(share)} of {rows} have no match in [joins.{name}], so its columns are empty "
            f"there. The first: {row}. Keys must be spelled alike; compare the side table's first "
            f"key, {key}."
            for name, (row, key) in self._examples.items()
            if (share := self._unmatched[name] / self._rows) >= _NOTABLE_SHARE
        ]
