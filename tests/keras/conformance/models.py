"""The job's model, in the Keras that this process has. Only a worker imports it."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tpuinput
from tests.keras.conformance import job
from tpuinput.keras import TPUEmbedding

SETUP = os.environ["SETUP"]
IS_LEGACY = SETUP == "tf_keras"
TPU = SETUP if SETUP.startswith("v") else "v5p-8"
if IS_LEGACY:
    import tf_keras as keras

    optimizers = keras.optimizers.legacy
else:
    import keras

    optimizers = keras.optimizers


def _score(layers, vectors, dense):
    pool, join, score = layers
    return score(join([vectors["user"], vectors["liked"], pool(vectors["seen"]), dense]))


def _dense_layers():
    layers = keras.layers
    return [layers.GlobalAveragePooling1D(), layers.Concatenate(), layers.Dense(1, name="score")]


@keras.utils.register_keras_serializable("tests")
class Subclassed(keras.Model):
    def __init__(self, embedding, **options):
        super().__init__(**options)
        self.embedding, self.others = embedding, _dense_layers()

    def call(self, batch):
        return _score(self.others, self.embedding(batch["features"]), batch["dense"])

    def get_config(self):
        return {"embedding": self.embedding.get_config()}

    @classmethod
    def from_config(cls, config):
        return cls(TPUEmbedding.from_config(config["embedding"]))


def functional(embedding):
    ids = {
        name: keras.Input((None,), dtype="int32", name=name) for name in job.request()["features"]
    }
    dense = keras.Input((1,), name="dense")
    scores = _score(_dense_layers(), embedding(ids), dense)
    return keras.Model({"features": ids, "dense": dense}, scores)


class Case(NamedTuple):
    folder: Path
    style: str = "functional"
    form: str = "packed"

    @property
    def plan(self):
        return job.plan_of(self.folder, TPU) if self.form == "packed" else None

    def model(self, make_optimizer=lambda: optimizers.SGD(job.RATE), seed=0, **options):
        keras.utils.set_random_seed(seed)
        optimizer, features = make_optimizer(), job.plan_of(self.folder).features
        size = {} if self.plan else {"per_core_batch_size": job.BATCH}
        options = {"plan": self.plan, "name": "embedding", **size, **options}
        embedding = TPUEmbedding(features, optimizer, **options)
        model = (functional if self.style == "functional" else Subclassed)(embedding)
        return compiled(model, optimizer)

    def data(self, plan=None, **options):
        files = self.folder / "job.toml", self.folder / "rows.csv"
        plan, options = plan or self.plan, {"shuffle": False, **options}
        if options.pop("tf_data", False) or IS_LEGACY:
            from tpuinput.tf import distribute, read_dataset

            batches = read_dataset(*files, per_host_batch_size=job.BATCH, **options)
            return (
                distribute(batches, None, global_batch_size=job.BATCH, plan=plan)
                if plan
                else batches
            )
        one_core = tpuinput.Topology(1, 1)
        features = job.plan_of(self.folder).features
        plan = plan or tpuinput.Plan(features, one_core, global_batch_size=job.BATCH)
        return tpuinput.feed(*files, plan, **options)


def compiled(model, optimizer):
    metrics = [keras.metrics.RootMeanSquaredError("rmse"), keras.metrics.MeanAbsoluteError("mae")]
    model.compile(optimizer, "mse", metrics=metrics)
    return model


def weights_of(model):
    (layer,) = (one for one in model.layers if isinstance(one, TPUEmbedding))
    tables = layer.embedding_tables if IS_LEGACY else layer.get_embedding_tables()
    kernel, bias = model.get_layer("score").get_weights()
    assert np.isfinite(kernel).all()
    return {name: np.array(table) for name, table in tables.items()} | {
        "kernel": kernel,
        "bias": bias,
    }


def assert_same_weights(found, expected, atol=1e-6):
    assert found.keys() == expected.keys()
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], atol=atol, err_msg=name)


def assert_scores_plain_ids(model, weights, atol=1e-5):
    found = np.array(model(job.request(slice(5))), np.float32)
    np.testing.assert_allclose(found, job.scores(weights, slice(5)), atol=atol)
