"""What the tests of the trainer share."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from tests.train.jobs import SCRIPTS

ONE_FEATURE = """
global_batch_size = 16
data.label = "label"
tables.rows = { vocabulary_size = 50, dim = 2 }
features.row.table = "rows"
"""


def weights_in(folder):
    reader = tf.train.load_checkpoint(str(folder))
    floats = [key for key, kind in reader.get_variable_to_dtype_map().items() if kind.is_floating]
    return {key: reader.get_tensor(key) for key in floats}


def assert_same_weights(folder, other, tolerance):
    found, expected = weights_in(folder), weights_in(other)
    assert found.keys() == expected.keys()
    assert any("users" in key for key in found)
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=tolerance, atol=tolerance, err_msg=key)


def near(metrics):
    return {
        key: pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        for key, value in metrics.items()
    }


def script(name, *arguments, **keywords):
    command = [sys.executable, SCRIPTS / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **keywords)
