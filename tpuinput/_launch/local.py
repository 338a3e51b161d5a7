"""--local=N: runs the trainer as N worker processes on this machine, as N hosts would run it.

The workers' addresses are on loopback. Given those, the trainer keeps other machines out: see
`_train/tf/firewall.py`, and `join_processes` in `_train/jax/devices.py`.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence

from tpuinput._console import tell
from tpuinput._launch.host import variables
from tpuinput._launch.host.watch import (
    GRACE_SECONDS,
    STOPPED,
    TRAIN,
    die_with_parent,
    exit_status,
    let_save,
    wait,
)
from tpuinput._launch.processes import end, on_signals
from tpuinput._train.job.frameworks import with_default_framework
from tpuinput._train.job.loading import load_job
from tpuinput._train.job.options import TrainOptions

_LOOPBACK = "127.0.0.1"


def launch_local(
    count: int, options: TrainOptions, config: str, files: Sequence[str], stop_timeout: float
) -> int:
    """Checks the job, starts the workers, and waits. If one fails, it ends the others."""
    options.refuse_serving()
    options = with_default_framework(options)
    if not (options.uses_jax and options.rehearse):  # There, the workers share the TPU's cores.
        options = options.with_strategy("multi_worker")
    load_job(options, config, files, num_workers=count)

    command = [sys.executable, *TRAIN, *options.as_arguments(), "--", config, *files]
    addresses = [f"{_LOOPBACK}:{port}" for port in _free_ports(count)]
    signals: list[int] = []
    on_signals(signals.append)
    workers: list[subprocess.Popen[bytes]] = []
    try:
        for index in range(count):
            environment = os.environ | _place_of(index, addresses, options)
            workers.append(subprocess.Popen(command, env=environment, preexec_fn=die_with_parent))
            tell(f"worker {index}: process {workers[-1].pid}")
        return _wait(workers, signals, stop_timeout)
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


def _wait(workers: list[subprocess.Popen[bytes]], signals: list[int], stop_timeout: float) -> int:
    """Returns 0 when all workers have succeeded, or the status of the first that does not.

    A worker exits with `STOPPED` only when no other has anything left to save.
    """

    def has_ended() -> bool:
        statuses = [worker.poll() for worker in workers]
        return any(statuses) or None not in statuses

    wait(lambda: has_ended() or bool(signals), None)
    if not has_ended():
        tell(f"stopping: the workers have {stop_timeout:g} seconds to save.")
        let_save(workers, stop_timeout, has_ended)
    statuses = [worker.poll() for worker in workers]
    if STOPPED in statuses:  # The others are about to say so too.
        wait(lambda: None not in [worker.poll() for worker in workers], GRACE_SECONDS)
        return STOPPED
    for index, status in enumerate(statuses):
        if status and not (signals and exit_status(status) == STOPPED):
            how = f"exited with {status}" if status > 0 else f"was killed by signal {-status}"
            tell(f"error: worker {index} {how}; ending the others.")
            return exit_status(status)
    return 0 if set(statuses) == {0} else 128 + signals[0]
