"""Folders that hold more than their data: tables with a log, and strays."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from pyarrow import fs

from tpuinput._sources.blocks import STRAY
from tpuinput._spec.errors import SpecError
from tpuinput._storage.files import File

_NO_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|notice|manifest|changelog)(\.\w+)?|(dataset_info|state|features)\.json"
    r"|.*\.(md|toml|ya?ml|py|ipynb|sh|pbtxt|crc|md5|sha\d+|html|index|idx|tmp|bak)"
)


def check_strays(files: Sequence[File]) -> None:
    """Refuses a file of a folder that is no data by its name, and marks those that may be none."""
    names = [file.path.rpartition("/")[2] for file in files]
    endings = [name.rpartition(".")[2] if "." in name else "" for name in names]
    counts, has_data = Counter(endings), not all(map(_NO_DATA.fullmatch, names))
    usual = max(counts.values())
    for file, name, ending in zip(files, names, endings, strict=True):
        if file.size and has_data and _NO_DATA.fullmatch(name):
            raise SpecError(
                f"{file.name} lies among the data files, but its name is not one's. {STRAY}"
            )
        file.is_odd = len(counts) > 1 and counts[ending] < max(usual, 2)


def check_logs(files: Sequence[File]) -> None:
    """Refuses the files of a table whose log says that not all their rows count."""
    roots: dict[str, list[str]] = {}
    for file in files:
        folder = re.sub(r"(/[^/]*=[^/]*)*/[^/]*$", "", file.path)
        roots.setdefault(folder, []).append(file.path.removeprefix(f"{folder}/"))
    system = files[0].system

    def listed(folder: str, ending: str) -> list[str]:
        with suppress(NotADirectoryError, PermissionError):
            found = system.get_file_info(fs.FileSelector(folder, allow_not_found=True))
            return sorted(info.path for info in found if info.path.endswith(ending))
        return []

    def read(path: str) -> bytes:
        with system.open_input_stream(path) as stream:
            return bytes(stream.read())

    for root, own in roots.items():
        kind, above = "", root.removesuffix("/data")
        if log := listed(f"{root}/_delta_log", ""):
            kind = "" if _live_in_delta(log, read).issuperset(own) else "a Delta"
        elif (
            len(listed(f"{root}/.hoodie", "commit") + listed(f"{root}/.hoodie/timeline", "commit"))
            > 1
        ):
            kind = "a Hudi"
        elif above != root or root.endswith("/metadata"):
            states = listed(f"{above.removesuffix('/metadata')}/metadata", ".metadata.json")
            removes = rb'"operation"\s*:\s*"(?!append)'
            if states and (above == root or any(re.search(removes, read(one)) for one in states)):
                kind = "an Iceberg"
        if kind:
            raise SpecError(
                f"{root} is {kind} table, whose log removes some of its files or rows. Export its "
                "current rows as plain Parquet, and pass that."
            )


def _live_in_delta(log: Sequence[str], read: Callable[[str], bytes]) -> set[str]:
    """Returns the files that are known to count whole. A log that was cut short tells of fewer."""
    live: set[str] = set()
    for path in (path for path in log if re.search(r"/\d{20}\.json$", path)):
        try:
            actions: list[Any] = [json.loads(line) for line in read(path).splitlines() if line]
            live -= {unquote(one["remove"]["path"]) for one in actions if "remove" in one}
            added = (one["add"] for one in actions if "add" in one)
            live |= {unquote(one["path"]) for one in added if not one.get("deletionVector")}
        except (AttributeError, KeyError, TypeError, ValueError):
            return set()
    return live
