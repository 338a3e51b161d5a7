"""Tells which input files a folder of periods has the rows of, so that none is added twice."""

import json
import re
import warnings
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from tpuinput._config.columns import needed_columns
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import thread_pool
from tpuinput._sources.blocks import NO_SEEK_POINTS
from tpuinput._sources.memory import HeldTable
from tpuinput._sources.names import partitions_of, plain_name
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage.files import File

_SAMPLE_BYTES, _SAMPLES = 2**16, 4  # Stored digests depend on them.
_ENDINGS = re.compile(r"(\.(csv|tsv|txt|jsonl?|parquet|arrow|tfrecords?))?(\.(gz|zst|bz2))?$")


class Content(NamedTuple):
    """What is the same for a file and its copy, wherever they are."""

    size: int
    head: int  # A digest of its first bytes.
    digest: int  # Of some bytes from all over it.
    folders: str  # The values of the columns that its folders give to the config.

    def text(self) -> str:
        return f"{self.size} {self.head:08x} {self.digest:08x} {self.folders}".rstrip()

    @classmethod
    def of_text(cls, text: str) -> "Content":
        size, head, digest, *folders = text.split(" ", 3)
        return cls(int(size), int(head, 16), int(digest, 16), "".join(folders))


def _digest(file: File, size: int) -> int:
    """Digests some of a file's first `size` bytes."""
    count, digest = min(size, _SAMPLE_BYTES), 0
    for start in sorted({(size - count) * n // (_SAMPLES - 1) for n in range(_SAMPLES)}):
        digest = zlib.crc32(file.sample(count, start), digest)
    return digest


def new_files(corpus: Corpus, added: Mapping[Content, str]) -> dict[Content, File]:
    """Returns the files that have rows, but for those that were `added`, and for copies."""
    stored = corpus.as_stored()
    needed = set(map(plain_name, needed_columns(stored.given_config)))
    paths = {_ENDINGS.sub("", path): path for path in added.values() if path}

    def if_new(number: int) -> Content | None:
        file = stored.files[number]
        folders = {k: one for k, one in sorted(partitions_of(file).items()) if k in needed}
        head = file.sample(min(file.size, _SAMPLE_BYTES))
        digests = zlib.crc32(head), _digest(file, file.size)
        content = Content(file.size, *digests, json.dumps(folders) if folders else "")
        if content in added or not _has_rows(stored, number):
            return None
        if path := paths.get(_ENDINGS.sub("", file.real_path)):
            raise SpecError(
                f"{file.name} has other bytes than {path} had when it was added to this folder, "
                "and may repeat its rows. If all its rows are new, give it a new name. Otherwise "
                "leave it out, and write any new rows to a file of their own."
            )
        for old, path in added.items():
            is_shorter = old.size < file.size and old.folders == content.folders
            if is_shorter and _starts_with(file, head, content, old):
                raise SpecError(
                    f"{file.name} starts with the rows of {path or 'an earlier table'}, which this "
                    "folder has. Leave it out, and write its new rows to a file of their own."
                )
        return content

    with thread_pool(corpus.files_at_once) as pool:
        contents = list(pool.map(if_new, range(len(corpus.files))))
    found: dict[Content, File] = {}
    for file, content in zip(corpus.files, contents, strict=True):
        if content and (first := found.setdefault(content, file)) is not file:
            warnings.warn(f"{file.name} is a copy of {first.name}, and is left out.", stacklevel=4)
    return found


def _starts_with(file: File, head: bytes, content: Content, old: Content) -> bool:
    if isinstance(file, HeldTable):  # Its size counts rows.
        return _digest(file.first(old.size), old.size) == old.digest
    start = content.head if old.size >= _SAMPLE_BYTES else zlib.crc32(head[: old.size])
    return start == old.head and _digest(file, old.size) == old.digest


def _has_rows(corpus: Corpus, number: int) -> bool:
    """A fault is left for the run to word."""
    with suppress(BatchError):
        return any(corpus.source(number).blocks(0, 1, NO_SEEK_POINTS, small=True))
    return True
