"""A run's figures, for TensorBoard."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tensorboardX import SummaryWriter

from tpuinput._storage import objects
from tpuinput._storage.places import Place
from tpuinput._train.backend import Backend
from tpuinput._train.checkpoint.record import dispensable


class Scalars:
    """Writes into --model_dir, on the chief. A bucket's files cannot grow, so it gets copies."""

    def __init__(self, backend: Backend, step: int) -> None:
        model_dir = backend.job.options.model_dir if backend.chief else None
        self._folder = Place.of(model_dir or "") / "tensorboard"
        self._local = None if self._folder.is_local else tempfile.mkdtemp()
        self._writer = SummaryWriter(
            self._local or self._folder.path,
            purge_step=step + 1,  # It hides what a killed run wrote after its last checkpoint.
            flush_secs=10,
            filename_suffix=f".{os.getpid()}.{step}",
            write_to_disk=bool(model_dir),
        )

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        for tag, value in figures.items():
            self._writer.add_scalar(tag, value, step)

    def flush(self) -> None:
        """Brings --model_dir up to date."""
        self._writer.flush()
        for file in Path(self._local).iterdir() if self._local else ():
            with dispensable(self._folder / file.name, " is not up to date"):
                objects.put(self._folder / file.name, file.read_bytes())

    def close(self) -> None:
        self._writer.close()
        self.flush()
        if self._local:
            shutil.rmtree(self._local)
