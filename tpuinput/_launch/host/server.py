"""The TensorFlow server of one host of a pod, with tpuinput's op loaded.

    python -m tpuinput._launch.host.server ADDRESS:PORT READY_FILE

The client that connects gives it its place in the cluster.
"""

import signal
import sys
from pathlib import Path

import tensorflow as tf

import tpuinput.tf  # noqa: F401 (It loads the op, which the client's datasets use.)

if __name__ == "__main__":
    server = tf.distribute.Server({"tpu_worker": [sys.argv[1]]}, protocol="grpc")
    # A host that shuts down sends it to every process, and the trainer saves through this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Path(sys.argv[2]).touch()
    server.join()
