"""A vocabulary file: UTF-8 with one value a line, where line `i` is id `oov_buckets + i`."""

import hashlib
import os
import threading
from collections import deque
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._config import _words
from tpuinput._config.vocabulary_forms import refuse_binary, refuse_other_forms
from tpuinput._spec.errors import SpecError
from tpuinput._storage.documents import as_utf8, exists, read_bytes
from tpuinput._storage.places import Place, shown

MAX_VOCABULARY_BYTES = 16 * 2**30
_KEPT_FILES = 1024
_KEPT_REWRITES = 2  # So that a server can go on with one config while it loads the next.
_lock = threading.Lock()  # So that threads do not each read the same large file.


class _FirstWords(NamedTuple):
    """A vocabulary as it was before it was extended, looked up in the longer one's table."""

    table: "_words.WordTable | _FirstWords"
    size: int

    def find(self, data: Array, offsets: Array, /) -> Array:
        lines = self.table.find(data, offsets)
        return np.where(lines < self.size, lines, -1)


class _Loaded(NamedTuple):
    table: "_words.WordTable | _FirstWords"
    size: int
    digest: str
    spaced: dict[bytes, int]  # The values with spaces at an end, and their lines.
    stamp: tuple[int, ...]  # It changes whenever the file is written. Empty if nothing tells.
    digests: frozenset[str]  # With those of the versions that this one extends.


@dataclass(frozen=True)
class Vocabulary:
    """A table's vocabulary file, as it was when the config was loaded.

    Attributes:
        name: The file, as the config gives it, but for a URI's credentials and options.
        path: Its full path or URI.
        oov_buckets: The first ids, into which unknown values hash.
        min_count: For `build_vocabularies`, the uses that a value needs.
        max_size: For `build_vocabularies`, the most values to keep, or None.
        size: The values in the file.
        digest: Tells its content from any other's, however it is encoded.
        verbatim: Whether its lines are values, even if they look like another form of file.
    """

    name: str = field(compare=False)
    path: str = field(compare=False, repr=False)
    oov_buckets: int
    min_count: int
    max_size: int | None
    size: int = 0
    digest: str = ""
    verbatim: bool = field(default=False, compare=False)

    def lines(self) -> bytes:
        """Returns the file as plain UTF-8, with a line feed after each value."""
        lines = _read(self.path, verbatim=True)
        if digest_of(lines) != self.digest:
            raise _changed(self)
        return lines

    def starts_with(self, size: int, digest: str) -> bool:
        """Tells whether its first `size` values are the vocabulary that had this digest."""
        return _digest_of_first(size, self.lines()) == digest


def with_contents(vocabulary: Vocabulary) -> Vocabulary:
    if not exists(place := Place.of(vocabulary.path)):
        raise SpecError(f"{place} does not exist. `tpuinput vocabulary CONFIG FILE...` writes it.")
    stamp: tuple[int, ...] = ()
    if place.is_local:
        file = os.stat(place.path)
        stamp = file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, vocabulary.verbatim
    with _lock:
        kept = (one for one in _versions_of(vocabulary.path) if stamp and one.stamp == stamp)
        found = next(kept, None) or _load(vocabulary.path, stamp, verbatim=vocabulary.verbatim)
    return replace(vocabulary, size=found.size, digest=found.digest)


def loaded(vocabulary: Vocabulary) -> _Loaded:
    """Its `table.find` gives each word's line from 0, or -1."""
    size, digest = vocabulary.size, vocabulary.digest
    with _lock:
        kept = (one for one in _versions_of(vocabulary.path) if digest in one.digests)
        found = next(kept, None) or _load(vocabulary.path, (), verbatim=True)
    if found.digest == digest:
        return found
    if digest not in found.digests:
        raise _changed(vocabulary)
    spaced = {word: line for word, line in found.spaced.items() if line < size}
    return found._replace(
        table=_FirstWords(found.table, size), size=size, digest=digest, spaced=spaced
    )


def _changed(vocabulary: Vocabulary) -> SpecError:
    return SpecError(
        f"{shown(vocabulary.path)} has changed since the config was loaded. Load it again. If it "
        "is a prepared folder's copy, restore it or prepare again."
    )


def words_in(lines: bytes) -> tuple[Array, Array]:
    """Returns the lines' bytes without their ends, and the offsets that cut them."""
    ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
    offsets = np.append(0, ends - np.arange(len(ends)))
    return np.frombuffer(lines.replace(b"\n", b""), np.uint8), offsets


@lru_cache(_KEPT_FILES)
def _versions_of(path: str) -> deque[_Loaded]:
    """Returns the versions of a file that are in memory. None of them extends an earlier one."""
    return deque(maxlen=_KEPT_REWRITES)


def _load(path: str, stamp: tuple[int, ...], *, verbatim: bool) -> _Loaded:
    """Reads a file and keeps it, in place of the versions that it extends."""
    lines, table = _read(path, verbatim=verbatim), _words.WordTable()
    name, (data, offsets) = shown(path), words_in(lines)
    if len(blank := np.flatnonzero(offsets[1:] == offsets[:-1])):
        raise SpecError(
            f"{name}, line {blank[0] + 1} is empty, but an empty cell is never looked up. Remove "
            "the line. Or, to keep the later lines' ids, put a placeholder there that no row has."
        )
    numbers = table.add(data, offsets)
    if len(again := np.flatnonzero(numbers != np.arange(len(numbers), dtype=np.int32))):
        word = data[offsets[again[0]] : offsets[again[0] + 1]].tobytes().decode()
        raise SpecError(
            f"{name}, line {again[0] + 1}: {word[:60]!r} is also on line {numbers[again[0]] + 1}, "
            "but a value can have only one id. Remove one.",
            row=int(again[0]) + 1,
            value=word,
        )
    ends = np.stack([data[offsets[:-1]], data[offsets[1:] - 1]])
    spaced = np.flatnonzero(np.isin(ends, list(b" \t\v\f")).any(axis=0)).tolist()
    by_word = {data[offsets[line] : offsets[line + 1]].tobytes(): line for line in spaced}
    versions, digest = _versions_of(path), digest_of(lines)
    digests = frozenset([digest])
    for old in list(versions):
        if _digest_of_first(old.size, lines) == old.digest:
            digests |= old.digests
            versions.remove(old)
    versions.append(_Loaded(table, len(numbers), digest, by_word, stamp, digests))
    return versions[-1]


def _read(path: str, *, verbatim: bool) -> bytes:
    stored = read_bytes(path, "vocabulary", MAX_VOCABULARY_BYTES)
    refuse_binary(shown(path), stored)
    text = as_utf8(path, stored)
    if not verbatim:
        refuse_other_forms(shown(path), text)
    lines = text.rstrip(b"\n")
    return lines and lines + b"\n"


def digest_of(lines: bytes) -> str:
    return hashlib.sha256(lines).hexdigest()[:32]


def _digest_of_first(size: int, lines: bytes) -> str | None:
    ends = np.flatnonzero(np.frombuffer(b"\n" + lines, np.uint8) == ord("\n"))
    return digest_of(lines[: ends[size]]) if size < len(ends) else None
