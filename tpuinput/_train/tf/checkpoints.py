"""Checkpoints: the model, and in the same files the place in the input that it has reached."""

import json
import os
import re
from collections.abc import Mapping

import tensorflow as tf

from tpuinput._train.checkpoint import record as records
from tpuinput._train.checkpoint.record import KEPT, FoundCheckpoint, RunRecord
from tpuinput._train.tf.model import ModelPart

_RECORD_KEY = "record/.ATTRIBUTES/VARIABLE_VALUE"


class TfCheckpoints:
    """A run's checkpoints. They are found by their files, so TensorFlow's list may be damaged."""

    def __init__(self, path: str) -> None:
        self._path, self._listing = path, os.path.join(path, "checkpoint")

    def newest(self) -> FoundCheckpoint | None:
        steps, listed = self._steps(), self._listed_step()
        if listed is not None and listed in steps:  # A user may have set it back.
            steps = [step for step in steps if step <= listed]
        damage = (tf.errors.OpError, RuntimeError, ValueError, IndexError)
        found = records.newest_whole(list(map(self._prefix, steps)), _read_whole, damage)
        if not found and listed is not None:
            raise records.none_whole(f'"{self._path}" lists a checkpoint that is not there')
        return found

    def attach(
        self, state: Mapping[str, ModelPart], path: str | None, io_device: str | None = None
    ) -> None:
        """Takes what is to be saved, and loads the checkpoint at `path` into it."""
        if self._path:
            tf.io.gfile.makedirs(self._path)
        self._record = tf.Variable("", trainable=False)
        self._checkpoint = tf.train.Checkpoint(record=self._record, **state)
        if path:
            self._checkpoint.read(path, tf.train.CheckpointOptions(io_device)).expect_partial()

    def write(self, prefix: str, io_device: str | None = None) -> str:
        """Writes what is attached to any place. By default each host writes its own part."""
        return str(self._checkpoint.write(prefix, tf.train.CheckpointOptions(io_device)))

    def save(self, record: RunRecord) -> str:
        """Writes a checkpoint and returns its path. Cut short, it leaves the last one newest."""
        self._record.assign(json.dumps(record.to_dict()))
        path = self.write(self._prefix(record.step))
        steps = [step for step in self._steps() if step <= record.step]
        names = [f"ckpt-{step}" for step in steps[-KEPT:]]
        state = tf.compat.v1.train.generate_checkpoint_state_proto("/", names[-1], names)
        with tf.io.gfile.GFile(f"{self._listing}.draft", "w") as draft:
            draft.write(str(state))
        tf.io.gfile.rename(f"{self._listing}.draft", self._listing, overwrite=True)
        old = tuple(f"ckpt-{step}." for step in steps[:-KEPT])
        # The index goes first, so that a checkpoint is never found without its data.
        for name in sorted(tf.io.gfile.listdir(self._path), reverse=True):
            if name.startswith(old):
                tf.io.gfile.remove(os.path.join(self._path, name))
        return path

    def _prefix(self, step: int) -> str:
        return os.path.join(self._path, f"ckpt-{step}")

    def _steps(self) -> list[int]:
        names = tf.io.gfile.listdir(self._path) if tf.io.gfile.isdir(self._path) else []
        return records.steps_in(self._path, names, "tensorflow")

    def _listed_step(self) -> int | None:
        """Returns the step that the list names, -1 if it names none, or None with no list."""
        if not tf.io.gfile.exists(self._listing):
            return None
        with tf.io.gfile.GFile(self._listing, "rb") as file:
            found = re.match(rb'model_checkpoint_path: ".*ckpt-(\d+)"', file.read())
        return int(found[1]) if found else -1


def _read_whole(path: str) -> RunRecord:
    """Reads every tensor, one at a time, since only that checks its checksum."""
    reader = tf.train.load_checkpoint(path)
    for key in reader.get_variable_to_shape_map():
        reader.get_tensor(key)
    return RunRecord.from_dict(json.loads(reader.get_tensor(_RECORD_KEY)))
