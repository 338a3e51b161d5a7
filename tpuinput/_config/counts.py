"""How often each id of a vocabulary was used, in a NumPy archive beside the vocabulary's file.

format_version
digest            of the vocabulary
counts            one for each bucket of unknown values, and then one for each line
files             from version 2: JSON with each counted file's path and rows, by fingerprint
lists_all_files   from version 2: false if the counts also include files that are not listed
"""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._config.vocabulary import MAX_VOCABULARY_BYTES, Vocabulary
from tpuinput._spec.errors import SpecError, within
from tpuinput._storage.documents import check_version, exists, read_bytes
from tpuinput._storage.places import Place, shown

FORMAT_VERSION = 2
SUFFIX = ".counts"


class CountedFile(NamedTuple):
    path: str  # From the vocabulary's folder. Empty for a table in memory.
    rows: int


class StoredCounts(NamedTuple):
    digest: str
    uses: Array
    files: dict[str, CountedFile]
    lists_all_files: bool


def counts_path(vocabulary: Vocabulary) -> str:
    place = Place.of(vocabulary.path)
    return replace(place, rest=place.rest + SUFFIX).full


def counts_file(
    digest: str,
    counts: Array,
    files: Mapping[str, CountedFile] | None = None,
    *,
    lists_all_files: bool = False,
) -> bytes:
    np.savez(
        stored := io.BytesIO(),
        format_version=FORMAT_VERSION,
        digest=digest,
        counts=counts,
        files=np.frombuffer(json.dumps(dict(files or {})).encode(), np.uint8),
        lists_all_files=lists_all_files,
    )
    return stored.getvalue()


def _read(vocabulary: Vocabulary) -> StoredCounts | None:
    if not exists(path := counts_path(vocabulary)):
        return None
    stored = read_bytes(path, "file of counts", MAX_VOCABULARY_BYTES)
    with within(shown(path)):
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(stored)) as archive:
                version = archive["format_version"].item()
                check_version("file of counts", version, FORMAT_VERSION)
                files = json.loads(archive["files"].tobytes()) if version > 1 else {}
                return StoredCounts(
                    archive["digest"].item(),
                    archive["counts"].astype(np.int64).ravel(),
                    {key: CountedFile(*one) for key, one in files.items()},
                    version > 1 and bool(archive["lists_all_files"]),
                )
        except SpecError:
            raise
        except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError) as error:
            raise SpecError(
                f"It is damaged ({error}). Remove it, and count again with `tpuinput vocabulary "
                "--extend`."
            ) from None


def read_counts(vocabulary: Vocabulary) -> Array | None:
    """Returns None if there is no file, or it was written for other lines or buckets."""
    found, ids = _read(vocabulary), vocabulary.oov_buckets + vocabulary.size
    is_current = found and (found.digest, len(found.uses)) == (vocabulary.digest, ids)
    return found.uses if found and is_current else None


def counts_to_extend(vocabulary: Vocabulary) -> StoredCounts | None:
    """Returns the counts of the vocabulary, or of its first lines.

    A run that is killed after it has replaced the vocabulary leaves counts of the second kind.
    """
    if not (found := _read(vocabulary)):
        return None
    lines = len(found.uses) - vocabulary.oov_buckets
    if lines == vocabulary.size:
        return found if found.digest == vocabulary.digest else None
    is_start = 0 <= lines < vocabulary.size and vocabulary.starts_with(lines, found.digest)
    return found if is_start else None


def shares_of(vocabulary: Vocabulary, rows: int) -> Array:
    """Returns each id's share of the uses, for a table of so many rows."""
    counts = read_counts(vocabulary)
    if counts is None or not counts.any():
        raise SpecError(
            f"{shown(counts_path(vocabulary))} has no counts for {vocabulary.name} as it was when "
            "the config was loaded. `tpuinput vocabulary CONFIG FILE... --extend` writes them and "
            "keeps each id. Then load the config again; or, for prepared data, prepare it again."
        )
    return np.pad(counts / counts.sum(), (0, rows - len(counts))).astype(np.float32)
