"""Checks a job, and prints its JobSet."""

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence

from tpuinput._console import UsageError
from tpuinput._launch import credentials
from tpuinput._launch.gke.files import PodFiles
from tpuinput._launch.gke.manifests import manifests
from tpuinput._launch.gke.options import JobSetOptions, pairs
from tpuinput._launch.gke.text import as_yaml
from tpuinput._train.job.loading import load_job
from tpuinput._train.job.options import TrainOptions
from tpuinput._train.main import trace


def print_jobset(
    options: JobSetOptions, training: TrainOptions, config: str, data: Sequence[str]
) -> None:
    """Writes only YAML to standard output, and nothing unless every check passes."""
    training = _for_pods(training)
    credentials.refuse_in_variables(pairs(options.env))
    given = [config, *data, *options.env, *training.as_arguments()]
    credentials.refuse_in_uris("The command", given)
    files = PodFiles(options.volume)
    files.check(training, data)
    with _output_to_stderr():
        job = load_job(training, config, data)
        arguments = files.options_in_pod(training).as_arguments()
        arguments += ["--", files.config_in_pod(job, config), *data]
        for file in files.carried.values():
            credentials.refuse_in_uris(f'"{file}"', [file.read_text("utf-8", "replace")])
        printed = as_yaml(manifests(job, options, files, arguments))
        if not options.skip_rehearsal:
            trace(job)
    sys.stdout.write(printed)


def _for_pods(training: TrainOptions) -> TrainOptions:
    if "framework" in training.given and not training.uses_jax:
        raise UsageError(
            "--jobset trains with JAX. TensorFlow needs the servers and libraries that a launch "
            "sets up on a TPU VM. Use --framework=jax, or --tpu_name in place of --jobset."
        )
    for name in sorted(training.given & {"tpu_name", "zone", "project"}):
        raise UsageError(f"--{name} is for a TPU VM. With --jobset, kubectl chooses the cluster.")
    training.refuse_serving()
    return training.with_strategy("tpu").with_framework("jax")


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """A user's model may print as it is traced, from Python or from C."""
    sys.stdout.flush()
    kept = os.dup(1)
    try:
        os.dup2(2, 1)
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
