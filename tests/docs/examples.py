"""Runs one docstring's example. A child process imports this module, so it imports little."""

import contextlib
import doctest
import importlib
import io
import os

OPTIONS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def failures(text, name, file, line, folder, module=None):
    """Returns doctest's report, which is empty if the example gives what it shows.

    The example runs in `folder`, with the globals of `module`, or with none.
    """
    names = dict(vars(importlib.import_module(module))) if module else {}
    test = doctest.DocTestParser().get_doctest(text, names, name, file, line)
    report = io.StringIO()
    with contextlib.chdir(folder):
        doctest.DocTestRunner(verbose=False, optionflags=OPTIONS).run(test, out=report.write)
    return report.getvalue()


def start_jax():
    """Gives a fresh process Keras 3 on JAX, and 8 CPU devices."""
    os.environ.update(KERAS_BACKEND="jax", TF_USE_LEGACY_KERAS="0")
    importlib.import_module("tests.jax_devices").jax.devices()


def failures_in_jax(*arguments):
    """Also ends any emulation, so that no example depends on the one before it."""
    from jax_tpu_embedding.sparsecore.utils import utils

    try:
        return failures(*arguments)
    finally:
        utils.NUM_SC_PER_DEVICE_MAP.pop("cpu", None)
