"""Limits files: fitted limits as JSON, with the job that they were fitted for."""

import dataclasses
import json
from typing import Any

from tpuinput._plan.limits import ORDERS, Coverage, Limits
from tpuinput._plan.plan import FittedLimits, Plan, coverage_of, view_of
from tpuinput._plan.stack import members_of
from tpuinput._spec.checks import quoted, whole_number
from tpuinput._spec.errors import Error, SpecError, within
from tpuinput._storage.documents import PathLike, check_version, read_document, write_document
from tpuinput._storage.places import shown

FORMAT = "tpuinput-limits"
VERSION = 2  # It adds "holds_for". Limits with nothing to say there are still version 1.
MAX_LIMITS_BYTES = 64 * 2**20

_Json = str | int | float | list["_Json"] | dict[str, "_Json"] | None

_REFIT = "Fit limits for this job with `tpuinput profile --out`."


def save_limits(plan: Plan, path: PathLike) -> None:
    """Writes a plan's limits to a JSON file, which is replaced whole or not at all.

    The file records the job that the limits were fitted for: the topology, the batch size, and each
    stack's tables and features. That includes each table's size and a digest of its vocabulary, and
    each feature's `max_length` and `sequence`. It does not record dims, the layout or the overflow
    mode, so those may change.

    For limits from `profile`, the key `holds_for` also records the row orders, steps and rows that
    they cover. Limits from `fit_limits` have no such record, and `tpuinput check` warns about them.

    Args:
        plan: A plan with limits for every stack, from `profile` or `fit_limits`.
        path: The file's path or URI.

    Raises:
        SpecError: A stack has no limits, or the file cannot be written.

    Example:
        >>> import json, pathlib, tpuinput
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> limits = dict.fromkeys(["users", "movies"], tpuinput.Limits(64, 8))
        >>> tpuinput.save_limits(config.plan(limits=limits), "limits.json")
        >>> saved = json.loads(pathlib.Path("limits.json").read_text())
        >>> saved["global_batch_size"], saved["limits"]["users"]["max_ids_per_partition"]
        (1024, 64)
    """
    document = _job(plan)
    if unfitted := [name for name in plan.stacks if name not in plan.limits]:
        raise SpecError(f"The plan has no limits for {quoted(unfitted)}. Call fit_limits first.")
    document["limits"] = {name: dataclasses.asdict(one) for name, one in plan.limits.items()}
    if coverage := coverage_of(plan.limits):
        document |= {"version": VERSION, "holds_for": dataclasses.asdict(coverage)}
    write_document(path, json.dumps(document, indent=2) + "\n")


def load_limits(plan: Plan, *paths: PathLike) -> Plan:
    """Returns a copy of a plan that has the limits from one or more files.

    Args:
        plan: The job's plan. Any limits that it has are replaced.
        *paths: The paths or URIs of files from `save_limits` or `tpuinput profile --out`. Files
            from several hosts or data shards merge by taking the largest of each limit.

    Returns:
        The plan with its limits.

    Raises:
        SpecError: A file cannot be read, or was fitted for another topology, batch size, stacking,
            table or feature. The message names the first difference.

    Example:
        >>> import tpuinput
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> for path, sizes in [("a.json", (64, 8)), ("b.json", (32, 16))]:
        ...     limits = dict.fromkeys(["users", "movies"], tpuinput.Limits(*sizes))
        ...     tpuinput.save_limits(config.plan(limits=limits), path)
        >>> plan = tpuinput.load_limits(config.plan(), "a.json", "b.json")
        >>> plan.limits["users"] == tpuinput.Limits(64, 16)
        True
    """
    job = _job(plan)
    if not paths:
        raise SpecError("load_limits needs the path of at least one limits file.")
    files = [_load(path, job) for path in paths]
    merged = {name: _largest([file[name] for file in files]) for name in plan.stacks}
    return dataclasses.replace(plan, limits=FittedLimits(merged, _common(files)))


def _job(plan: Plan) -> dict[str, Any]:
    """Returns all that decides which partition an id falls in, and so what limits it needs."""
    view_of(plan)
    return {
        "format": FORMAT,
        "version": 1,
        "topology": dataclasses.asdict(plan.topology),
        "global_batch_size": plan.global_batch_size,
        "stacks": {
            name: {
                "tables": [
                    {"name": table.name, "vocabulary_size": table.vocabulary_size}
                    | ({"vocabulary": table.vocabulary_digest} if table.vocabulary_digest else {})
                    for table in stack.tables
                ],
                "features": {
                    member.path: {
                        "table": member.spec.table.name,
                        "max_length": member.spec.max_length,
                        "sequence": member.spec.sequence,
                    }
                    for member in members_of(stack)
                },
            }
            for name, stack in plan.stacks.items()
        },
    }


def _load(path: PathLike, job: dict[str, Any]) -> FittedLimits:
    text = read_document(path, "limits file", MAX_LIMITS_BYTES)
    with within(shown(path)):
        document = _parse(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise SpecError(f'This is not a limits file: its "format" is not "{FORMAT}". {_REFIT}')
        check_version("limits file", document.get("version"), VERSION)
        for key in ("topology", "global_batch_size", "stacks"):
            if difference := _difference(key, document.get(key), job[key]):
                raise SpecError(f"These limits are for another job: {difference}. {_REFIT}")
        limits = {name: _limits(name, document.get("limits")) for name in job["stacks"]}
        return FittedLimits(limits, _coverage(document.get("holds_for")))


def _coverage(section: Any) -> Coverage | None:
    if section is None:
        return None
    try:
        keys = ("steps", "rows", "total_rows")
        counts = (whole_number(f"holds_for.{key}", section[key], maximum=2**63) for key in keys)
        return Coverage(tuple(order for order in ORDERS if order in section["orders"]), *counts)
    except (KeyError, TypeError):
        keys_of_it = quoted(field.name for field in dataclasses.fields(Coverage))
        raise SpecError(f'"holds_for" must have the keys {keys_of_it}. {_REFIT}') from None


def _common(files: list[FittedLimits]) -> Coverage | None:
    """Returns what the largest of the files' limits hold for: what all of them do."""
    each = [file.coverage for file in files if file.coverage]
    if len(each) < len(files):
        return None
    return Coverage(
        tuple(order for order in ORDERS if all(order in one.orders for one in each)),
        min(one.steps for one in each),
        sum(one.rows for one in each),
        sum(one.total_rows for one in each),
    )


def _parse(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_float=_number)
    except Error:
        raise
    except (ValueError, RecursionError) as error:
        raise SpecError(f"This is not valid JSON: {error}. {_REFIT}") from None


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number  # Some JSON tools write 12 as 12.0.


def _without_repeats(pairs: list[tuple[str, _Json]]) -> dict[str, _Json]:
    found: dict[str, _Json] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise SpecError(f'"{key}" is given twice, with different values. Remove one.')
        found[key] = value
    return found


def _difference(place: str, saved: _Json, wanted: _Json) -> str:
    """Describes the first way in which the file differs from the job, or returns nothing."""
    if saved == wanted:
        return ""
    if isinstance(saved, list) and isinstance(wanted, list) and len(saved) == len(wanted):
        saved, wanted = ({str(i): x for i, x in enumerate(one)} for one in (saved, wanted))
    if not isinstance(saved, dict) or not isinstance(wanted, dict):
        return f"{place} is {saved!r:.200} in the file and {wanted!r:.200} in this job"
    # A key that holds null may be left out, as some JSON tools do.
    if lacking := [key for key in wanted if key not in saved and wanted[key] is not None]:
        return f"the file's {place} lack {quoted(lacking)}"
    if spare := [key for key in saved if key not in wanted]:
        return f"the file's {place} have {quoted(spare)}, and this job's do not"
    differences = (_difference(f"{place}.{key}", saved.get(key), wanted[key]) for key in wanted)
    return next(filter(None, differences), "")


def _limits(stack: str, section: Any) -> Limits:
    try:
        with within(f'stack "{stack}"'):
            return Limits(**section[stack])
    except (KeyError, TypeError):
        keys = quoted(field.name for field in dataclasses.fields(Limits))
        raise SpecError(f'"limits" must give stack "{stack}" the keys {keys}. {_REFIT}') from None


def _largest(limits: list[Limits]) -> Limits:
    sizes = [one.buffer_size_per_core or 0 for one in limits]
    return Limits(
        max(one.max_ids_per_partition for one in limits),
        max(one.max_unique_ids_per_partition for one in limits),
        max(sizes) if all(sizes) else None,  # None is room for every partition to be full.
    )
