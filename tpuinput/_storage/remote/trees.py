"""Lists folders. A bucket has none, so all the names below a prefix are fetched at once.

The prefix is the last folder of a pattern that has no wildcard. A request gives a thousand names,
which are matched in memory. On GCS that includes every subfolder, even for `gs://bucket/*.gz`,
since Arrow sees a folder only by its files.
"""

from collections.abc import Callable
from typing import TypeVar

from pyarrow import fs

from tpuinput._storage.pins import kind_of
from tpuinput._storage.retries import retried

_FLAT = ("gcs", "s3", "abfs")
_T = TypeVar("_T")


class FolderTree:
    """One look at a file system. `name` is for messages."""

    def __init__(self, system: fs.FileSystem, name: str) -> None:
        self.system, self._name, self._kind = system, name, kind_of(system)
        self._root: str | None = None
        self._below: dict[str, dict[tuple[str, bool], fs.FileInfo]] = {}

    def info(self, path: str) -> fs.FileInfo:
        # Asking about a bucket would take rights to it.
        if self.system.type_name in _FLAT and "/" not in path:
            return fs.FileInfo(path, fs.FileType.Directory)
        info = self._asked(lambda: self.system.get_file_info(path))
        if self._kind == "gcs" and info.type == fs.FileType.NotFound:
            self.load(path)  # Arrow says the same of a folder that it failed to list.
            return fs.FileInfo(path, fs.FileType.Directory) if self.listed(path) else info
        return info

    def read(self, path: str) -> bytes:
        def whole() -> bytes:
            with self.system.open_input_stream(path) as stream:
                return bytes(stream.read())

        return self._asked(whole)

    def load(self, root: str, may_enter: Callable[[str], bool] = lambda name: True) -> None:
        """Prepares for a walk from a folder, into those of its own whose names are accepted."""
        if self._kind not in _FLAT or self._is_loaded(root):
            return
        # One level of GCS, as Arrow lists it, lacks the folders that no marker object stands for.
        infos = self.listed(root, recursive=self._kind == "gcs")
        if self._kind != "gcs":
            if not any(not info.is_file and may_enter(info.base_name) for info in infos):
                self._below = {root: {(info.path, info.is_file): info for info in infos}}
                if all(info.is_file for info in infos):
                    self._root = root
                return
            infos = self.listed(root, recursive=True)
        self._root, self._below = root, {root: {}}
        for info in infos:
            while len(info.path) > len(root):
                is_known = (folder := info.path.rpartition("/")[0]) in self._below
                self._below.setdefault(folder, {})[info.path, info.is_file] = info
                if is_known:
                    break
                info = fs.FileInfo(folder, fs.FileType.Directory)

    def listed(self, folder: str, *, recursive: bool = False) -> list[fs.FileInfo]:
        """Returns what a folder holds, in no order; nothing if it is missing."""
        if self._is_loaded(folder) or (folder in self._below and not recursive):
            infos = list(self._below.get(folder, {}).values())
            inner = [info.path for info in infos if recursive and not info.is_file]
            return infos + [one for path in inner for one in self.listed(path, recursive=True)]
        selector = fs.FileSelector(folder, allow_not_found=True, recursive=recursive)
        return self._asked(lambda: list(self.system.get_file_info(selector)))

    def _is_loaded(self, folder: str) -> bool:
        return self._root is not None and f"{folder}/".startswith(f"{self._root}/".lstrip("/"))

    def _asked(self, action: Callable[[], _T]) -> _T:
        return action() if self._kind == "local" else retried(action, self._name)
