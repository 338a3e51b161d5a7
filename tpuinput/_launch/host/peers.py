"""How the hosts of a pod start together and end together.

Every other host keeps one connection to the first. A host that ends, in whatever way, closes its
connections, and that ends the others. So no host depends on the launcher to clean up.

The first host listens on its internal address, at port 9470. It accepts a connection only from the
address of one of the pod's hosts, and only with this launch's random id.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket

from . import LaunchError
from .watch import STOPPED, StopError, Watch

PORT_OFFSET = 1000  # From the servers' port, whose neighbours libtpu uses.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 9}  # A dead host: 2 minutes.
_SEND_SECONDS = 5


def host_index(addresses: list[str]) -> int:
    """Returns this host's place among the addresses of a slice."""
    local = [index for index, address in enumerate(addresses) if _is_local(address)]
    if len(local) == 1:
        return local[0]
    if os.environ.get("TPU_WORKER_ID", "") in map(str, range(len(addresses))):
        return int(os.environ["TPU_WORKER_ID"])
    raise LaunchError(f"Cannot tell which of {', '.join(addresses)} this host is.")


def _is_local(address: str) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((address, 0))  # Works only for an address of this machine; sends nothing.
        except OSError:
            return False
    return True


class _Link:
    """A connection, and all that has been said on it. A message is a line of JSON."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.is_open, self._buffer = connection, True, b""
        self.heard: dict[str, object] = {}
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, **message: object) -> None:
        self.connection.settimeout(_SEND_SECONDS)
        with contextlib.suppress(OSError):  # `read` will notice.
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def read(self) -> None:
        self.connection.setblocking(False)
        try:
            while data := self.connection.recv(65536):
                *lines, self._buffer = (self._buffer + data).split(b"\n")
                for line in lines:
                    self.heard.update(json.loads(line))
        except BlockingIOError:
            return
        except (OSError, TypeError, ValueError):
            pass
        self.is_open = False


class Peers(contextlib.ExitStack):
    """This host's connections to the others of its launch."""

    def __init__(self, launch: str, servers: list[str], watch: Watch, seconds: float) -> None:
        super().__init__()
        self._launch, self._watch, self._seconds = launch, watch, seconds
        self.addresses = [server.rpartition(":")[0] for server in servers]
        self.index, count = host_index(self.addresses), len(servers)
        self._first = self.addresses[0], int(servers[0].rpartition(":")[2]) + PORT_OFFSET
        self._wanted = [0] if self.index else list(range(1, count))
        self._links: dict[int, _Link] = {}
        self._strangers: list[_Link] = []
        self._listener: socket.socket | None = None
        if self.index == 0:
            try:
                listener = socket.create_server(self._first, backlog=count)
            except OSError as error:
                raise LaunchError(
                    f"Cannot listen on port {self._first[1]}, so another launch may be running on "
                    f"this TPU: {error}"
                ) from None
            listener.setblocking(False)
            self._listener = self.enter_context(listener)

    def meet(self, stage: str) -> None:
        """Returns when every host has reached this stage."""
        watch, seconds = self._watch, self._seconds

        def late() -> list[int]:
            there = {index for index, link in self._links.items() if stage in link.heard}
            return [index for index in self._wanted if index not in there]

        def arrived() -> bool:
            self._poll()
            return not late()

        if self.index and watch.until(lambda: bool(self._links), seconds, self._poll):
            self.tell(**{stage: True})
        if (self.index and not self._links) or not watch.until(arrived, seconds, self.check):
            raise LaunchError(
                f"Waited {seconds:g} seconds (--start_timeout) for host "
                f"{', '.join(map(str, late()))} to {stage}. The hosts must reach "
                f"{self._first[0]} on port {self._first[1]}."
            )
        if not self.index:
            self.tell(**{stage: True})

    def tell(self, **message: object) -> None:
        """Sends to the first host, or from there to all the others."""
        for link in self._links.values():
            link.send(**message)

    def check(self) -> None:
        """Raises if another host has failed or gone, or has been told to stop."""
        self._poll()
        for index, link in self._links.items():
            if "error" in link.heard:
                error = str(link.heard["error"])  # The first host passes on the others'.
                raise LaunchError(error if self.index else f"Host {index}: {error}")
            if not link.is_open:
                raise LaunchError(f"Host {index} has left the launch.")
        for index, link in self._links.items():
            if "stop" in link.heard:
                raise StopError(f"Host {index}: {link.heard['stop']}", STOPPED)

    def first_has_left(self) -> bool:
        """Whether the first host has ended the launch, for whatever reason."""
        self._poll()
        return not self._links[0].is_open

    def _poll(self) -> None:
        if self._listener:
            self._accept(self._listener)
        elif not self._links:
            with contextlib.suppress(OSError):  # The first host is not there yet.
                connection = socket.create_connection(self._first, _SEND_SECONDS)
                self._links[0] = _Link(self.enter_context(connection))
                self.tell(launch=self._launch, index=self.index)
        for link in self._links.values():
            link.read()

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while True:
                connection, (source, _) = listener.accept()
                if source in self.addresses:
                    self._strangers.append(_Link(self.enter_context(connection)))
                else:
                    connection.close()
        for link in list(self._strangers):
            link.read()
            if link.is_open and not link.heard:
                continue
            self._strangers.remove(link)
            index = link.heard.get("index")
            if link.heard.get("launch") == self._launch and isinstance(index, int):
                self._links[index] = link
            else:
                link.send(error="Another launch is running on this TPU.")
                link.connection.close()
