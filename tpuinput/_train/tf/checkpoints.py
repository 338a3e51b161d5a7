"""TensorFlow's checkpoints: the model, and in the same files the position in the input.

TensorFlow treats a path with `[` or a backslash as a pattern, so such a checkpoint is restored from
a temporary copy. It also reports a failing bucket just as it reports damage, so a checkpoint in a
bucket counts as damaged only once a local copy of it fails too.
"""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping

import tensorflow as tf

from tpuinput._storage import objects, retries
from tpuinput._storage.places import Place
from tpuinput._train.checkpoint import copies
from tpuinput._train.checkpoint import record as records
from tpuinput._train.checkpoint.record import KEPT, FoundCheckpoint, RunRecord
from tpuinput._train.job.frameworks import direct_path, matches_itself
from tpuinput._train.tf.model import ModelPart

_RECORD_KEY = "record/.ATTRIBUTES/VARIABLE_VALUE"
_OF_STEP = re.compile(r"ckpt-(\d+)(\.index.*|\.data-.*|_temp)")


class TfCheckpoints:
    """A run's checkpoints. They are found by their files, so TensorFlow's list may be damaged."""

    def __init__(self, path: str) -> None:
        self._run = Place.of(path)
        self._listing = self._run / "checkpoint"
        self._copies: dict[str, tempfile.TemporaryDirectory[str]] = {}

    def newest(self) -> FoundCheckpoint | None:
        with objects.naming(self._run, " cannot be read"):
            names = objects.names_in(self._run)
            listed = self._listed_step() if self._listing.name in names else None
        steps = records.steps_in(self._run, names, "tensorflow")
        if listed is not None and listed in steps:  # A user may have set it back.
            steps = [step for step in steps if step <= listed]
        prefixes = list(map(self._prefix, steps))
        found = records.newest_whole(prefixes, lambda prefix: self._read(prefix, names))
        if not found and listed is not None:
            raise records.none_whole(f'"{self._run}" lists a checkpoint that is not there')
        return found

    @contextlib.contextmanager
    def opened(self, path: str) -> Iterator[str]:
        """Yields where TensorFlow can read, this once, the checkpoint that `newest` found."""
        place, copy = Place.of(path), self._copies.pop(path, None)
        with (
            copy or contextlib.nullcontext(),
            objects.naming(place, " cannot be read"),
            _as_os_errors(),
        ):
            yield os.path.join(copy.name, place.name) if copy else direct_path(place) or path

    def attach(
        self, state: Mapping[str, ModelPart], path: str | None, io_device: str | None = None
    ) -> None:
        """Takes what is to be saved, and loads the checkpoint at `path` into it."""
        self._record = tf.Variable("", trainable=False)
        self._checkpoint = tf.train.Checkpoint(record=self._record, **state)
        if path:
            self._checkpoint.read(path, tf.train.CheckpointOptions(io_device)).expect_partial()

    def write(self, prefix: str, io_device: str | None = None) -> str:
        """Writes what is attached to any place. By default each host writes its own part."""
        if Place.of(prefix).is_local:
            os.makedirs(os.path.dirname(prefix), exist_ok=True)
        # Given a string, TensorFlow makes the folder, which takes rights to the bucket itself.
        self._checkpoint.write(tf.constant(prefix), tf.train.CheckpointOptions(io_device))
        return prefix

    def save(self, record: RunRecord) -> str:
        """Writes a checkpoint and returns its path. Cut short, it leaves the last one newest."""
        self._record.assign(json.dumps(record.to_dict()))
        prefix = self._prefix(record.step)
        with objects.naming(prefix, " cannot be written"):
            self._write_at(prefix)
            names = objects.names_in(self._run)
            steps = records.steps_in(self._run, names, "tensorflow")
            kept = [step for step in steps if step <= record.step][-KEPT:]
            listed = [self._prefix(step).name for step in kept]
            state = tf.compat.v1.train.generate_checkpoint_state_proto("/", prefix.name, listed)
            objects.put(self._listing, str(state).encode())
        with records.dispensable(self._run, " keeps its old checkpoints for now"):
            # The index goes first, so that a checkpoint is never found without its data.
            for found in filter(None, map(_OF_STEP.fullmatch, reversed(names))):
                if (step := int(found[1])) <= record.step and found[2] == "_temp":
                    objects.remove_folder(self._run / found[0])
                elif step <= record.step and step not in kept:
                    objects.remove(self._run / found[0])
        return str(prefix)

    def _write_at(self, prefix: Place) -> None:
        # At a bucket's top, TensorFlow would ask about the bucket itself.
        is_top = not prefix.is_local and "/" not in self._run.rest
        folder = self._run / f"{prefix.name}_temp" if is_top else self._run
        with copies.writing(folder, last=f"{prefix.name}.index") as path:

            def write() -> None:
                with _as_os_errors():
                    self.write(os.path.join(path, prefix.name))

            if Place.of(path).is_local:
                write()
            else:
                retries.retried(write, prefix)
        for name in objects.files_in(folder) if is_top else ():  # The index comes last.
            if name.startswith(f"{prefix.name}."):
                objects.move(folder / name, self._run / name)

    def _prefix(self, step: int) -> Place:
        return self._run / f"ckpt-{step}"

    def _listed_step(self) -> int:
        """Returns the step that the list names, or -1 if it names none."""
        text = objects.get(self._listing) or b""
        found = re.match(rb'model_checkpoint_path: ".*ckpt-(\d+)"', text)
        return int(found[1]) if found else -1

    def _read(self, prefix: Place, names: list[str]) -> RunRecord:
        """TensorFlow reports a bucket's failure as it does damage, so a local copy decides."""
        path = direct_path(prefix) or ""
        if is_direct := bool(path) and matches_itself(path):
            try:
                return _read_whole(path)
            except records.DamageError:
                if prefix.is_local:
                    raise
        files = [name for name in names if name.startswith(f"{prefix.name}.")]
        copy = copies.downloaded(self._run, files)
        with contextlib.ExitStack() as removal:
            removal.push(copy)
            record = _read_whole(os.path.join(copy.name, prefix.name))
            if not is_direct:
                self._copies[str(prefix)] = copy
                removal.pop_all()
        return record


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (tf.errors.PermissionDeniedError, tf.errors.UnauthenticatedError) as error:
        raise PermissionError(_cause_of(error)) from None
    except tf.errors.ResourceExhaustedError:  # It may be the device's, for `limits.advising`.
        raise
    except tf.errors.OpError as error:
        raise OSError(_cause_of(error)) from None


def _cause_of(error: tf.errors.OpError) -> str:
    return re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message)


def _read_whole(path: str) -> RunRecord:
    """Reads every tensor, one at a time, since only that checks its checksum."""
    with records.as_damage(tf.errors.OpError, RuntimeError, ValueError, IndexError):
        reader = tf.train.load_checkpoint(path)
        for key in reader.get_variable_to_shape_map():
            reader.get_tensor(key)
        return RunRecord.from_dict(json.loads(reader.get_tensor(_RECORD_KEY)))
