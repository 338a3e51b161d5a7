"""A model that was trained on prepared ids still cleans a request's ids by the raw config."""

import numpy as np
import tensorflow as tf

import tpuinput
from tests import tf_devices  # noqa: F401

CONFIG = """
global_batch_size = 16
tpu = "v5p-8"
data.label = "label"
tables.ids = { vocabulary_size = 5, dim = 2 }
features.ids = { table = "ids", separator = "|", padding_id = 0, on_invalid = "mod" }
"""


def test_a_saved_model_removes_padding_and_wraps_large_ids(train, tmp_path):
    (config := tmp_path / "job.toml").write_text(CONFIG)
    (rows := tmp_path / "rows.csv").write_text("ids,label\n" + "1|0,1\n7,0\n" * 8)
    tpuinput.prepare(config, rows, ready := tmp_path / "ready", steps=2)
    flags = "--framework=tensorflow", "--epochs=1", "--hidden_units=2", f"--export={tmp_path}/model"
    train(ready / "config.toml", ready / "data", *flags)
    model = tf.saved_model.load(str(tmp_path / "model/saved_model"))
    scores = model.signatures["serving_default"](ids=tf.constant(["1", "2", "1|0", "7"]))["score"]
    assert scores[0] != scores[1]
    np.testing.assert_allclose(scores[2:], scores[:2], rtol=1e-6)
