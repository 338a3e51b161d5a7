"""What Keras users do with a model. Each function takes a case and an empty folder."""

import functools
import json
import warnings

import numpy as np
import pytest

from tests.keras.conformance import job
from tests.keras.conformance.models import (
    IS_LEGACY,
    TPUEmbedding,
    assert_same_weights,
    assert_scores_plain_ids,
    keras,
    optimizers,
    weights_of,
)


class Record(keras.callbacks.Callback):
    """Keeps the weights from before each epoch, and can stand for a preemption."""

    def __init__(self, stop_at=None):
        super().__init__()
        self.weights, self.stop_at = [], stop_at

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.stop_at:
            raise InterruptedError
        if self.model.built:
            self.weights.append(weights_of(self.model))


@functools.cache
def trained(case):
    model = case.model()
    model.fit(case.data(), verbose=0)
    return model


def fit(case, _):
    model = trained(case)
    before = weights_of(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model.fit(case.data(), epochs=2, verbose=0)
    assert_same_weights(weights_of(model), job.after_an_epoch(job.after_an_epoch(before)), 1e-5)


def evaluate(case, _):
    model = trained(case)
    errors = job.scores(weights_of(model)) - job.columns()["rating"]
    square, absolute = np.mean(errors**2), np.mean(abs(errors))
    expected = {"loss": square, "rmse": square**0.5, "mae": absolute}
    assert model.evaluate(case.data(), verbose=0, return_dict=True) == pytest.approx(expected, 1e-4)


def predict(case, _):
    model = trained(case)
    expected = job.scores(weights_of(model))
    np.testing.assert_allclose(model.predict(case.data(), verbose=0), expected, atol=1e-5)
    found = model.predict(job.request(slice(8)), verbose=0)
    np.testing.assert_allclose(found, expected[:8], atol=1e-5)


def summary(case, _):
    lines = []
    trained(case).summary(print_fn=lambda line, **_: lines.append(line), line_length=120)
    assert "embedding (TPUEmbedding)" in "".join(lines)
    assert trained(case).count_params() >= 21 * 4 + 150 * 3 + 12


def get_config(case, _):
    model = trained(case)
    config = model.get_layer("embedding").get_config()
    assert TPUEmbedding.from_config(json.loads(json.dumps(config))).get_config() == config
    _assert_is_a_copy(type(model).from_config(model.get_config()), model)


def clone_model(case, _):
    _assert_is_a_copy(keras.models.clone_model(trained(case)), trained(case))


def _assert_is_a_copy(copy, model):
    copy.predict(job.request(slice(4)), verbose=0)
    assert not np.allclose(weights_of(copy)["films"], weights_of(model)["films"])
    copy.set_weights(model.get_weights())
    assert_scores_plain_ids(copy, weights_of(model))


def keras_file(case, folder):
    before = weights_of(trained(case))
    trained(case).save(str(folder / "model.keras"))
    loaded = keras.models.load_model(str(folder / "model.keras"))
    assert_scores_plain_ids(loaded, before)
    loaded.fit(case.data(), verbose=0)
    assert_same_weights(weights_of(loaded), job.after_an_epoch(before), 1e-5)


def save_weights(case, folder):
    trained(case).save_weights(str(folder / "model.weights.h5"))
    other = case.model(seed=1)
    other(job.request(slice(job.BATCH)))
    other.load_weights(str(folder / "model.weights.h5"))
    assert_same_weights(weights_of(other), weights_of(trained(case)))


def model_checkpoint(case, folder):
    model, record = trained(case), Record()
    saving = keras.callbacks.ModelCheckpoint(str(folder / "{epoch}.keras"))
    model.fit(case.data(), epochs=2, callbacks=[saving, record], verbose=0)
    assert_scores_plain_ids(keras.models.load_model(str(folder / "1.keras")), record.weights[1])


def backup_and_restore(case, folder):
    def run(model, *callbacks):
        return model.fit(case.data(), epochs=3, callbacks=list(callbacks), verbose=0)

    adagrad = functools.partial(optimizers.Adagrad, 0.1)  # Its state must come back too.
    first, second = case.model(adagrad), case.model(adagrad, seed=1)
    with pytest.raises(InterruptedError):
        run(first, keras.callbacks.BackupAndRestore(str(folder)), Record(stop_at=2))
    assert run(second, keras.callbacks.BackupAndRestore(str(folder))).epoch == [2]
    first._training_state = None  # tf-keras leaves it there, and would skip the epoch.
    first.fit(case.data(), verbose=0)
    assert_same_weights(weights_of(second), weights_of(first))


def early_stopping(case, _):
    model, record = trained(case), Record()
    # The loss falls, so by this measure the first epoch is the best.
    stop = keras.callbacks.EarlyStopping(patience=2, mode="max", restore_best_weights=True)
    history = model.fit(
        case.data(), validation_data=case.data(), epochs=9, callbacks=[stop, record], verbose=0
    )
    assert history.epoch == [0, 1, 2]
    assert_same_weights(weights_of(model), record.weights[1])


def mixed_precision(case, _):
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        model, record = case.model(), Record()
        model.fit(case.data(), epochs=2, callbacks=[record], verbose=0)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    vectors = model.get_layer("embedding")(job.request(slice(job.BATCH))["features"])
    assert (
        "bfloat16" in str(vectors["seen"].dtype) and weights_of(model)["films"].dtype == np.float32
    )
    assert_same_weights(weights_of(model), job.after_an_epoch(record.weights[-1]), 0.02)


def export(case, folder):
    import tensorflow as tf

    model = trained(case)
    model.export(str(folder), **({} if IS_LEGACY else {"verbose": False}))
    served = tf.saved_model.load(str(folder))
    for rows in (slice(1), slice(7)):
        found = served.serve(job.request(rows))
        np.testing.assert_allclose(found, job.scores(weights_of(model), rows), atol=1e-5)
