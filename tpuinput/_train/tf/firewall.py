"""Keeps other machines away from a TensorFlow server, which runs any graph that it is sent.

TensorFlow cannot bind its server to one address: `GrpcServer::Init` takes only the port from the
cluster, and listens on "0.0.0.0:PORT". A network namespace would cut the workers off from buckets.

So we listen on the port first, with a socket that drops every packet, and TensorFlow joins us under
SO_REUSEPORT. Linux then runs a small BPF program to choose the socket for each new connection, and
only an allowed source address gets TensorFlow's. That needs no privilege, and holds from before the
server starts. `ss` still lists the port as open on every interface.
"""

import ctypes
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable

from tpuinput import Error
from tpuinput._console import tell

LOOPBACK = "127.0.0.1"
# From <asm-generic/socket.h> and <linux/filter.h>.
_SO_ATTACH_FILTER, _SO_ATTACH_REUSEPORT_CBPF = 26, 51
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x15, 0x06
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF, as an unsigned number.
_SOURCE_OFFSET = 12
_OURS, _TENSORFLOWS = 0, 1  # Linux numbers a port's sockets in the order that they listen.

_Instruction = tuple[int, int, int, int]  # The opcode, the jumps if true and if false, the operand.


def allow_only(sources: Iterable[str], port: int) -> None:
    """Lets only these IPv4 addresses reach the TensorFlow server that this process starts next."""
    try:
        if sys.platform != "linux":
            raise OSError("it needs Linux")
        with _wildcard_socket() as guard:
            _bind(guard, port)
            guard.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            _attach(guard, _SO_ATTACH_FILTER, [(_RETURN, 0, 0, 0)])  # It keeps 0 bytes.
            _attach(guard, _SO_ATTACH_REUSEPORT_CBPF, _chooser(sources))
            guard.listen()
            guard.detach()  # It must stay open for as long as the server, which never stops.
    except OSError as error:
        tell(
            f"warning: TensorFlow's server on port {port} has no password, and this system cannot "
            f"close it to other machines ({error}). Keep the machine behind a firewall."
        )
    else:
        os.environ["TF_GRPC_REUSE_PORT"] = "true"


def _wildcard_socket() -> socket.socket:
    """Returns the kind of socket that gRPC makes. Linux chooses only among sockets of one kind."""
    try:
        with socket.socket(socket.AF_INET6) as probe:
            probe.bind(("::1", 0))
    except OSError:
        return socket.socket(socket.AF_INET)
    both = socket.socket(socket.AF_INET6)
    both.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return both


def _bind(guard: socket.socket, port: int) -> None:
    """It comes before SO_REUSEPORT is set, so that it fails if another job has the port."""
    guard.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        guard.bind(("", port))
    except OSError as error:
        raise Error(f"TensorFlow's server cannot listen on port {port}: {error}") from None


def _chooser(sources: Iterable[str]) -> list[_Instruction]:
    """Returns the program that gives the socket for a connection's first packet."""
    program = [
        (_LOAD_BYTE, 0, 0, _IP_HEADER),
        (_SHIFT_RIGHT, 0, 0, 4),  # The IP version.
        (_JUMP_IF_EQUAL, 1, 0, 4),
        (_RETURN, 0, 0, _OURS),
        (_LOAD_WORD, 0, 0, _IP_HEADER + _SOURCE_OFFSET),
    ]
    for source in sources:
        address = int(ipaddress.IPv4Address(source))
        program += [(_JUMP_IF_EQUAL, 0, 1, address), (_RETURN, 0, 0, _TENSORFLOWS)]
    return [*program, (_RETURN, 0, 0, _OURS)]


def _attach(guard: socket.socket, option: int, program: list[_Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    sock_fprog = struct.pack("HP", len(program), ctypes.addressof(code))
    guard.setsockopt(socket.SOL_SOCKET, option, sock_fprog)
