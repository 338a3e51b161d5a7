"""Runs functions under each Keras. A process can have only one backend, and one slice."""

import contextlib
import functools
import gc
import importlib.util
import inspect
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.processes import FRESH

SETUPS = {
    "tf_keras": {"TF_USE_LEGACY_KERAS": "1"},
    "tensorflow": {"TF_USE_LEGACY_KERAS": "0", "KERAS_BACKEND": "tensorflow"},
    "jax": {"TF_USE_LEGACY_KERAS": "0", "KERAS_BACKEND": "jax"},
    "v5p-8": {"TF_USE_LEGACY_KERAS": "0", "KERAS_BACKEND": "jax"},
    "v6e-4": {"TF_USE_LEGACY_KERAS": "0", "KERAS_BACKEND": "jax"},
}


def set_up(name):
    gc.set_threshold(50_000, 20, 100)
    os.environ.update(SETUPS[name], SETUP=name)
    if name in ("tensorflow", "tf_keras"):
        importlib.import_module("tests.tf_devices")
    if name.startswith("v"):
        import keras

        import tpuinput.jax

        tpuinput.jax.emulate(name)
        keras.distribution.set_distribution(keras.distribution.DataParallel())


def _call(function, *arguments):
    try:
        return function(*arguments)
    except pytest.fail.Exception as failure:  # It cannot be pickled.
        raise AssertionError(str(failure)) from failure


@pytest.fixture(scope="package")
def under():
    """Gives `under(setup, function, *arguments)`, which calls the function in that worker."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def worker(name):
            on_jax = SETUPS[name].get("KERAS_BACKEND") == "jax"
            if on_jax and not importlib.util.find_spec("jax_tpu_embedding"):
                pytest.skip("needs the jax extra")
            pool = stack.enter_context(ProcessPoolExecutor(1, FRESH, set_up, (name,)))
            stack.callback(pool.submit, os._exit, 0)  # Freeing all those models takes seconds.
            return pool

        yield lambda name, *call: worker(name).submit(_call, *call).result(600)


def _run_test(module, name, arguments):
    getattr(importlib.import_module(module), name).__wrapped__(**arguments)


def runs_under(*setups):
    """Makes a test run in the worker of each setup. Its arguments must be picklable."""

    def decorate(test):
        @functools.wraps(test)
        def remote(under, setup, **arguments):
            under(setup, _run_test, test.__module__, test.__name__, arguments)

        names = ["under", "setup", *inspect.signature(test).parameters]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        remote.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        return pytest.mark.parametrize("setup", setups)(remote)

    return decorate
