"""The table in words/. Its header gives the rules."""

from tpuinput._batch.id_batch import Array

class WordTable:
    def add(self, data: Array, offsets: Array, /) -> Array: ...
    def find(self, data: Array, offsets: Array, /) -> Array: ...
