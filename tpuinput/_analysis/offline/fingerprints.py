"""Recognises an input file that an earlier run has read, under any name.

A fingerprint takes four samples of 64 KiB, so it is cheap even in a bucket. Of a table in memory it
takes a few dozen rows. `checksum_of` reads everything, and so also finds an edit between samples.
"""

import json
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tpuinput._config.columns import needed_columns
from tpuinput._config.model import Config
from tpuinput._sources import _decoders
from tpuinput._sources.layouts import plain
from tpuinput._sources.memory import HeldTable
from tpuinput._sources.names import partitions_of, plain_name
from tpuinput._storage.files import File

_SAMPLE_BYTES, _SAMPLES, _TABLE_ROWS = 2**16, 4, 2**16  # Stored digests depend on them.
_PIECE_BYTES = 2**22
_ENDINGS = re.compile(r"(\.(csv|tsv|txt|jsonl?|parquet|arrow|tfrecords?))?(\.(gz|zst|bz2))?$")


class Fingerprint(NamedTuple):
    """It is equal for a file and its copy, wherever they are."""

    size: int
    head: int  # A digest of its first bytes.
    digest: int  # Of some bytes from all over it.
    folders: str  # The values of the columns that its folders give to the config.

    def text(self) -> str:
        return f"{self.size} {self.head:08x} {self.digest:08x} {self.folders}".rstrip()

    @classmethod
    def of_text(cls, text: str) -> "Fingerprint":
        size, head, digest, *folders = text.split(" ", 3)
        return cls(int(size), int(head, 16), int(digest, 16), "".join(folders))


class Relation(Enum):
    """How a file relates to one that was read before."""

    SAME = auto()  # It has that file's fingerprint.
    GROWN = auto()  # It starts with that file's bytes.
    REWRITTEN = auto()  # It has that file's path and other bytes.
    CONVERTED = auto()  # Its path differs only in the ending, as after compression.


def fingerprint_of(config: Config, file: File) -> Fingerprint:
    """`config` tells which of the file's folders give columns."""
    needed = set(map(plain_name, needed_columns(config)))
    folders = {k: one for k, one in sorted(partitions_of(file).items()) if k in needed}
    digests = zlib.crc32(file.sample(min(file.size, _SAMPLE_BYTES))), _digest(file, file.size)
    return Fingerprint(file.size, *digests, json.dumps(folders) if folders else "")


class EarlierFiles:
    """The files of earlier runs. `paths` has each one's real path, which is empty for a table."""

    def __init__(self, paths: Mapping[Fingerprint, str]) -> None:
        self._paths = paths
        self._by_stem = {_stem(path): old for old, path in paths.items() if path}

    def relative_of(self, file: File, new: Fingerprint) -> tuple[Relation, Fingerprint] | None:
        """Returns None for a file that is like none of them. A grown file gets its longest."""
        if new in self._paths:
            return Relation.SAME, new
        shorter = [x for x in self._paths if 0 < x.size < new.size and x.folders == new.folders]
        head = file.sample(min(file.size, _SAMPLE_BYTES)) if shorter else b""
        for old in sorted(shorter, reverse=True):
            if _starts_with(file, head, new, old):
                return Relation.GROWN, old
        if namesake := self._by_stem.get(_stem(file.real_path)):
            is_in_place = self._paths[namesake].lstrip("/") == file.real_path.lstrip("/")
            return Relation.REWRITTEN if is_in_place else Relation.CONVERTED, namesake
        return None


def checksum_of(file: File) -> int:
    """Returns the CRC-32C of all of a file's bytes, or of all of a table's values."""
    checksum = 0
    if not isinstance(file, HeldTable):
        for piece in file.pieces(None, _PIECE_BYTES):
            checksum = _decoders.crc32c(np.frombuffer(piece, np.uint8), checksum)
        return checksum
    for start in range(0, file.size, _TABLE_ROWS):
        for column in file.table[start : start + _TABLE_ROWS].columns:
            with suppress(pa.ArrowNotImplementedError):  # No parser reads such a type either.
                # `take` makes new buffers, which do not show how the table was sliced.
                values = plain(column).take(np.arange(len(column)))
                stored = pa.record_batch([values], [""]).serialize()
                checksum = _decoders.crc32c(np.frombuffer(stored, np.uint8), checksum)
    return checksum


def _stem(path: str) -> str:
    return _ENDINGS.sub("", path.lstrip("/"))


def _digest(file: File, size: int) -> int:
    """Digests some of a file's first `size` bytes."""
    count, digest = min(size, _SAMPLE_BYTES), 0
    for start in sorted({(size - count) * n // (_SAMPLES - 1) for n in range(_SAMPLES)}):
        digest = zlib.crc32(file.sample(count, start), digest)
    return digest


def _starts_with(file: File, head: bytes, new: Fingerprint, old: Fingerprint) -> bool:
    if isinstance(file, HeldTable):  # Its size counts rows.
        return _digest(file.first(old.size), old.size) == old.digest
    start = new.head if old.size >= _SAMPLE_BYTES else zlib.crc32(head[: old.size])
    return start == old.head and _digest(file, old.size) == old.digest
