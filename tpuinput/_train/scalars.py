"""A run's figures, for TensorBoard."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tensorboardX import SummaryWriter

from tpuinput._train.backend import Backend

FOLDER = "tensorboard"


class Scalars:
    """Writes into --model_dir, on the chief. A bucket's files cannot grow, so it gets copies."""

    def __init__(self, backend: Backend, step: int) -> None:
        self._backend = backend
        self._writer: SummaryWriter | None = None
        self._local: str | None = None
        if backend.chief and (model_dir := backend.job.options.model_dir):
            self._folder = os.path.join(model_dir, FOLDER)
            self._local = tempfile.mkdtemp() if "://" in self._folder else None
            # TensorBoard hides what a killed run wrote after its last checkpoint.
            self._writer = SummaryWriter(
                self._local or self._folder,
                purge_step=step + 1,
                flush_secs=10,
                filename_suffix=f".{os.getpid()}.{step}",
            )

    def __enter__(self) -> "Scalars":
        return self

    def __exit__(self, *_: object) -> None:
        if self._writer:
            self._writer.close()
        if self._local:
            self._copy(self._local)
            shutil.rmtree(self._local)

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        """Records figures by their tags."""
        if self._writer:
            for tag, value in figures.items():
                self._writer.add_scalar(tag, value, step)

    def flush(self) -> None:
        """Brings --model_dir up to date."""
        if self._writer and self._local:
            self._writer.flush()
            self._copy(self._local)

    def _copy(self, local: str) -> None:
        for file in Path(local).iterdir():
            self._backend.copy(file, os.path.join(self._folder, file.name))
