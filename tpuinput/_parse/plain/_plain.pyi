"""The short cut in native/. Its header gives the rules."""

from collections.abc import Sequence

from tpuinput._batch._rows import ColumnTable

class PlainRules:
    def add_ids(self, column: int, limit: int, padding: int | None, max_length: int, /) -> None: ...
    def add_numbers(
        self, column: int, width: int, required: bool, least: float, most: float, /
    ) -> None: ...
    def parse(self, batch: object, places: Sequence[int], /) -> ColumnTable | None: ...
