"""The files that a state lists, and how they are found among those that there are now.

A file is known by its name, the folders that give it columns, and its content. Its other folders
and its times are left out, so that a copy on another host is the same file.

The content is a digest of the size and of evenly spaced samples (`_sources/digests.py`), because
reading a long log whole at each checkpoint would cost too much. If the rows were counted, an entry
also has their number and, for text and TFRecord, a checksum of all their bytes.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import thread_pool
from tpuinput._sources.blocks import Index
from tpuinput._spec.errors import SpecError
from tpuinput._storage.files import File

_MAX_BYTES = 2**28


class FileEntry(NamedTuple):
    name: str  # Its path, less the folders that all the files share and that give no column.
    samples: int  # The argument of `Corpus.digest`.
    digest: str
    counted: str  # What counting its rows found, or "" if they were not counted.


def entries_of(corpus: Corpus, parts: Sequence[Corpus], counted: bool) -> list[FileEntry]:
    above, samples = _shared_folders(corpus.files), corpus.samples
    with thread_pool(corpus.files_at_once) as pool:
        files = [file for part in parts for file in part.files]
        digests = list(pool.map(lambda file: corpus.digest(file, samples), files))
    found = [_found_in(index) for part in parts for index in part.indexes()] if counted else []
    return [
        FileEntry(_name_of(file, above), samples, f"{digest:08x}", found[number] if found else "")
        for number, (file, digest) in enumerate(zip(files, digests, strict=True))
    ]


def _shared_folders(files: Sequence[File]) -> int:
    levels = zip(*(file.path.split("/")[:-1] for file in files), strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def _name_of(file: File, above: int) -> str:
    parts = (file.above.replace("=", "%3D") + file.path.removeprefix(file.above)).split("/")
    columns = (number for number, part in enumerate(parts) if "=" in part)
    return "/".join(parts[min(next(columns, above), above) :])


def identity_of(file: File) -> tuple[str, ...]:
    return _identity(file.path.removeprefix(file.above))


def _identity(name: str) -> tuple[str, ...]:
    *folders, base = name.split("/")
    return *(one for one in folders if "=" in one), base


def _found_in(index: Index) -> str:
    """From version 4 of the state on, a last "-" marks a file with no seek points."""
    digest = hashlib.sha256(f"{index.rows} {index.checksum}".encode()).hexdigest()[:8]
    return digest + "-" * (not len(index.seek_points))


def encoded(entries: Sequence[FileEntry]) -> str:
    """Returns about 15 characters a file, besides any random part of its name."""
    columns = json.dumps(list(zip(*entries, strict=True)), separators=(",", ":"))
    return base64.b64encode(zlib.compress(columns.encode())).decode()


def decoded(text: str) -> list[FileEntry]:
    columns = zlib.decompressobj().decompress(base64.b64decode(text, validate=True), _MAX_BYTES)
    return [FileEntry(*fields) for fields in zip(*json.loads(columns), strict=True)]


def matched(entries: Sequence[FileEntry], corpus: Corpus) -> tuple[list[File], list[File]]:
    """Returns the file of each entry, and those that have joined. It names any that is missing."""
    # Many folders may each have a "part-0", so the files whose path ends alike are tried first.
    files, depths = corpus.files, {entry.name.count("/") + 1 for entry in entries}
    alike: dict[tuple[str, ...], list[int]] = {}
    same_end: dict[tuple[tuple[str, ...], str], list[int]] = {}
    for number, file in enumerate(files):
        alike.setdefault(identity := identity_of(file), []).append(number)
        for end in {"/".join(file.path.split("/")[-depth:]) for depth in depths}:
            same_end.setdefault((identity, end), []).append(number)

    def likeliest(entry: FileEntry) -> list[int]:
        return same_end.get((_identity(entry.name), entry.name), [])

    with thread_pool(corpus.files_at_once) as pool:
        wanted = [(files[number], x.samples) for x in entries for number in likeliest(x)[:1]]
        list(pool.map(lambda pair: corpus.digest(*pair), wanted))
    found, unused = dict[int, File](), set(range(len(files)))
    for candidates in (likeliest, lambda entry: alike.get(_identity(entry.name), [])):
        for place, entry in enumerate(entries):
            for number in () if place in found else filter(unused.__contains__, candidates(entry)):
                if f"{corpus.digest(files[number], entry.samples):08x}" == entry.digest:
                    found[place] = files[number]
                    unused.remove(number)
                    break
    if missing := [entry for place, entry in enumerate(entries) if place not in found]:
        more = f" {len(missing) - 1:,} more have changed or are gone." * bool(missing[1:])
        if others := [number for number in likeliest(missing[0]) if number in unused]:
            raise SpecError(
                f"{files[others[0]].name} has changed since the state was saved, or is a "
                f"different file with the same name.{more} Restore it, or start the epoch again."
            )
        raise SpecError(
            f"{missing[0].name or 'The table'} was among the files when the state was saved, and "
            f"is gone.{more} Put it back, or start the epoch again."
        )
    return [found[place] for place in range(len(entries))], [files[n] for n in sorted(unused)]


def check_counts(entries: dict[File, FileEntry], parts: Sequence[Corpus]) -> None:
    """Refuses files in which counting finds other rows than it did for the state."""
    for part in parts:
        for number, file in enumerate(part.files):
            counted = entries[file].counted if file in entries else ""
            if counted and counted[:8] != _found_in(part.index(number))[:8]:
                raise SpecError(
                    f"{file.name} has changed since the state was saved, or the config now reads "
                    "different rows from it. Undo that, or start the epoch again."
                )


def check_seek_points(entries: dict[File, FileEntry], parts: Sequence[Corpus]) -> None:
    """Refuses files that a shuffle which has begun would now cut in other places."""
    for part in parts:
        for number, file in enumerate(part.files):
            counted = entries[file].counted if file in entries else ""
            if counted and counted != _found_in(part.index(number)):
                raise SpecError(
                    f"{file.name} would be shuffled differently than when the state was saved. "
                    "This happens when an Arrow stream moves between a disk and a bucket. Move it "
                    "back, or start the epoch again."
                )
