"""--in_pod: runs the trainer, and exits with a status that says whether a restart would help.

The trainer's status does not: it is 1 for bad input, and also when JAX loses another host.
`tpuinput launch --help` lists the statuses, and `manifests.py` turns them into a failure policy.

The first pod to exit decides what the JobSet does. So among several hosts, a pod waits 20 seconds
in all before it exits with 2, and about a minute after a crash, in case another knows the cause. A
node that vanishes may still cost a counted restart, if the other pods fail before Kubernetes
reports it.
"""

import ctypes
import multiprocessing
import os
import socket
import sys
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn

from tpuinput import Error
from tpuinput._console import UsageError, tell
from tpuinput._launch.host.watch import STOPPED, die_with_parent, exit_status, wait
from tpuinput._launch.processes import on_signals
from tpuinput._train.job.options import TrainOptions
from tpuinput._train.main import train
from tpuinput._train.stopping import StoppedError

START_TIMEOUT = "TPUINPUT_START_TIMEOUT"  # The trainer gives it to JAX too.
POD_IP = "TPUINPUT_POD_IP"
BAD_INPUT = UsageError.status  # So an image too old to know the flags fails at once as well.
_STORAGE_FAILED = 75  # EX_TEMPFAIL
# When one host fails, so do the others, and the first pod to exit decides what Kubernetes does.
# So a pod waits for longer, the less it knows of the cause. Bad input may be another host's report
# of a bucket that is down, and a crash may be another host's preemption.
_SECONDS_BEFORE_EXIT = {0: 0, STOPPED: 0, _STORAGE_FAILED: 0, BAD_INPUT: 15}
_SECONDS_AFTER_CRASH = 60
_SECONDS_TO_REPORT = 5
_SECONDS_BETWEEN_LOOKUPS = 1
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def run_in_pod(options: TrainOptions, config: str, files: Sequence[str]) -> int:
    signals: list[int] = []
    on_signals(signals.append)
    first_host = _first_host()
    if first_host and not _comes_up(first_host, signals):
        return STOPPED if signals else 1
    _listen_on_pod_address()
    # A process of its own, since JAX ends one that has lost the others, and Python cannot catch it.
    context = multiprocessing.get_context("spawn")
    verdict = context.RawValue(ctypes.c_int)  # It outlasts a trainer that JAX ends as it leaves.
    trainer = context.Process(target=_train, args=(options, config, files, verdict))
    trainer.start()
    wait(lambda: bool(signals) or not trainer.is_alive(), None)
    trainer.terminate()
    trainer.join()  # Kubernetes kills both when the grace period is over.
    status = verdict.value or exit_status(trainer.exitcode or 0)
    seconds = _SECONDS_BEFORE_EXIT.get(status, _SECONDS_AFTER_CRASH)
    if first_host and seconds and not signals:
        tell(f"exiting with {status} in {seconds} seconds, unless another host knows the cause.")
        wait(lambda: bool(signals), seconds)
    return STOPPED if signals and status else status


def _first_host() -> str:
    """Returns the name of the pod that the others join, or "" if there are no others."""
    return os.environ.get("JAX_COORDINATOR_ADDRESS", "").rpartition(":")[0]


def _listen_on_pod_address() -> None:
    """Binds JAX's coordinator to this pod's IP. After a restart, DNS may still give the old one."""
    if address := os.environ.get(POD_IP):
        host = f"[{address}]" if ":" in address else address
        port = os.environ["JAX_COORDINATOR_ADDRESS"].rpartition(":")[2]
        os.environ.setdefault("JAX_COORDINATOR_BIND_ADDRESS", f"{host}:{port}")


def _comes_up(host: str, signals: list[int]) -> bool:
    """Waits until a pod's name resolves, which it does some time after the pod has started."""

    def resolves() -> bool:
        try:
            return bool(socket.getaddrinfo(host, None))
        except socket.gaierror:
            return wait(lambda: bool(signals), _SECONDS_BETWEEN_LOOKUPS)

    seconds = int(os.environ.get(START_TIMEOUT, 600))
    if not (found := wait(resolves, seconds)):
        tell(f"error: The pod {host} did not start within {seconds} seconds (--start_timeout).")
    return found and not signals


def _train(options: TrainOptions, config: str, files: Sequence[str], verdict: ctypes.c_int) -> None:
    die_with_parent()
    # As in `tpuinput train`. Under "spawn", the libraries' locks are reported as leaked at the end.
    multiprocessing.set_start_method(None, force=True)
    try:
        train(options, config, files, sys.stdout.buffer)
    except StoppedError as stopped:
        tell(str(stopped))
        sys.exit(stopped.status)
    except (Error, UsageError, OSError) as error:
        verdict.value = _STORAGE_FAILED if _may_pass(error) else BAD_INPUT
        tell(f"error: {error}")
        _leave(verdict.value)
    except Exception:
        traceback.print_exc()
        _leave(1)


def _may_pass(error: BaseException | None) -> bool:
    """Tells whether an error came from storage that may work the next time."""
    while error and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error is not None and not isinstance(error, _LASTING)


def _leave(status: int) -> NoReturn:
    """Skips JAX's shutdown, which would wait for the other hosts and then change the status."""
    sys.stdout.flush()
    sys.stderr.flush()
    if _first_host():  # They may be about to report an error too, and JAX ends them when we go.
        time.sleep(_SECONDS_TO_REPORT)
    os._exit(status)
