"""The folder that --export writes: what its `export.json` says, and reading the files it names."""

import json
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._spec.errors import Error, SpecError, within
from tpuinput._storage import objects
from tpuinput._storage.documents import PathLike, check_version, exists, read_bytes
from tpuinput._storage.places import Place

FORMAT_VERSION = 2  # Format 1 has no config, labels, digests or programs.
INDEX_FILE = "export.json"
_MAX_INDEX_BYTES = 64 * 2**20
_T = TypeVar("_T")


class ExportedTable(NamedTuple):
    rows: str
    combiner: str
    vocabulary: str  # Empty if it has none.
    oov_buckets: int
    vocabulary_digest: str


@dataclass(frozen=True)
class ExportFolder:
    """Its fields are the keys of `export.json`. One that the file lacks is empty."""

    place: Place
    framework: str
    task: str
    labels: tuple[str, ...]
    hidden_units: tuple[int, ...]
    model: str
    tables: Mapping[str, ExportedTable]
    config: str
    tower: str
    programs: str

    def damaged(self, reason: str) -> SpecError:
        return _damaged(self.place, reason)

    def file(self, name: str) -> Place:
        """Returns a file that must be there."""
        if not exists(self.place / name):
            raise self.damaged(f"it has no {name}")
        return self.place / name

    def table(self, name: str) -> Array:
        """Reads a table's rows. Their file is not mapped, since a new export may be copied over."""
        with self._on_disk(self.tables[name].rows) as path, open(path, "rb") as file:
            rows = np.lib.format.read_array(file)
            if rows.ndim != 2 or rows.dtype != np.float32:
                raise ValueError("it is no matrix of float32")
            return rows

    def arrays(self, name: str) -> dict[str, Array]:
        """Reads a .npz file, and checks its checksums."""
        with self._on_disk(name) as path, open(path, "rb") as file:
            return dict(np.lib.npyio.NpzFile(file))

    @contextmanager
    def _on_disk(self, name: str) -> Iterator[str]:
        place = self.file(name)
        try:
            with objects.naming(place, " cannot be read"):
                if place.is_local:
                    yield place.path
                    return
                with tempfile.TemporaryDirectory(prefix="tpuinput-") as folder:
                    objects.get_file(place, path := os.path.join(folder, "array"))
                    yield path
        except Error:
            raise
        except (EOFError, ValueError, zipfile.BadZipFile) as error:
            raise self.damaged(f"{name} cannot be read ({error!s:.200})") from None


def open_export(folder: PathLike) -> ExportFolder:
    """Reads `export.json`, of any format up to this release's."""
    if not isinstance(folder, str | os.PathLike):
        raise SpecError(f"An export is given by its folder, not as {type(folder).__name__}.")
    if not exists(index := (place := Place.of(folder)) / INDEX_FILE):
        raise SpecError(
            f"There is no {index}. Give the folder that `tpuinput train --export=FOLDER` wrote."
        )
    text = read_bytes(index.full, "export's index", _MAX_INDEX_BYTES)
    try:
        stored = json.loads(text)
        with within(str(place)):
            check_version("export", stored["format_version"], FORMAT_VERSION)
        return _folder_of(place, stored)
    except Error:
        raise
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        reason = f"{INDEX_FILE} cannot be read ({type(error).__name__}: {error!s:.200})"
        raise _damaged(place, reason) from None


def _folder_of(place: Place, stored: Mapping[str, Any]) -> ExportFolder:
    is_first = stored["format_version"] == 1
    tables = {
        name: ExportedTable(
            _typed(str, table["rows"]),
            _typed(str, table["combiner"]),
            _typed(str, table.get("vocabulary", "")),
            _typed(int, table["oov_buckets"] if "vocabulary" in table else 0),
            _typed(str, table.get("vocabulary_digest", "")),
        )
        for name, table in stored["tables"].items()
    }
    return ExportFolder(
        place,
        framework=_typed(str, stored["framework"]),
        task=_typed(str, stored["task"]),
        labels=() if is_first else tuple(_typed(str, one) for one in stored["labels"]),
        hidden_units=tuple(_typed(int, one) for one in stored["hidden_units"]),
        model=_typed(str, stored.get("model", "")),
        tables=tables,
        config="" if is_first else _typed(str, stored["config"]),
        tower=_typed(str, stored["tower"] if stored["framework"] == "jax" else ""),
        programs=_typed(str, stored.get("programs", "")),
    )


def _typed(kind: type[_T], value: object) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} is no {kind.__name__}")
    return value


def _damaged(place: Place, reason: str) -> SpecError:
    return SpecError(f'The export "{place}" is damaged: {reason}. Copy it again, or export again.')
