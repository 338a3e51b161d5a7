"""Runs traced parsers without TensorFlow's graph optimizer, which takes seconds on each.

test_everywhere.py runs a parser's graph with it.
"""

import pytest
import tensorflow as tf


@pytest.fixture(scope="module", autouse=True)
def unoptimized():
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    yield
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})
