"""What a checkpoint says about its run, and which one a run goes on from."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import tpuinput
from trainer.holdout import Holdout
from trainer.options import say

FORMAT_VERSION = 3
KEPT = 3
_NAMES = {"tensorflow": re.compile(r"ckpt-(\d+)\.index"), "jax": re.compile(r"jax-(\d+)")}


@dataclasses.dataclass(frozen=True)
class Record:
    """What a checkpoint says about its run.

    Attributes:
        settings: What must not change from one run of a model to the next, by name.
        rules: Likewise, what turns files into ids. Format 1 has none.
        mixes_files: Whether the run shuffles over all the files. Format 1 shuffled in windows.
        step: The steps taken in all epochs.
        epoch: The epochs finished.
        epoch_step: The steps taken in the epoch after those.
        reader: The reader's state after those steps, or None between two epochs.
        rules_version: That of the rules for values. Up to format 2 they were the first.
        holdout: What decides the held-out rows. Up to format 2 their ids did.
    """

    settings: dict[str, Any]
    rules: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    mixes_files: bool = False
    step: int = 0
    epoch: int = 0
    epoch_step: int = 0
    reader: dict[str, Any] | None = None
    rules_version: int = 1
    holdout: Holdout = dataclasses.field(default_factory=Holdout)

    def to_dict(self) -> dict[str, Any]:
        """Returns the record as a checkpoint stores it, in JSON."""
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Record":
        """Reads what `to_dict` gave."""
        fields = dict(stored)
        version = fields.pop("format_version")
        if version > FORMAT_VERSION:
            raise tpuinput.SpecError(
                f"The checkpoint has format_version {version}, and this train.py reads up to "
                f"{FORMAT_VERSION}. Use the newer train.py that wrote it."
            )
        rules = fields.get("rules", {})
        if version < 3:
            sizes = {
                place.removeprefix('feature "')[:-1]: own["vocabulary"]["size"]
                for place, own in rules.items()
                if "vocabulary" in own
            }
            fields["holdout"] = {"columns": [], "vocabulary_sizes": sizes}
            if "hash_floats" in rules.get("[data]", {}):
                fields["rules"] = rules | {
                    "[data]": rules["[data]"] | {"hash_booleans": "as_written"}
                }
        holdout = fields.pop("holdout")
        return cls(**fields, holdout=Holdout(**holdout | {"columns": tuple(holdout["columns"])}))


def steps_in(folder: str, names: Sequence[str], framework: str) -> list[int]:
    """Returns the steps of the checkpoints among a folder's names, in order."""
    steps = {
        owner: sorted(int(found[1]) for found in map(pattern.fullmatch, names) if found)
        for owner, pattern in _NAMES.items()
    }
    own = steps.pop(framework)
    for owner in filter(steps.get, steps):
        raise tpuinput.SpecError(
            f'"{folder}" holds checkpoints of --framework={owner}. Pass that, or use another '
            "--model_dir."
        )
    return own


def newest_whole(
    paths: Sequence[str], read: Callable[[str], Record], damage: tuple[type[Exception], ...]
) -> tuple[str, Record] | None:
    """Returns the last path that can be read, with its record. `damage` is what `read` raises."""
    problems = []
    for path in reversed(paths):
        try:
            record = read(path)
        except tpuinput.Error:
            raise
        except damage as error:
            reason = (getattr(error, "message", None) or str(error))[:300]
            problems.append(f'"{path}" is damaged, or is not a checkpoint of train.py ({reason})')
            continue
        for problem in problems:
            say(f"warning: {problem}. Going on from the one before it.")
        return path, record
    if problems:
        raise none_whole(problems[0])
    return None


def none_whole(problem: str) -> tpuinput.SpecError:
    """Returns the error for a folder that had checkpoints, and has none to go on from."""
    return tpuinput.SpecError(
        f"{problem}, and no earlier one is whole. Copy it again, or use another --model_dir."
    )
