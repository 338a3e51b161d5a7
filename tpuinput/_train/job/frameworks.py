"""Which framework a job uses, and what must be set before it loads."""

import importlib.util
import os
import re

from tpuinput import Error, SpecError
from tpuinput._console import tell
from tpuinput._storage import objects
from tpuinput._storage.places import Place
from tpuinput._train.job.options import TrainOptions

CHECKPOINT_NAMES = {"tensorflow": re.compile(r"ckpt-(\d+)\.index"), "jax": re.compile(r"jax-(\d+)")}
JAX_CLUSTER = {
    "JAX_COORDINATOR_ADDRESS": "the first process's HOST:PORT",
    "JAX_NUM_PROCESSES": "their number",
    "JAX_PROCESS_ID": "this one's, from 0",
}
_EXTRAS = {"tensorflow": ("tf", "tensorflow_recommenders"), "jax": ("jax", "grain")}
# Where libtpu is installed, these keep it from its chips and from a metadata server.
_WITHOUT_TPU = {"TPU_LOAD_LIBRARY": "0", "TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}


def with_default_framework(options: TrainOptions) -> TrainOptions:
    """Where --framework is left out, takes the checkpoint's, or else the only one installed."""
    if "framework" in options.given:
        return options
    name = framework_of_checkpoints(options)
    if not name and not _is_installed("tensorflow") and _is_installed("jax"):
        tell("using --framework=jax, since the tf extra is not installed")
        name = "jax"
    return options.with_framework(name or options.framework)


def framework_of_checkpoints(options: TrainOptions) -> str | None:
    """Returns the framework whose checkpoints the run would start from, if there are any."""
    for folder in filter(None, (options.model_dir, options.warm_start)):
        try:
            entries = objects.names_in(Place.of(folder))
        except (OSError, SpecError):  # The run lists it again, and then says why.
            continue
        for name, pattern in CHECKPOINT_NAMES.items():
            if any(map(pattern.fullmatch, entries)):
                return name
    return None


def direct_path(place: Place) -> str | None:
    """Returns the place as TensorFlow and TensorStore name it, if they would find the same one.

    They know no credentials or options in a URI, and TensorFlow has no client of S3.
    """
    if place.is_local:
        return place.path
    is_plain = place.scheme in ("gs", "gcs") and not (place.user or place.options)
    return place.real if is_plain else None


def matches_itself(path: str) -> bool:
    """TensorFlow restores only from such a path, since it takes each for a pattern."""
    return "[" not in path and "\\" not in path


def prepare_framework(name: str, *, with_tpu: bool, remedy: str = "") -> None:
    """Checks that the framework is installed, and sets what it reads when it loads."""
    if not _is_installed(name):
        command = f'pip install "tpuinput[{_EXTRAS[name][0]}]"'
        raise Error(f"--framework={name} needs: {command}. {remedy}".strip())
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # By default TensorStore waits for ever on a connection that has gone silent.
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
    os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")
    os.environ.update({} if with_tpu else _WITHOUT_TPU, TF_USE_LEGACY_KERAS="1")


def _is_installed(name: str) -> bool:
    return importlib.util.find_spec(_EXTRAS[name][1]) is not None
