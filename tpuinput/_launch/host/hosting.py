"""One host's part in a job: the trainer, or on a TensorFlow pod a server that the trainer drives.

In JAX, every host runs the trainer, and the processes meet on port 8470 of the first host's
internal address. TensorFlow drives a whole pod from one trainer on the first host, through a server
on each host. The runtime's servers lack tpuinput's op, so we run our own. When all hosts have
connected and found their Python, each one:

1. stops the `tpu-runtime` service with `sudo`, if it is running (in JAX too);
2. starts a server on port 8470, which logs to `server.log` and accepts only the pod's hosts;
3. at the end, ends the server, and starts the service if it had stopped it.

How a launch ends:

- Training ends or fails. Every host cleans up, and the launcher exits with the trainer's status.
- A host or its server fails. The others clean up within seconds, with no save, and the error names
  the host.
- Ctrl-C, SIGTERM or --stop at the launcher, or SIGTERM on any host, as at a preemption. The trainer
  gets SIGTERM, and has --stop_timeout seconds to save. The servers stay until it has exited.
- A connection is lost, without --detach. The trainer saves and the hosts clean up, once that host's
  ssh server has noticed. gcloud's retry starts nothing.
- This process gets SIGKILL. Its server dies with it. The launcher, --stop or the end of the next
  launch starts the service again.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import subprocess
from collections.abc import Callable, Iterator, Mapping

from . import LaunchError, runtime, variables
from .folder import RemoteFolder
from .peers import Peers
from .watch import STOPPED, TRAIN, StopError, Watch, child, exit_status, let_save, tail, tell, wait

_RUNTIME_LIBTPU = "/lib/libtpu.so"
_SERVER = ("-P", "-m", "tpuinput._launch.host.server")
_LAST_SECONDS = 2  # A server may fail only because the trainer is leaving.
# Imports neither, since that is slow and would load libtpu.
_PROBE = """
import importlib.util, os, sys
for name in ("tpuinput", sys.argv[1]):
    if not importlib.util.find_spec(name):
        sys.exit("It has no %s." % name)
package = importlib.util.find_spec("tpuinput").submodule_search_locations
if not any(os.path.isdir(os.path.join(folder, "_train")) for folder in package):
    sys.exit("Its tpuinput is too old to have the trainer.")
libtpu = importlib.util.find_spec("libtpu")
print(os.path.join(libtpu.submodule_search_locations[0], "libtpu.so") if libtpu else "")
"""


class HostTask(argparse.Namespace):
    """What the launcher asks of every host."""

    action: str
    detach: bool
    launch: str  # Empty to stop whichever is running.
    digest: str
    framework: str
    python: str  # Empty for the default.
    env: list[list[str]]  # Names and values.
    arguments: list[str]  # Of the trainer.
    tpu: str
    servers: list[str]  # Each ADDRESS:PORT. Empty on one host.
    start_timeout: float
    stop_timeout: float


class HostJob:
    """Runs the task. It calls `started` once the trainer runs."""

    def __init__(self, task: HostTask, watch: Watch, started: Callable[[], None]) -> None:
        self._task, self._folder, self._watch, self._started = task, watch.folder, watch, started

    def run(self) -> int:
        """Returns the job's status."""
        task = self._task
        self._folder.stop_timeout.write_text(str(task.stop_timeout))
        if not task.servers:
            python, libtpu = _find_python(task, self._folder)
            if task.framework == "jax":
                return self._train(python, os.environ)
            return self._train(python, variables.for_chips(os.environ, libtpu))
        peers = Peers(task.launch, task.servers, self._watch, task.start_timeout)
        # The connections close first, so that all hosts clean up at the same time.
        with contextlib.ExitStack() as cleanup, peers:
            try:
                peers.meet("connect")
                python, libtpu = _find_python(task, self._folder)
                peers.meet("find its Python")
                cleanup.enter_context(runtime.paused(self._folder))
                if task.framework == "jax":
                    return self._train_with_others(python, peers)
                server = _server(task, self._folder, peers, python, libtpu)
                return self._train_on_servers(python, peers, cleanup.enter_context(server))
            except LaunchError as error:
                peers.tell(error=str(error))
                raise

    def _train(
        self, python: str, environment: Mapping[str, str], check: Callable[[], None] = lambda: None
    ) -> int:
        """Runs the trainer to its end, or until `check` raises."""
        command = [python, *TRAIN, *self._task.arguments]
        with child(command, env={**environment, **dict(self._task.env)}) as train:
            self._started()
            try:
                self._wait_for(train, check)
            except StopError:
                raise
            except LaunchError:
                if not wait(lambda: train.poll() is not None, _LAST_SECONDS):
                    raise
                if train.returncode not in (0, STOPPED):
                    raise
        return exit_status(train.returncode)

    def _wait_for(self, train: subprocess.Popen[bytes], check: Callable[[], None]) -> None:
        """If the launch is stopped, lets the trainer save, for as long as nothing fails."""

        def has_exited() -> bool:
            if train.poll() is None:
                with contextlib.suppress(StopError):
                    check()
            return train.returncode is not None

        try:
            self._watch.until(lambda: train.poll() is not None, check=check)
        except StopError as stop:
            tell(f"{stop} The trainer has {self._task.stop_timeout:g} seconds to save.")
            let_save([train], self._task.stop_timeout, has_exited)
            if train.poll() not in (0, STOPPED):
                raise

    def _train_with_others(self, python: str, peers: Peers) -> int:
        """Runs this host's process of a JAX job. A host that succeeds waits for the others."""
        peers.meet("free its chips")
        place = variables.of_jax_process(self._task.servers[0], len(peers.addresses), peers.index)
        status = self._train(python, {**os.environ, **place}, peers.check)
        if status:
            peers.tell(error=f"The trainer exited with {status}.")
        else:
            peers.meet("finish")
        return status

    def _train_on_servers(self, python: str, peers: Peers, check_server: Callable[[], None]) -> int:
        """The first host runs TensorFlow's trainer, and the others serve until it ends."""
        task, folder, watch = self._task, self._folder, self._watch

        def check() -> None:
            check_server()
            peers.check()

        if not watch.until(folder.server_ready.exists, task.start_timeout, check):
            raise LaunchError(
                f"The server did not start within {task.start_timeout:g} seconds "
                f"(--start_timeout). {folder.server_log} ends:\n{tail(folder.server_log)}"
            )
        peers.meet("start its server")
        if peers.index == 0:
            # Given addresses, TensorFlow's resolver needs no cloud client and no credentials.
            name = ",".join(f"grpc://{server}" for server in task.servers)
            task.arguments.insert(0, f"--tpu_name={name}")
            return self._train(python, variables.for_client(os.environ), check)
        self._started()
        try:
            self._serve(peers, check_server)
        except LaunchError as error:
            peers.tell(error=str(error))
        return 0  # gcloud keeps one status, and the first host's is the job's.

    def _serve(self, peers: Peers, check_server: Callable[[], None]) -> None:
        """Waits for the first host, even once stopped: its trainer saves through the servers."""

        def is_over() -> bool:
            if not (has_left := peers.first_has_left()):
                check_server()
            return has_left

        try:
            self._watch.until(is_over)
        except StopError as stop:
            peers.tell(stop=str(stop))
            wait(is_over, self._task.stop_timeout + _LAST_SECONDS)


def _find_python(task: HostTask, folder: RemoteFolder) -> tuple[str, str | None]:
    """Returns the Python to train with, and the libtpu that goes with its framework."""
    python = task.python or "python3"
    if not task.python and folder.environment.exists():
        python = str(folder.python)
        if folder.installed_digest.read_text() != task.digest:
            raise LaunchError(
                "tpuinput or --framework has changed since --install, so the hosts would run other "
                "code than was checked. Add --install to this command. To run the installed code "
                f"anyway, pass --python={python}."
            )
    package = "jax_tpu_embedding" if task.framework == "jax" else "tensorflow"
    try:
        done = subprocess.run(
            [python, "-c", _PROBE, package],
            env={**os.environ, **dict(task.env)},
            capture_output=True,
            text=True,
        )
        reason = done.stderr.strip() or f"It exited with {done.returncode}."
        fault = reason if done.returncode else ""
    except OSError as error:
        fault = f"{error.strerror}."
    if fault:
        raise LaunchError(
            f'Cannot train with "{python}". {fault} Launch with --install and no --python, or name '
            "another Python with --python."
        )
    inherited = os.environ.get("TF_PLUGGABLE_DEVICE_LIBRARY_PATH")
    for libtpu in (done.stdout.strip().rpartition("\n")[2], inherited, _RUNTIME_LIBTPU):
        if libtpu and os.path.exists(libtpu):
            return python, libtpu
    tell(f'warning: "{python}" has no libtpu, so it may find no TPU. --install brings it.')
    return python, None


@contextlib.contextmanager
def _server(
    task: HostTask, folder: RemoteFolder, peers: Peers, python: str, libtpu: str | None
) -> Iterator[Callable[[], None]]:
    """Runs this host's server, and gives a function that raises once it has died."""
    environment = variables.for_chips(os.environ, libtpu)
    environment.update(variables.of_place(task.tpu, peers.addresses, peers.index))
    environment.update((name, value) for name, value in task.env if name != "TPU_LOAD_LIBRARY")
    # libtpu pins its buffers, for which the runtime's container also raises this limit.
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (most, most))
    folder.server_ready.unlink(missing_ok=True)
    command = [python, *_SERVER, task.servers[peers.index], str(folder.server_ready)]
    command += peers.addresses
    with folder.server_log.open("wb") as log, child(
        command, env=environment, stdout=log, stderr=log
    ) as server:  # fmt: skip

        def check() -> None:
            if server.poll() is not None:
                raise LaunchError(
                    f"The server exited with {exit_status(server.returncode)}. "
                    f"{folder.server_log} ends:\n{tail(folder.server_log)}"
                )

        yield check
