"""A folder that gets its name only once it is whole."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from tpuinput._spec.errors import SpecError

LAST_FILE = "config.toml"


class DraftFolder(NamedTuple):
    system: fs.FileSystem
    path: str

    @property
    def is_local(self) -> bool:
        return isinstance(self.system, fs.LocalFileSystem)

    def write(self, name: str, content: bytes) -> None:
        self.system.create_dir(f"{self.path}/{name}".rpartition("/")[0])
        with self.system.open_output_stream(f"{self.path}/{name}", compression=None) as stream:
            stream.write(content)


@contextlib.contextmanager
def drafting(out: str) -> Iterator[DraftFolder]:
    """Yields a folder beside `out`, which readers skip by its name. It becomes `out` at the end."""
    draft = None
    try:
        if "://" in out:
            system, path = fs.FileSystem.from_uri(out)
        else:
            system, path = fs.LocalFileSystem(), os.path.realpath(os.path.expanduser(out))
        path, kind = path.rstrip("/"), system.get_file_info(path).type
        is_empty = kind == fs.FileType.Directory and not system.get_file_info(fs.FileSelector(path))
        if kind != fs.FileType.NotFound and not is_empty:
            raise SpecError(f"{out} exists, and is no empty folder. Remove it, or name a new one.")
        above, _, name = path.rpartition("/")
        draft = DraftFolder(system, f"{above}/_{name}.unfinished-{uuid.uuid4().hex[:8]}")
        system.create_dir(f"{draft.path}/data")
        yield draft
        _publish(draft, path)
    except (OSError, pa.ArrowInvalid) as error:
        raise SpecError(f"{out} cannot be written: {error}") from None
    finally:
        if draft:
            with contextlib.suppress(OSError):
                draft.system.delete_dir(draft.path)


def _publish(draft: DraftFolder, path: str) -> None:
    found = draft.system.get_file_info(fs.FileSelector(draft.path, recursive=True))
    files = [info.path for info in found if info.is_file]
    if draft.is_local:
        for file in files:
            with open(file, "rb") as written:
                os.fsync(written.fileno())
        os.rename(draft.path, path)
        return
    # A bucket cannot rename a folder. Without its config, which goes last, this one cannot be read.
    for folder in (info.path for info in found if not info.is_file):
        draft.system.create_dir(path + folder.removeprefix(draft.path))
    for file in sorted(files, key=lambda file: file.endswith(LAST_FILE)):
        draft.system.move(file, path + file.removeprefix(draft.path))
