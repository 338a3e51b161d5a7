"""Starts the other processes of a test. A child imports this module, so it imports little."""

import gc
import multiprocessing
import os
import runpy
import sys

# Importing TensorFlow takes seconds, so children are forked from one server that has done only
# that. They share the server's salt for `hash`, which a FRESH child does not.
FORKED = multiprocessing.get_context("forkserver")
FORKED.set_forkserver_preload(["tensorflow"])
FRESH = multiprocessing.get_context("spawn")


def run_host(folder, tf_config, log):
    gc.disable()  # The process is short, and collecting among TensorFlow's objects is slow.
    with open(log, "w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    os.environ["TF_CONFIG"], sys.argv[1:] = tf_config, [str(folder)]
    runpy.run_module("tests.tf.distribute.hosts", run_name="__main__")


def run_example(folder, environment):
    gc.set_threshold(50_000, 20, 100)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open("output.txt", "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    runpy.run_path("example.py", run_name="__main__")


def run_data_worker(dispatcher, connection):
    import tensorflow as tf

    service = tf.data.experimental.service
    worker = service.WorkerServer(service.WorkerConfig(dispatcher))
    connection.send(sorted(sys.modules))
    worker.join()
