"""The TensorFlow server of one host of a pod, with tpuinput's op loaded.

    python -m tpuinput._launch.host.server ADDRESS:PORT READY_FILE HOST_ADDRESS...

The client that connects gives it its place in the cluster. Only the pod's hosts can connect.
"""

import signal
import sys
from pathlib import Path

import tensorflow as tf

import tpuinput.tf  # noqa: F401 (It loads the op, which the client's datasets use.)
from tpuinput._train.tf import firewall

if __name__ == "__main__":
    address, ready_file, *hosts = sys.argv[1:]
    firewall.allow_only([firewall.LOOPBACK, *hosts], int(address.rpartition(":")[2]))
    server = tf.distribute.Server({"tpu_worker": [address]}, protocol="grpc")
    # A host that shuts down sends it to every process, and the trainer saves through this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(ready_file).touch()
    server.join()
