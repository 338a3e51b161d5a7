"""The TPU compiler behind a child process, so that its aborts and its state stay out of ours."""

import importlib.metadata
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing import Pipe
from pathlib import Path
from typing import NamedTuple

import jax

from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import Error, SpecError
from tpuinput._spec.grids import chip_grids
from tpuinput._spec.topology import parse_tpu

OPTIMIZERS = {
    "sgd": "SGDOptimizerSpec",
    "adagrad": "AdagradOptimizerSpec",
    "adagrad_momentum": "AdagradMomentumOptimizerSpec",
    "adam": "AdamOptimizerSpec",
    "ftrl": "FTRLOptimizerSpec",
}
Step = Callable[[jax.sharding.Mesh], jax.stages.Lowered]
_CHILD = ("-m", "tpuinput.jax._compile.child")


class Verdict(NamedTuple):
    """The compiler's answer for one plan."""

    refusal: str | None = None
    hbm_bytes: int = 0


def compiler_version() -> str:
    """Returns the name and version of the installed compiler, without loading it."""
    for name in ("libtpu", "libtpu-nightly"):
        try:
            return f"{name} {importlib.metadata.version(name)}"
        except importlib.metadata.PackageNotFoundError:
            continue
    raise Error(
        "The compile check needs libtpu, the TPU compiler, which runs on x86-64 Linux. "
        'Install it with: pip install "tpuinput[compile]"'
    )


def slice_shape(tpu: str) -> str:
    """Returns the grid of a slice's chips as libtpu names it, such as `v5p:4x4x4` for v5p-128."""
    return f"{parse_tpu(tpu)[0].name}:{chip_grids(tpu)[0]}"


class Compiler:
    """Compiles plans for one TPU, and starts a new child when the compiler has killed the last."""

    def __init__(self, tpu: str, optimizer: str, timeout: float) -> None:
        self._tpu, self._optimizer = tpu, optimizer
        self._deadline = time.monotonic() + timeout
        self._child: subprocess.Popen[bytes] | None = None
        self._folder = tempfile.TemporaryDirectory(prefix="tpuinput-compile-")
        self._log = Path(self._folder.name, "child.log")

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def compile(self, plan: Plan | Step) -> Verdict:
        """Returns the verdict. Raises `TimeoutError` once the time is spent."""
        if self._child is None:
            self._start()
            failure = self._ask(None).refusal
            if failure:
                raise Error(f"The TPU compiler did not start for {self._tpu}: {failure}")
        return self._ask(plan)

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs, self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-P", *_CHILD, self._tpu, self._optimizer, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment(),
                pass_fds=[theirs.fileno()],
            )

    def _environment(self) -> dict[str, str]:
        # On a TPU machine, the inherited settings describe that machine and not the named slice.
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TPU_", "MEGASCALE_")) or name == "TPU_LIBRARY_PATH"
        }
        return inherited | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(folder) for folder in sys.path),
            "JAX_PLATFORMS": "cpu",
            # Without these four, libtpu asks a cloud metadata server.
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": self._tpu,
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
            "TPU_LOG_DIR": self._folder.name,
            # No chip is opened, so a job or another check may hold libtpu's lock meanwhile.
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }

    def _ask(self, plan: Plan | Step | None) -> Verdict:
        try:
            if plan is not None:
                self._connection.send(plan)
            if not self._connection.poll(max(self._deadline - time.monotonic(), 0)):
                raise TimeoutError
            verdict: Verdict | SpecError = self._connection.recv()
        except (EOFError, ConnectionError):
            return Verdict(refusal=self._last_words())
        if isinstance(verdict, SpecError):
            raise verdict
        return verdict

    def _last_words(self) -> str:
        self._stop()
        lines = self._log.read_text(errors="replace").strip().splitlines()
        fatal = (line.partition("] ")[2] for line in lines if re.match(r"F\d{4} ", line))
        words = next(fatal, lines[-1] if lines else "no message; it may have run out of memory")
        return f"its process died ({words})"

    def _stop(self) -> None:
        if self._child is not None:
            self._connection.close()
            self._child.kill()
            self._child.wait()
            self._child = None
