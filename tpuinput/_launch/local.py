"""--local=N: runs the trainer as N worker processes on this machine, as N hosts would run it."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from tpuinput._console import tell
from tpuinput._launch.host import variables
from tpuinput._launch.host.watch import GRACE_SECONDS, TRAIN, die_with_parent, exit_status
from tpuinput._launch.processes import end, exit_on_signals
from tpuinput._train.job.frameworks import with_default_framework
from tpuinput._train.job.loading import load_job
from tpuinput._train.job.options import TrainOptions

_LOOPBACK = "127.0.0.1"


def launch_local(count: int, options: TrainOptions, config: str, files: Sequence[str]) -> int:
    """Checks the job, starts the workers, and waits. If one fails, it ends the others."""
    options.refuse_serving()
    options = with_default_framework(options)
    if not (options.uses_jax and options.rehearse):  # There, the workers share the TPU's cores.
        options = options.with_strategy("multi_worker")
    load_job(options, config, files, num_workers=count)

    command = [sys.executable, *TRAIN, *options.as_arguments(), "--", config, *files]
    addresses = [f"{_LOOPBACK}:{port}" for port in _free_ports(count)]
    exit_on_signals()
    workers: list[subprocess.Popen[bytes]] = []
    try:
        for index in range(count):
            environment = os.environ | _place_of(index, addresses, options)
            workers.append(subprocess.Popen(command, env=environment, preexec_fn=die_with_parent))
            tell(f"worker {index}: process {workers[-1].pid}")
        return _wait(workers)
    finally:
        end(workers, GRACE_SECONDS)


def _place_of(index: int, addresses: list[str], options: TrainOptions) -> dict[str, str]:
    """Returns the variables that tell a worker its place in the cluster."""
    if options.uses_jax:
        return variables.of_jax_process(addresses[0], len(addresses), index)
    task = {"type": "worker", "index": index}
    config = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return {"TF_CONFIG": config, "no_grpc_proxy": _LOOPBACK}


def _free_ports(count: int) -> list[int]:
    """Returns ports that are free now. All are held at once, so that they differ."""
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((_LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def _wait(workers: list[subprocess.Popen[bytes]]) -> int:
    """Returns 0 when all workers have succeeded, or the status of the first that fails."""
    while True:
        statuses = [worker.poll() for worker in workers]
        for index, status in enumerate(statuses):
            if status:
                how = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
                tell(f"error: worker {index} {how}; ending the others.")
                return exit_status(status)
        if None not in statuses:
            return 0
        time.sleep(0.1)
