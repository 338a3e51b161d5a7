"""Training on emulated SparseCores."""

import functools

import keras
import numpy as np
import pytest

import tpuinput.keras
from tests.keras.workers import runs_under
from tpuinput import FeatureSpec, Plan, SpecError, TableSpec, Topology

SIZES = {"user": 300, "film": 40}
FEATURES = {name: FeatureSpec(TableSpec(name, size, 5)) for name, size in SIZES.items()}


@functools.cache
def job(steps=20, every_id=False):
    """Returns a plan with one stack, the ids of each step, and its labels."""
    random = np.random.default_rng(0)
    rows = 320 if every_id else 32

    def ids(size):
        return random.permutation(rows) % size if every_id else random.integers(size, size=rows)

    batches = [{name: ids(size) for name, size in SIZES.items()} for _ in range(steps)]
    plan = Plan(FEATURES, Topology.from_name("v5p-8"), global_batch_size=rows, stacking="auto")
    return tpuinput.fit_limits(plan, batches), batches, random.random((steps, rows), np.float32)


def packed(plan, ids, label):
    return {"packed": tpuinput.pack(plan, ids), "label": label, "mask": np.ones(len(label), bool)}


class Dot(keras.Model):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, batch):
        vectors = self.embedding(batch)
        return keras.ops.sum(vectors["user"] * vectors["film"], 1, keepdims=True)


def model_for(plan, optimizer, kind=Dot, **options):
    model = kind(tpuinput.keras.TPUEmbedding(FEATURES, optimizer, plan=plan, **options))
    model.embedding.build()
    model.compile(optimizer, "mse")
    return model


def peer_for(tables, optimizer):
    ids = {name: keras.Input((), dtype="int32", name=name) for name in SIZES}
    layers = {
        k: keras.layers.Embedding(len(v), 5, weights=v, name=f"{k}s") for k, v in tables.items()
    }
    peer = keras.Model(ids, keras.layers.Dot(1)([layers[name](ids[name]) for name in SIZES]))
    peer.compile(optimizer, "mse")
    return peer, layers


OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(2.0),
    "adagrad": lambda: keras.optimizers.Adagrad(0.5, initial_accumulator_value=0.0, epsilon=1e-3),
    "schedule": lambda: keras.optimizers.Adagrad(keras.optimizers.schedules.CosineDecay(0.5, 20)),
    "adam": lambda: keras.optimizers.Adam(0.05, epsilon=1e-4),
    "ftrl": lambda: keras.optimizers.Ftrl(0.5, -0.4, 0.2, 1e-4, 0.01, beta=0.1),
}


@runs_under("v5p-8")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_tables_after_20_steps_are_those_of_keras_embedding(name):
    # Keras's Adam and Ftrl also change the rows that a step does not name.
    plan, batches, labels = job(every_id=name in ("adam", "ftrl"))
    model = model_for(plan, OPTIMIZERS[name]())
    first = model.embedding.get_embedding_tables()
    peer, layers = peer_for(first, OPTIMIZERS[name]())
    for ids, label in zip(batches, labels, strict=True):
        model.train_on_batch(packed(plan, ids, label))
        peer.train_on_batch(ids, label[:, None])
    for table, found in model.embedding.get_embedding_tables().items():
        assert abs(found - first[table]).max() > 0.05
        np.testing.assert_allclose(found, layers[table].get_weights()[0], atol=2e-5)


@runs_under("v5p-8")
def test_each_core_holds_its_share_and_the_first_values_are_those_of_a_cpu():
    initializer = keras.initializers.RandomNormal(seed=3)
    layer = model_for(job()[0], "adagrad", initializer=initializer).embedding
    (stack,) = layer.embedding_tables.values()
    assert {shard.data.shape for shard in stack.value.addressable_shards} == {(128, 8)}
    for name, table in layer.get_embedding_tables().items():
        np.testing.assert_allclose(table, initializer(table.shape), atol=1e-7, err_msg=name)
    layer.set_embedding_tables({"film": np.arange(200).reshape(40, 5)})
    assert np.array(layer({"user": [0], "film": [7]})["film"]).tolist() == [[35, 36, 37, 38, 39]]
    np.testing.assert_allclose(
        layer.get_embedding_tables()["user"], initializer((300, 5)), atol=1e-7
    )


@runs_under("v5p-8")
def test_the_steps_are_lowered_to_sparsecore_operations():
    import jax

    from tpuinput.keras._keras3.model.feeds import one_batch

    plan, batches, labels = job()
    model = model_for(plan, "adagrad")
    model.train_on_batch(batch := packed(plan, batches[0], labels[0]))
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = [[one.value for one in group] for group in (*groups, model.metrics_variables)]
    batch = one_batch(batch, [model.embedding])

    def lowered(step, *state):
        return jax.jit(step).trace(state, batch).lower(lowering_platforms=("tpu",)).as_text()

    training = lowered(model.train_step, *state)
    assert training.count("@SparseDenseMatmulGradOpWithOptimizerUpdate") == 1
    others = lowered(model.test_step, *state[:2], state[3]), lowered(model.predict_step, *state[:2])
    for text in (training, *others):
        assert text.count("@SparseDenseMatmulOp") == 1 and "callback" not in text


@runs_under("v5p-8")
def test_tables_in_another_layout_of_memory_are_made_trained_and_overwritten():
    """A TPU wants a tiling of its own, which a CPU lacks. Columns first stands for it."""
    import jax
    from jax.experimental.layout import Format, Layout
    from jax_tpu_embedding.sparsecore.utils import utils

    plan, batches, labels = job()
    usual = model_for(plan, "sgd")
    with pytest.MonkeyPatch.context() as patch:
        odd = Layout(major_to_minor=(1, 0))
        patch.setattr(
            utils, "embedding_table_format", lambda *at: Format(odd, jax.NamedSharding(*at))
        )
        model = model_for(plan, "sgd")
    model.embedding.set_embedding_tables(usual.embedding.get_embedding_tables())
    for one in (usual, model):
        one.train_on_batch(packed(plan, batches[0], labels[0]))
    (stack,) = model.embedding.embedding_tables.values()
    assert stack.value.format.layout.major_to_minor == (1, 0)
    np.testing.assert_allclose(
        *(x.embedding.get_embedding_tables()["user"] for x in (usual, model))
    )


class Twice(Dot):
    def call(self, batch):
        return super().call(batch) + super().call(batch)


class AlsoPlain(Dot):
    def call(self, batch):
        return super().call(batch) + super().call({"user": [1], "film": [2]})


class Penalized(Dot):
    def call(self, batch):
        self.add_loss(sum(keras.ops.sum(one**2) for one in self.trainable_weights))
        return super().call(batch)


class Unused(Dot):
    def call(self, batch):
        return keras.ops.stop_gradient(super().call(batch))


@runs_under("v5p-8")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("twice", "called twice"),
        ("unused", "trainable to False"),
        ("plain", "only from packed input"),
        ("also plain", "only from packed input"),
        ("penalty", "penalty on the vectors"),
        ("scaled", "mixed_bfloat16"),
        ("accumulated", "gradient_accumulation_steps"),
        ("no optimizer", "has no optimizer"),
        ("other stacks", "other features or stacks"),
    ],
)
def test_what_would_spoil_the_tables_is_refused(fault, message, tmp_path):
    plan, batches, labels = job()
    kind = {"twice": Twice, "unused": Unused, "penalty": Penalized, "also plain": AlsoPlain}.get(
        fault, Dot
    )
    model = kind(
        tpuinput.keras.TPUEmbedding(FEATURES, None if fault == "no optimizer" else "sgd", plan=plan)
    )
    optimizer = keras.optimizers.SGD(
        gradient_accumulation_steps=2 if fault == "accumulated" else None
    )
    model.compile(
        keras.optimizers.LossScaleOptimizer(optimizer) if fault == "scaled" else optimizer, "mse"
    )
    model.embedding.build()
    before = model.embedding.get_embedding_tables()
    with pytest.raises(SpecError, match=message):
        if fault == "plain":
            model.fit(batches[0], labels[0], verbose=0)
        else:
            model.fit(
                feed_of(batches, labels, tmp_path, "none" if fault == "other stacks" else "auto"),
                verbose=0,
            )
    np.testing.assert_array_equal(model.embedding.get_embedding_tables()["user"], before["user"])


def feed_of(batches, labels, folder, stacking="auto"):
    import pyarrow as pa

    tables = [
        f"tables.{name} = {{ vocabulary_size = {size}, dim = 5 }}" for name, size in SIZES.items()
    ]
    lines = ['tpu = "v5p-8"', "global_batch_size = 32", 'data.label = "label"', *tables]
    lines += [f'features.{name}.table = "{name}"' for name in SIZES]
    (folder / "job.toml").write_text(
        "\n".join(lines + ['stacking = "auto"'] * (stacking == "auto"))
    )
    columns = {name: np.concatenate([ids[name] for ids in batches]) for name in SIZES}
    config, rows = (
        tpuinput.load_config(folder / "job.toml"),
        pa.table({**columns, "label": labels.ravel()}),
    )
    return tpuinput.feed(config, rows, tpuinput.fit_limits(config.plan(), batches), shuffle=False)


@runs_under("v5p-8")
def test_a_callback_sets_the_tables_learning_rate_too(tmp_path):
    plan, batches, labels = job()
    model = model_for(plan, keras.optimizers.SGD(1.0))
    model.compile(keras.optimizers.SGD(1.0), "mse")  # Alike, as after load_model.
    peer, layers = peer_for(model.embedding.get_embedding_tables(), keras.optimizers.SGD(1.0))

    class Wobble(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if batch in (3, 7):
                self.model.optimizer.learning_rate *= 0.8

    halve = [keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2), Wobble()]
    model.fit(feed_of(batches, labels, tmp_path), epochs=3, callbacks=halve, verbose=0)
    ids = {name: np.concatenate([one[name] for one in batches]) for name in SIZES}
    peer.fit(ids, labels.reshape(-1, 1), 32, epochs=3, callbacks=halve, shuffle=False, verbose=0)
    found = model.embedding.get_embedding_tables()["film"]
    np.testing.assert_allclose(found, layers["film"].get_weights()[0], atol=1e-5)


@runs_under("v5p-8")
@pytest.mark.parametrize("way", ["load_model", "load_weights", "compile"])
def test_the_tables_keep_sharing_the_models_rate(folder, way, tmp_path):
    from tests.keras.conformance import job, models

    def model_of():  # The two optimizers are alike, and not the same.
        return models.compiled(case.model(make_optimizer=fast), fast())

    case, fast = models.Case(folder), functools.partial(keras.optimizers.SGD, 9 * job.RATE)
    model, path = model_of(), tmp_path / "model.keras"
    model.optimizer.learning_rate = job.RATE
    model.fit(case.data(), verbose=0)
    model.save(path)
    if way == "load_model":
        model = keras.saving.load_model(path)
    elif way == "load_weights":
        (model := model_of()).optimizer.build(model.trainable_variables)
        model.load_weights(path)
    else:
        model = models.compiled(model_of(), keras.optimizers.SGD(job.RATE))
    before = models.weights_of(model)
    model.fit(case.data(), verbose=0)
    models.assert_same_weights(models.weights_of(model), job.after_an_epoch(before), 1e-5)


@runs_under("v5p-8")
@pytest.mark.parametrize("when", ["created", "built"])
def test_a_frozen_layer_keeps_its_tables(when):
    plan, batches, labels = job()
    layer = tpuinput.keras.TPUEmbedding(FEATURES, "sgd", plan=plan, trainable=when == "built")
    ids = {name: keras.Input((), dtype="int32", name=name) for name in SIZES}
    model = keras.Model(ids, keras.layers.Dense(1)(layer(ids)["user"]))
    if when == "built":
        layer.trainable = False
    model.compile("sgd", "mse")
    before = model.get_weights()
    model.train_on_batch(packed(plan, batches[0], labels[0]))
    model.train_on_batch(batches[0], labels[0])
    changed = [not np.array_equal(*pair) for pair in zip(before, model.get_weights(), strict=True)]
    assert changed[-2:] == [True, True] and not any(changed[:-2])


@runs_under("v5p-8")
def test_a_loop_of_the_users_own_takes_the_batches_of_the_jax_feed(folder):
    import jax

    import tpuinput.jax
    from tests.keras.conformance import job, models

    plan = job.plan_of(folder)
    layer = tpuinput.keras.TPUEmbedding(plan.features, keras.optimizers.SGD(1.0), plan=plan)
    batch = next(
        iter(tpuinput.jax.feed(folder / "job.toml", folder / "rows.csv", plan, shuffle=False))
    )
    layer.build()
    before, optimizer = layer.get_embedding_tables()["users"], models.optimizers.Adam()
    optimizer.build(layer.trainable_variables)

    @jax.jit
    def step(values, batch):
        def total(values):
            with keras.StatelessScope(zip(layer.trainable_variables, values, strict=True)):
                return layer(batch)["user"].sum()

        return optimizer.stateless_apply(optimizer.variables, jax.grad(total)(values), values)[0]

    values = step([one.value for one in layer.trainable_variables], batch)
    for variable, value in zip(layer.trainable_variables, values, strict=True):
        variable.assign(value)
    uses = np.bincount(job.columns()["user"][:32, 0], minlength=21)
    np.testing.assert_allclose(
        layer.get_embedding_tables()["users"], before - uses[:, None], atol=1e-5
    )
