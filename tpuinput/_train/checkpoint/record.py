"""What a checkpoint records about its run, and which checkpoint a run resumes from.

A checkpoint holds the weights, the optimizer's state and the position in the input, so a run that
is killed at any moment ends with the weights of an unbroken one. The exception is a Keras model
with dropout: tf-keras saves no random state, so a resumed run drops other units.

Each checkpoint is read in full before it is used. A run that resumes training skips a damaged one,
and trains its steps again. Anything else refuses, since it would use an older model.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tpuinput import Error, SpecError
from tpuinput._console import tell
from tpuinput._storage import objects
from tpuinput._storage.documents import check_version
from tpuinput._storage.places import Place
from tpuinput._train.holdout import Holdout
from tpuinput._train.job.frameworks import CHECKPOINT_NAMES
from tpuinput._train.job.time_split import PeriodName

FORMAT_VERSION = 6
KEPT = 3


@dataclasses.dataclass(frozen=True)
class RunRecord:
    settings: dict[str, Any]  # What must not change from one run of a model to the next, by name.
    rules: dict[str, dict[str, Any]]  # What turns files into ids, which must not change either.
    rules_version: int  # Of the rules for values.
    holdout: Holdout
    step: int = 0  # The steps taken in all epochs.
    epoch: int = 0  # The epochs finished.
    epoch_step: int = 0  # The steps taken in the epoch after those.
    reader: dict[str, Any] | None = None  # Its state after those steps; None between two epochs.
    ended_reader: dict[str, Any] | None = None  # Under --order_by, its state as an epoch ended.
    limits: dict[str, Any] | None = None  # Those that the trainer has raised; see `job/limits.py`.
    # No file that the weights were trained on, before a warm start too, is of a later period.
    last_period: PeriodName | None = None  # None if that is not known.

    @property
    def position(self) -> str:
        if self.epoch_step:
            return f"{self.epoch_step} steps into epoch {self.epoch + 1}"
        return f"the end of epoch {self.epoch}"

    def to_dict(self) -> dict[str, Any]:
        """Returns the record as a checkpoint stores it, in JSON."""
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "RunRecord":
        """Reads what `to_dict` gave, in any release up to this one."""
        fields = dict(stored)
        version = fields.pop("format_version")
        check_version("checkpoint", version, FORMAT_VERSION)
        fields.pop("mixes_files", None)  # Formats 2 and 3. The reader's state has the order.
        if version < 3:
            fields |= _added_in_format_3(fields.get("rules", {}))  # Format 1 has no rules.
        if period := fields.get("last_period"):
            columns, values, seconds = period
            fields["last_period"] = PeriodName(tuple(columns), tuple(values), seconds)
        holdout = fields.pop("holdout")
        return cls(**fields, holdout=Holdout(**holdout | {"columns": tuple(holdout["columns"])}))


def _added_in_format_3(rules: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Earlier runs read values by the first rules, and held rows out by their ids."""
    sizes = {
        place.removeprefix('feature "')[:-1]: keys["vocabulary"]["size"]
        for place, keys in rules.items()
        if "vocabulary" in keys
    }
    if "hash_floats" in rules.get("[data]", {}):
        rules = rules | {"[data]": rules["[data]"] | {"hash_booleans": "as_written"}}
    holdout = {"columns": [], "vocabulary_sizes": sizes}
    return {"rules": rules, "rules_version": 1, "holdout": holdout}


class FoundCheckpoint(NamedTuple):
    path: str  # As it may be shown.
    record: RunRecord
    damage: tuple[str, ...] = ()  # What is wrong with each newer checkpoint.

    def refuse_if_outdated(self) -> None:
        """Only a run that trains the lost steps again may use an older checkpoint."""
        if self.damage:
            raise SpecError(
                f'{self.damage[0]}. The newest intact checkpoint is "{self.path}", an older model. '
                "Copy the damaged one again, or rerun its training command to redo the lost steps. "
                "To use the older model, delete the newer checkpoints' files."
            )


class DamageError(Exception):
    """A checkpoint's files are wrong or missing. A failure of the storage is never this."""


def steps_in(folder: Place, names: Sequence[str], framework: str) -> list[int]:
    """Returns the steps of the checkpoints among a folder's names, in order."""
    steps = {
        owner: sorted(int(found[1]) for found in map(pattern.fullmatch, names) if found)
        for owner, pattern in CHECKPOINT_NAMES.items()
    }
    ours = steps.pop(framework)
    for owner in filter(steps.get, steps):
        raise SpecError(
            f'"{folder}" holds checkpoints of --framework={owner}. Pass that, or use another '
            "--model_dir."
        )
    return ours


@contextlib.contextmanager
def as_damage(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except kinds as error:
        raise DamageError(getattr(error, "message", None) or str(error)) from None


@contextlib.contextmanager
def dispensable(place: Place, what: str) -> Iterator[None]:
    """Only warns if the storage fails, for work that the next save does again."""
    try:
        with objects.naming(place, what):
            yield
    except SpecError as error:
        tell(f"warning: {error}")


def newest_whole(
    places: Sequence[Place], read: Callable[[Place], RunRecord]
) -> FoundCheckpoint | None:
    """Returns the last checkpoint for which `read` raises no `DamageError`, with its record."""
    problems = []
    for place in reversed(places):
        try:
            with objects.naming(place, " cannot be read"):
                record = read(place)
        except DamageError as error:
            reason = str(error)[:300]
            problems.append(f'"{place}" is damaged, or is not a checkpoint of ours ({reason})')
            continue
        return FoundCheckpoint(str(place), record, tuple(problems))
    if problems:
        raise none_whole(problems[0])
    return None


def none_whole(problem: str) -> SpecError:
    """Returns the error for a folder that had checkpoints, and has none to resume from."""
    return SpecError(
        f"{problem}, and no earlier one is whole. Copy it again, or use another --model_dir."
    )
