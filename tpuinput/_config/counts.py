"""The uses of each id of a vocabulary, in a file beside it. It is a NumPy archive."""

import io
import zipfile
from dataclasses import replace

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._config.vocabulary import MAX_VOCABULARY_BYTES, Vocabulary
from tpuinput._spec.errors import SpecError, within
from tpuinput._storage.documents import check_version, exists, read_bytes
from tpuinput._storage.places import Place, shown

FORMAT_VERSION = 1
SUFFIX = ".counts"


def counts_path(vocabulary: Vocabulary) -> str:
    place = Place.of(vocabulary.path)
    return replace(place, rest=place.rest + SUFFIX).full


def counts_file(digest: str, counts: Array) -> bytes:
    """Takes the vocabulary's digest, and a count for each of its buckets and then its lines."""
    np.savez(stored := io.BytesIO(), format_version=FORMAT_VERSION, digest=digest, counts=counts)
    return stored.getvalue()


def read_counts(vocabulary: Vocabulary) -> Array | None:
    """Returns None if there is no file, or it is of other lines or buckets."""
    if not exists(path := counts_path(vocabulary)):
        return None
    stored = read_bytes(path, "file of counts", MAX_VOCABULARY_BYTES)
    with within(shown(path)):
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(stored)) as archive:
                check_version("file of counts", archive["format_version"].item(), FORMAT_VERSION)
                digest, counts = archive["digest"].item(), archive["counts"].astype(np.int64)
        except SpecError:
            raise
        except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, ValueError) as error:
            raise SpecError(
                f"It is damaged ({error}). Remove it, and count again with `tpuinput vocabulary "
                "--extend`."
            ) from None
    shape = (vocabulary.oov_buckets + vocabulary.size,)
    return counts if (digest, counts.shape) == (vocabulary.digest, shape) else None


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
