"""A model that reads a history's vectors, mask and numbers, from every kind of batch."""

import os

import numpy as np
import pytest

import tpuinput
from tests.keras.workers import runs_under

CONFIG = """
global_batch_size = 16
tpu = "v5p-8"
data = { label = "rating", time = "time", time_unit = "s", sequences = ["seen.time", "seen.rating"] }
histories.seen = { by = "user", length = 3 }
tables.items = { vocabulary_size = 9, dim = 8 }
features.seen = { table = "items", column = "seen.item", sequence = true }
"""  # noqa: E501
ITEMS = [[1, 2, None, None, None, 3, 4], [None, 5, 0, None, 6], [7] * 6]  # By user.
START = 1_700_000_001  # float32 would round it.
large = pytest.mark.large


def job_in(folder, start=START):
    """Returns the config, the log, and what `Probe` should find in each row."""
    lines, expected = ["user,item,rating,time"], []
    for user, items in enumerate(ITEMS):
        for n, item in enumerate(items):
            lines.append(f"{user},{'' if item is None else item},{n}.5,{start + n}")
            seen = range(max(n - 3, 0), n)
            ids = sum(items[at] is not None for at in seen)
            times = sum((start + at) % 10 for at in seen)
            expected.append([len(seen), ids, times, sum(at + 0.5 for at in seen)])
    (folder / "job.toml").write_text(CONFIG)
    (folder / "log.csv").write_text("\n".join(lines) + "\n")
    return tpuinput.load_config(folder / "job.toml"), folder / "log.csv", expected


def probe(config, plan, style="subclassed"):
    """Gives each row's unmasked positions, its ids, and sums of its times and ratings."""
    from tests.keras.conformance.models import IS_LEGACY, TPUEmbedding, keras, optimizers

    if IS_LEGACY:
        import tensorflow as tf

        cast, total, stack = tf.cast, tf.reduce_sum, tf.stack
    else:
        cast, total, stack = keras.ops.cast, keras.ops.sum, keras.ops.stack

    class Sums(keras.layers.Layer):
        def call(self, inputs, mask=None):
            vectors, times, ratings = inputs
            parts = mask[0], vectors[..., 0], times % 10, ratings
            return stack([total(cast(one, "float32"), 1) for one in parts], 1)

        def compute_output_spec(self, *_, **__):
            return keras.KerasTensor((None, 4))

        def compute_mask(self, *_, **__):
            return None

    class Probe(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.embedding, self.sums = embedding(), Sums()

        def call(self, batch):
            vectors = self.embedding(batch["features"])["seen"]
            return self.sums([vectors, *map(batch["sequences"].__getitem__, config.data.sequences)])

    def embedding():
        size = {"plan": plan} if plan else {"per_core_batch_size": 16}
        return TPUEmbedding(config.features, optimizers.SGD(0.0), initializer="ones", **size)

    if style == "subclassed":
        model = Probe()
    else:
        ids = {"seen": keras.Input((None,), dtype="int32")}
        kinds = {"seen.time": "int64", "seen.rating": "float32"}
        numbers = {name: keras.Input((3,), dtype=kind) for name, kind in kinds.items()}
        sums = Sums()([embedding()(ids)["seen"], *numbers.values()])
        model = keras.Model({"features": ids, "sequences": numbers}, sums)
    model.compile(optimizers.SGD(0.0), "mse")
    return model


def batches_of(config, log, form):
    """Returns the batches, and the plan if they are packed."""
    plan = config.plan(limits={"items": tpuinput.Limits(16, 16)}) if "packed" in form else None
    if "feed" in form:
        one_core = config.plan(topology=tpuinput.Topology(1, 1))
        return tpuinput.feed(config, log, plan or one_core, shuffle=False), plan
    from tpuinput.tf import clean, distribute, read_dataset

    batches = read_dataset(config, log, per_host_batch_size=16)
    if plan:
        return distribute(batches, None, global_batch_size=16, plan=plan), plan
    return batches.apply(clean(config.features, dense=True)) if "dense" in form else batches, None


def check_fit_and_predict(folder, form, style):
    config, log, expected = job_in(folder)
    batches, plan = batches_of(config, log, form)
    model = probe(config, plan, style)
    assert np.isfinite(model.fit(batches, verbose=0).history["loss"]).all()
    np.testing.assert_array_equal(model.predict(batches, verbose=0), expected)


def cases(quick):
    forms = {
        "tf_keras": ["dataset", "dense dataset", "packed dataset"],
        "tensorflow": ["feed", "packed feed", "dataset", "dense dataset", "packed dataset"],
        "jax": ["feed", "packed feed", "dataset", "dense dataset"],
        "v5p-8": ["packed feed"],
    }
    every = [
        (setup, form, style)
        for setup in forms
        for form in forms[setup]
        for style in ("subclassed", "functional")
    ]
    return [pytest.param(*one, marks=[] if one in quick else large) for one in every]


@pytest.mark.parametrize(
    ("setup", "form", "style"),
    cases({("tf_keras", "dense dataset", "subclassed"), ("v5p-8", "packed feed", "functional")}),
)
def test_a_history_that_ends_in_empty_events_keeps_its_length(under, tmp_path, setup, form, style):
    under(setup, check_fit_and_predict, tmp_path, form, style)


@runs_under("jax")
def test_the_layer_follows_the_lengths_of_a_batch_on_the_devices(tmp_path):
    import keras

    import tpuinput.jax
    from tpuinput.keras import TPUEmbedding

    config, log, expected = job_in(tmp_path)
    plan = config.plan(topology=tpuinput.Topology(1, 1))
    batch = next(iter(tpuinput.jax.feed(config, log, plan, shuffle=False)))
    mask = keras.src.backend.get_keras_mask(TPUEmbedding(config.features, None)(batch)["seen"])
    assert mask.sum(axis=1).tolist() == [row[0] for row in expected[:16]]


@pytest.mark.parametrize("form", ["feed", "packed feed", pytest.param("dataset", marks=large)])
@runs_under("jax")
def test_times_that_jax_would_cut_are_refused(tmp_path, form):
    config, log, _ = job_in(tmp_path, start=2**31)
    batches, plan = batches_of(config, log, form)
    with pytest.raises(Exception, match=r"seen.time. has integers of over 32.*JAX_ENABLE_X64"):
        probe(config, plan).fit(batches, verbose=0)
    if form == "feed":
        with pytest.raises(tpuinput.BatchError, match=r'"seen.time" has integers of over 32'):
            probe(config, plan)(next(tpuinput.read(config, log, per_host_batch_size=16)))


@large
@runs_under("tf_keras", "tensorflow", "jax")
def test_an_export_takes_the_sequences_in_their_own_types(tmp_path):
    import tensorflow as tf

    from tests.keras.conformance.models import keras

    config, log, _ = job_in(tmp_path)
    model = probe(config, None)
    model.fit(batches_of(config, log, "dataset")[0], verbose=0)
    model.save(tmp_path / "model.keras")
    objects = {"Probe": type(model)}
    model = keras.models.load_model(tmp_path / "model.keras", objects, compile=False)
    assert model.built
    model.export(str(tmp_path / "export"))
    kind = np.int32 if os.environ["SETUP"] == "jax" else np.int64
    request = {
        "features": ({"seen": np.array([[1, 0, 2]], kind)}, {"seen": np.float32([[1, 0, 1]])}),
        "sequences": {
            "seen.time": np.array([[START, START + 1, START + 2]], kind),
            "seen.rating": np.float32([[0.5, 1, 2]]),
        },
    }
    served = tf.saved_model.load(str(tmp_path / "export"))
    found = served.serve(tf.nest.map_structure(tf.constant, request))
    assert found.numpy().tolist() == [[3, 2, 6, 3.5]]
