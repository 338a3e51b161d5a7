"""Finds the input files whose rows a folder of periods lacks, so that none is added twice.

A file with the fingerprint of an added one is read in full and compared by its checksum, unless
its path and its version in the file system show that nothing has touched it.
"""

import hashlib
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from tpuinput._analysis.offline.fingerprints import (
    EarlierFiles,
    Fingerprint,
    Relation,
    checksum_of,
    fingerprint_of,
)
from tpuinput._analysis.runners.runner import Runner
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import thread_pool
from tpuinput._sources.blocks import NO_SEEK_POINTS
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage.files import File

_OWN_FILE = "Leave it out, and write any new rows to a file of their own."


class AddedFile(NamedTuple):
    path: str  # Its real path. Empty for a table in memory.
    checksum: int | None = None  # Version 1 of the list of additions has none.
    stamps: tuple[str, ...] = ()  # Of the versions of files that are known to have this checksum.


class Inputs(NamedTuple):
    new: dict[Fingerprint, File]
    stamps: dict[Fingerprint, tuple[str, ...]]  # Of all the input files, new or not.

    def added(self, runner: Runner) -> dict[Fingerprint, AddedFile]:
        """Has the runner read the new files for their checksums."""
        checksums = runner.map(checksum_of, [*self.new.values()])
        return {
            key: AddedFile(file.real_path, checksum, self.stamps[key])
            for (key, file), checksum in zip(self.new.items(), checksums, strict=True)
        }


def sort_inputs(corpus: Corpus, added: Mapping[Fingerprint, AddedFile]) -> Inputs:
    """A file is new if it has rows, was not `added`, and is no copy of another input."""
    stored = corpus.as_stored()
    earlier = EarlierFiles({key: one.path for key, one in added.items()})

    def look_at(number: int) -> tuple[Fingerprint, str] | None:
        file = stored.files[number]
        fingerprint, stamp = fingerprint_of(stored.given_config, file), _stamp_of(file)
        if old := added.get(fingerprint):
            if old.checksum is not None and stamp not in old.stamps:
                _check_unedited(file, old.checksum, old.path or "an earlier table")
        elif not _has_rows(stored, number):
            return None
        elif relative := earlier.relative_of(file, fingerprint):
            raise _may_repeat_rows(file, relative[0], added[relative[1]].path)
        return fingerprint, stamp

    with thread_pool(corpus.files_at_once) as pool:
        seen = list(pool.map(look_at, range(len(corpus.files))))
    found = Inputs({}, {})
    for file, (key, stamp) in ((f, x) for f, x in zip(corpus.files, seen, strict=True) if x):
        found.stamps[key] = (*found.stamps.get(key, ()), *filter(None, [stamp]))
        if key not in added and (first := found.new.setdefault(key, file)) is not file:
            _check_unedited(file, checksum_of(first), first.name)
            warnings.warn(f"{file.name} is a copy of {first.name}, and is left out.", stacklevel=5)
    return found


def _stamp_of(file: File) -> str:
    """Returns text that any write to the file changes; or none, if its file system has no times."""
    if not file.modified_ns:
        return ""
    version = repr((file.real_path, file.modified_ns, file.version()))
    return hashlib.sha256(version.encode()).hexdigest()[:16]


def _check_unedited(file: File, checksum: int, original: str) -> None:
    if checksum_of(file) != checksum:
        raise SpecError(
            f"{file.name} is an edited version of {original}, so adding both would repeat rows. "
            f"{_OWN_FILE} To correct rows that were added, prepare all the files in a new folder."
        )


def _may_repeat_rows(file: File, relation: Relation, path: str) -> SpecError:
    if relation is Relation.GROWN and path and path == file.real_path:
        return SpecError(f"{file.name} has grown since it was added to this folder. {_OWN_FILE}")
    if relation is Relation.GROWN:
        return SpecError(
            f"{file.name} starts with the rows of {path or 'an earlier table'}, which were added "
            f"to this folder before. {_OWN_FILE}"
        )
    return SpecError(
        f"{file.name} has other bytes than {path} had when it was added to this folder, and may "
        "repeat its rows. If all its rows are new, give it a new name. Otherwise leave it out, "
        "and write any new rows to a file of their own."
    )


def _has_rows(corpus: Corpus, number: int) -> bool:
    """A file that cannot be read counts as having rows, so that the run reports its error."""
    with suppress(BatchError):
        return any(corpus.source(number).blocks(0, 1, NO_SEEK_POINTS, small=True))
    return True
