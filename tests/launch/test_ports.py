"""Who can reach the servers that a launch starts. Each test connects only to its own processes."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from tests.launch.cloud import Cloud, free_ports, wait_until
from tests.train.jobs import SCRIPTS
from tpuinput._launch.host.peers import PORT_OFFSET

LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1"}
OUTSIDER = "127.0.0.3"  # It stands for another machine: no launch here has this address.
HTTP2_HELLO = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\0\0\0\4\0\0\0\0\0"  # RFC 9113, 3.4.
GUARDED = """
import socket, sys
from tpuinput._train.tf.firewall import allow_only
port = int(sys.argv[1])
allow_only(sys.argv[2:], port)
both = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both else socket.AF_INET
server = socket.create_server(("", port), family=family, reuse_port=True, dualstack_ipv6=both)
print("listening", flush=True)
while True:
    with server.accept()[0] as connection:
        connection.recv(100)
        connection.send(b"hello")
"""
# The host's name then resolves to an address other than 127.0.0.1, as it does on most machines.
RENAMED = """
import os, socket, sys
socket.sethostname("127.0.0.2")
os.execv(sys.argv[1], sys.argv[1:])
"""


def answers(port, source):
    """Whether a server on this machine replies to a client at the address `source`."""
    target = "::1" if ":" in source else "127.0.0.1"
    try:
        with socket.create_connection((target, port), 0.5, (source, 0)) as connection:
            connection.settimeout(60)
            connection.sendall(HTTP2_HELLO)
            return bool(connection.recv(1))
    except OSError:
        return False


def listening(process):
    """Returns the address and port of each socket that a process and its children listen on."""
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    found = [one for member in family for one in member.net_connections("tcp")]
    return {one.laddr for one in found if one.status == psutil.CONN_LISTEN}


@contextlib.contextmanager
def started(*command, **keywords):
    with subprocess.Popen(list(map(str, command)), text=True, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def training(script, *arguments, prefix=()):
    """Yields a trainer or launcher that has finished one epoch of many."""
    command = [*prefix, sys.executable, SCRIPTS / script, *arguments, "--epochs=10000"]
    with started(*command, stderr=subprocess.PIPE) as process:
        log = ""
        while "epoch 1/" not in log:
            log += (line := process.stderr.readline())
            assert line, log
        yield process


def test_only_the_allowed_addresses_reach_a_guarded_port():
    (port,) = free_ports(1)
    others = [f"127.1.{n // 256}.{n % 256}" for n in range(512)]  # The hosts of a large pod.
    command = sys.executable, "-c", GUARDED, port, *others, "127.0.0.2"
    with started(*command, stdout=subprocess.PIPE) as server:
        assert server.stdout.readline() == "listening\n"
        assert all(answers(port, source) for source in [*others[1::32], "127.0.0.2"])
        assert not answers(port, OUTSIDER) and not answers(port, "::1")
        second = subprocess.run(list(map(str, command)), capture_output=True, timeout=60)
        assert f"cannot listen on port {port}" in second.stderr.decode()


@pytest.mark.large
def test_local_tensorflow_workers_answer_only_loopback(job_files):
    with training("launch_local", 2, *job_files) as launcher:
        ports = {address.port for address in listening(launcher)}
        assert len(ports) == 2
        for port in ports:
            assert answers(port, "127.0.0.1")
            assert not any(answers(port, source) for source in [OUTSIDER] * 4 + ["::1"])


@pytest.mark.large
@pytest.mark.parametrize("flags", [[], ["--rehearse", "--tpu=v5p-16"]], ids=["plain", "rehearsal"])
def test_local_jax_workers_listen_only_on_loopback(job_files, flags):
    unshare = ["unshare", "--map-root-user", "--uts"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs a namespace for the host's name")
    arguments = 2, *job_files, "--framework=jax", *flags
    prefix = *unshare, sys.executable, "-c", RENAMED
    with training("launch_local", *arguments, prefix=prefix) as launcher:
        found = listening(launcher)
    assert len(found) >= 3  # The coordinator, and each worker's collectives.
    assert {host for host, _ in found} <= LOOPBACK


@pytest.mark.large
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_one_process_listens_nowhere(job_files, framework):
    with training("train.py", *job_files, "--rehearse", f"--framework={framework}") as trainer:
        assert not listening(trainer)


@pytest.mark.large
def test_a_pods_server_answers_only_the_hosts(tmp_path):
    (port,), ready = free_ports(1), tmp_path / "ready"
    module = "tpuinput._launch.host.server"
    command = sys.executable, "-m", module, f"127.0.0.1:{port}", ready, "127.0.0.2"
    with started(*command, env=os.environ | {"TPU_LOAD_LIBRARY": "0"}) as server:
        wait_until(lambda: ready.exists() or server.poll() is not None, 300)
        assert {address.port for address in listening(server)} == {port}
        assert answers(port, "127.0.0.2") and not answers(port, OUTSIDER)


@pytest.mark.large
def test_the_first_host_talks_only_to_the_hosts_of_its_launch(job_files, tmp_path):
    with Cloud(tmp_path, 2) as cloud:
        (cloud.hosts[0] / "hold").touch()
        launcher = cloud.start(job_files[0], "day-*", "--tpu=v5p-16")
        first_host = psutil.Process(cloud.seen("train")["pid"]).parent()
        (address,) = listening(first_host)
        assert address == ("127.0.0.1", cloud.ports[0] + PORT_OFFSET)
        (launch,) = (one for one in first_host.cmdline() if one.startswith("--launch="))
        message = {"launch": launch.partition("=")[2], "index": 1, "error": "from an outsider"}
        with (
            socket.create_connection(address, 60, (OUTSIDER, 0)) as outsider,
            contextlib.suppress(ConnectionError),
        ):
            outsider.sendall(json.dumps(message).encode() + b"\n")
            assert not outsider.recv(1000)
        (cloud.hosts[0] / "hold").unlink()
        assert launcher.wait(60) == 0
