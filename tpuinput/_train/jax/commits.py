"""A checkpoint's folder, laid out as Orbax lays it out in a bucket: a last file commits it.

Nothing is renamed, so a disk, a bucket and a mounted bucket all work alike. Orbax's own code is not
used for this. It asks about the bucket itself, and takes some failures for a missing file.

A checkpoint counts once it has its `commit_success.txt`, so a copy of one needs that file too.
"""

import json
import os
from typing import Any

from tpuinput._console import tell
from tpuinput._storage import objects
from tpuinput._storage.places import Place
from tpuinput._train.checkpoint import record as records
from tpuinput.jax._checkpoint.args import TablesHandler

STATE = "state"
_ABOUT, _MARKER, _METADATA = "about/metadata", "commit_success.txt", "_CHECKPOINT_METADATA"
_HANDLERS = {
    "about": "orbax.checkpoint._src.handlers.json_checkpoint_handler.JsonCheckpointHandler",
    STATE: TablesHandler.typestr(),
}


def folder_of(run: Place, step: int) -> Place:
    return run / f"jax-{step}"


def committed(run: Place, quiet: bool) -> list[Place]:
    """Returns a run's checkpoints, in order."""
    with objects.naming(run, " cannot be read"):
        folders = {one: _is_cut_short(one) for _, one in _folders_in(run)}
    for folder in filter(folders.get, () if quiet else folders):
        tell(f'skipping "{folder}", whose save or removal has not finished')
    return [folder for folder in folders if not folders[folder]]


def about(folder: Place) -> Any:
    """Returns the document that `commit` was given."""
    with records.as_damage(FileNotFoundError, ValueError):
        return json.loads(objects.get(folder / _ABOUT) or b"")


def commit(folder: Place, document: dict[str, Any]) -> None:
    """Makes a checkpoint of a folder whose state every process has written."""
    files = {_ABOUT: json.dumps(document), _METADATA: json.dumps({"item_handlers": _HANDLERS})}
    objects.for_each(lambda name: objects.put(folder / name, files[name].encode()), files)
    objects.put(folder / _MARKER, b"committed\n")  # Some tools do not copy an empty file.


def remove(folder: Place) -> None:
    """Cut short, it leaves a whole checkpoint or none."""
    if folder.is_local and os.path.islink(folder.path):  # It leads to another run's.
        objects.remove(folder)
    elif names := objects.names_in(folder):
        for name in filter(names.__contains__, (_METADATA, _MARKER)):
            objects.remove(folder / name)
        objects.remove_folder(folder)


def remove_old(run: Place, step: int) -> None:
    """Of the folders up to a step, keeps only the newest checkpoints."""
    with records.dispensable(run, " keeps its old checkpoints for now"):
        folders = [folder for number, folder in _folders_in(run) if number <= step]
        kept = [folder for folder in folders if not _is_cut_short(folder)][-records.KEPT :]
        for folder in folders:
            if folder not in kept:
                remove(folder)


def _folders_in(run: Place) -> list[tuple[int, Place]]:
    steps = records.steps_in(run, objects.names_in(run), "jax")
    return [(step, folder_of(run, step)) for step in steps]


def _is_cut_short(folder: Place) -> bool:
    if objects.is_file(folder / _MARKER):
        return False
    names = {name for name in objects.names_in(folder) if not name.endswith(".draft")}
    if not names <= {*_HANDLERS, _METADATA}:  # It may be someone else's.
        return False
    # On a disk, older releases of Orbax committed with no marker. They noted the time.
    metadata = objects.get(folder / _METADATA) if _METADATA in names else None
    try:
        return not json.loads(metadata or b"{}").get("commit_timestamp_nsecs")
    except (ValueError, AttributeError):
        return False
