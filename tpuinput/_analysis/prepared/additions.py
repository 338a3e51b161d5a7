"""Adds new files to a folder of periods, and leaves its earlier rows as they are.

`additions.json` lists each run's input files and stores of events. It is written last, and a run
holds the folder's lock from before it reads the list. So whatever the list lacks is left over from
a run that was killed, and the next run removes that.

An input file is listed under its fingerprint. Version 1 has its path, and version 2 an `AddedFile`.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from tpuinput._analysis.offline.fingerprints import Fingerprint
from tpuinput._analysis.prepared.inputs import AddedFile
from tpuinput._analysis.prepared.log_shards import EarlierStores
from tpuinput._analysis.prepared.prepared_config import VOCABULARIES
from tpuinput._analysis.prepared.same_meaning import ADVICE
from tpuinput._analysis.prepared.shards import WrittenShard
from tpuinput._config import counts
from tpuinput._order.periods import natural_key
from tpuinput._parse.histories import store_files
from tpuinput._parse.joins import copies
from tpuinput._spec.errors import Error, SpecError, within
from tpuinput._storage import drafts, objects
from tpuinput._storage.documents import check_version, exists, read_document
from tpuinput._storage.files import File
from tpuinput._storage.listing import list_beside
from tpuinput._storage.places import Place

VERSION = 2
FILE = "additions.json"
_MAX_BYTES = 2**30
_ROWS_NAME = re.compile(r"period=[^/]*/part-(\d+)-[^/]*")


class Addition(NamedTuple):
    files: dict[Fingerprint, AddedFile]
    stores: EarlierStores
    store_bytes: int  # Of all its stores, as readers hold them.


class Additions(NamedTuple):
    seconds: int  # Of a period.
    format: str
    runs: Sequence[Addition] = ()

    def text(self) -> str:
        runs = [
            {"files": {key.text(): one._asdict() for key, one in x.files.items()}}
            | {"shards": x.stores.shards, "stores": x.stores.names}
            | {"store_bytes": x.store_bytes}
            for x in self.runs
        ]
        top = {"version": VERSION, "period_seconds": self.seconds, "format": self.format}
        return json.dumps(top | {"additions": runs}, indent=1)

    def after(
        self,
        files: dict[Fingerprint, AddedFile],
        stamps: Mapping[Fingerprint, tuple[str, ...]],
        shards: int,
        written: Mapping[int, WrittenShard],
    ) -> "Additions":
        """Adds a run. `stamps` save later runs from reading earlier files that have moved."""

        def restamped(run: Addition) -> Addition:
            each = run.files.items()
            return run._replace(
                files={k: x._replace(stamps=stamps.get(k, x.stamps)) for k, x in each}
            )

        stores = EarlierStores(shards, {n: one.store for n, one in written.items() if one.store})
        size = sum(one.store_bytes for one in written.values())
        return self._replace(runs=[*map(restamped, self.runs), Addition(files, stores, size)])


def found_in(folder: Place, seconds: int, format: str) -> Additions:
    """Returns what earlier runs have added, which may be nothing."""
    if not exists(place := folder / FILE):
        return Additions(seconds, format)
    text = read_document(place.full, "list of additions", _MAX_BYTES)
    with within(str(place)):
        try:
            found = _additions(json.loads(text))
        except Error:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SpecError(f"It is damaged ({error!r:.100}). Restore it from a copy.") from None
    if found.seconds != seconds:
        raise SpecError(f"{folder} has periods of {found.seconds} seconds. {ADVICE}")
    if found.format != format:
        raise SpecError(f'{folder} has the format "{found.format}". {ADVICE}')
    return found


def period_seconds_of(rows: File) -> int:
    """Returns the length of the period of a file of rows, or 0 if its folder does not say."""
    if found := re.fullmatch(rf"(?s)(.*/)[^/]+/{_ROWS_NAME.pattern}", rows.path):
        with suppress(FileNotFoundError, LookupError, TypeError, ValueError):
            file = list_beside(rows, found[1] + FILE)
            return int(json.loads(file.sample(file.size))["period_seconds"])
    return 0


def _additions(top: dict[str, Any]) -> Additions:
    check_version("list of additions", top["version"], VERSION)
    runs = []
    for run in top["additions"]:
        names = {int(shard): str(name) for shard, name in run["stores"].items()}
        stores = EarlierStores(int(run["shards"]), names)
        files = {
            Fingerprint.of_text(text): AddedFile(str(one))
            if top["version"] == 1
            else AddedFile(str(one["path"]), one["checksum"], tuple(one["stamps"]))
            for text, one in run["files"].items()
        }
        runs.append(Addition(files, stores, int(run["store_bytes"])))
    return Additions(top["period_seconds"], top["format"], runs)


@contextmanager
def adding(data: Place, earlier: Additions) -> Iterator[Place]:
    """Yields a hidden folder inside `data` for the new rows, and removes it at the end."""
    drafts.check_writable_in(data)
    _remove_leftovers(data, earlier)
    draft = data / f"{store_files.DRAFT_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        if draft.is_local:
            os.mkdir(draft.path)
        yield draft
    finally:
        with suppress(OSError):
            objects.remove_folder(draft)


def _remove_leftovers(data: Place, earlier: Additions) -> None:
    stores = {store_files.file_name(x) for run in earlier.runs for x in run.stores.names.values()}

    def is_left_over(path: str) -> bool:
        if rows := _ROWS_NAME.fullmatch(path):
            return int(rows[1]) >= len(earlier.runs)
        return path.startswith(f"{store_files.FOLDER}/") and path not in stores

    with objects.naming(data, " cannot be written"):
        paths = objects.files_in(data)
        objects.for_each(objects.remove, [data / path for path in paths if is_left_over(path)])
        for name in {path.partition("/")[0] for path in paths}:
            if name.startswith(store_files.DRAFT_PREFIX):
                objects.remove_folder(data / name)


def row_files(data: Place) -> list[str]:
    """Returns the files of rows in a folder of periods, in the order of their periods."""
    with objects.naming(data, " cannot be listed"):
        paths = [path for path in objects.files_in(data) if _ROWS_NAME.fullmatch(path)]
    return sorted(paths, key=natural_key)


def publish(target: Place, data: Place, draft: Place, now: Additions, files: int) -> None:
    """Puts the draft's files of rows in place. The folder must have a config that can read them."""

    def place(path: str) -> None:
        if data.is_local:
            os.makedirs((data / path).parent.path, exist_ok=True)
        objects.move(draft / path, data / path)

    with objects.naming(target, " cannot be written"):
        if len(paths := row_files(draft)) != files:
            raise _not_alone(target)
        objects.for_each(place, paths)
        stores = map(store_files.file_name, now.runs[-1].stores.names.values())
        if not {*paths, *stores} <= set(objects.files_in(data)):
            raise _not_alone(target)
        objects.put(target / FILE, now.text().encode())


def check_alone(target: Place, earlier: Additions) -> None:
    """Raises if another run has added files, which it can if this run has lost its lease."""
    if found_in(target, earlier.seconds, earlier.format) != earlier:
        raise _not_alone(target)


def _not_alone(target: Place) -> SpecError:
    return SpecError(f"Another run has written in {target} meanwhile. Run this one again after it.")


def remove_old_copies(target: Place, *configs: str) -> None:
    """Removes the vocabularies and side tables that none of these configs names."""
    with suppress(OSError):
        for folder in (VOCABULARIES, copies.FOLDER):
            for name in (f"{folder}/{one}" for one in objects.files_in(target / folder)):
                if not any(name.removesuffix(counts.SUFFIX) in text for text in configs):
                    objects.remove(target / name)
