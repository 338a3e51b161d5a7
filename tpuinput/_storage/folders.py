"""Folders that hold more than their data: tables with a log, and strays."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from urllib.parse import unquote

from tpuinput._spec.errors import SpecError
from tpuinput._storage.files import File
from tpuinput._storage.remote.trees import FolderTree

_NO_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|notice|manifest|changelog)(\.\w+)?|(dataset_info|state|features)\.json"
    r"|.*\.(md|toml|ya?ml|py|ipynb|sh|pbtxt|crc|md5|sha\d+|html|index|idx|tmp|bak)"
)


def check_strays(files: Sequence[File]) -> None:
    """Refuses a file such as a README, or a compressed copy; and marks files with rare endings."""
    names = [file.path.rpartition("/")[2] for file in files]
    endings = [name[name.rfind(".") :] if "." in name else "" for name in names]
    each = list(zip(files, names, endings, strict=True))
    data = [(file, ending) for file, name, ending in each if not _NO_DATA.fullmatch(name)]
    counts, by_path = Counter(ending for _, ending in data), {file.path: file for file in files}
    usual = max(counts, key=counts.__getitem__, default="")
    folders = {os.path.dirname(file.name) for file, ending in data if ending == usual}
    common = next(iter(folders), ".") or "."
    while not all(f"{one}/".startswith(f"{common}/") for one in folders) and common != ".":
        common = os.path.dirname(common).rstrip("/") or "."
    pattern = f", such as {common}/{'**/' * (len(folders) > 1)}*{usual}" * bool(usual)
    advice = f"If it is not data, move it, or pass a pattern that leaves it out{pattern}."
    for file, name, ending in each:
        if file.size and data and _NO_DATA.fullmatch(name):
            reason = "is among the data files, but its name suggests that it is not data"
            raise SpecError(f"{file.name} {reason}. {advice}")
        if ending in (".gz", ".zst", ".bz2") and (plain := by_path.get(file.path[: -len(ending)])):
            raise SpecError(
                f"{plain.name} and {file.name} seem to hold the same rows. Move one, or pass a "
                "pattern that leaves it out. To read both, name the files one by one."
            )
        file.if_stray = advice * (len(counts) > 1 and counts[ending] < max(counts[usual], 2))


def check_logs(files: Sequence[File], tree: FolderTree) -> None:
    """Refuses the files of a table whose log says that not all their rows count."""
    roots: dict[str, list[str]] = {}
    for file in files:
        folder = re.sub(r"(/[^/]*=[^/]*)*/[^/]*$", "", file.path)
        roots.setdefault(folder, []).append(file.path.removeprefix(f"{folder}/"))

    def listed(folder: str, ending: str) -> list[str]:
        with suppress(NotADirectoryError, PermissionError):
            return sorted(info.path for info in tree.listed(folder) if info.path.endswith(ending))
        return []

    read = tree.read
    for root, paths in roots.items():
        kind, above = "", root.removesuffix("/data")
        if log := listed(f"{root}/_delta_log", ""):
            kind = "" if _live_in_delta(log, read).issuperset(paths) else "a Delta"
        elif sum(len(listed(f"{root}/.hoodie{one}", "commit")) for one in ("", "/timeline")) > 1:
            kind = "a Hudi"
        elif above != root or root.endswith("/metadata"):
            states = listed(f"{above.removesuffix('/metadata')}/metadata", ".metadata.json")
            removes = rb'"operation"\s*:\s*"(?!append)'
            if states and (above == root or any(re.search(removes, read(one)) for one in states)):
                kind = "an Iceberg"
        if kind:
            scheme = re.match(r"(\w+://)?", files[0].name)
            raise SpecError(
                f"{scheme and scheme[0]}{root} is {kind} table, whose log removes some of its "
                "files or rows. Export its current rows as plain Parquet, and pass that."
            )


def _live_in_delta(log: Sequence[str], read: Callable[[str], bytes]) -> set[str]:
    """Returns the files that are known to count whole. A log that was cut short tells of fewer."""
    live: set[str] = set()
    for path in (path for path in log if re.search(r"/\d{20}\.json$", path)):
        try:
            actions = [json.loads(line) for line in read(path).splitlines() if line]
            live -= {unquote(one["remove"]["path"]) for one in actions if "remove" in one}
            added = (one["add"] for one in actions if "add" in one)
            live |= {unquote(one["path"]) for one in added if not one.get("deletionVector")}
        except (AttributeError, KeyError, TypeError, ValueError):
            return set()
    return live
