"""What Keras 3's `fit`, `evaluate` and `predict` make of our feeds and datasets."""

import contextlib
import dataclasses
from unittest import mock

import keras
import numpy as np
import pytest

import tpuinput.keras
from tests.keras.conformance import job
from tests.keras.workers import runs_under
from tpuinput import CapacityError, Limits, SpecError, Topology


def case_of(folder, *arguments):
    from tests.keras.conformance import models

    return models, models.Case(folder, *arguments)


class Ages(keras.Model):
    """Creates its layer late, reads more than a request has, and keeps each step's ages."""

    def build(self, _):
        self.embedding, self.seen = (
            tpuinput.keras.TPUEmbedding(self.plan.features, "sgd", plan=self.plan),
            [],
        )

    def call(self, batch, training=False):
        if training:
            self.seen += np.array(batch["dense"][:, 0])[np.array(batch["mask"])].tolist()
        return self.embedding(batch)["user"][:, :1] * keras.ops.cast(
            batch["lengths"]["seen"][:, None], "float32"
        )


@runs_under("jax")
def test_each_epoch_has_the_order_of_the_feeds_own(folder):
    model, (_, case) = Ages(), case_of(folder)
    model.plan = case.plan
    model.compile("sgd", "mse", run_eagerly=True)
    feed = case.data(shuffle=True, seed=5)
    history = model.fit(feed, epochs=2, verbose=0)
    model.fit(feed, callbacks=keras.callbacks.CallbackList(add_history=True, model=model))
    model.fit(case.data(shuffle=True, seed=5), initial_epoch=3, epochs=4, verbose=0)
    batches = case.data(shuffle=True, seed=5, epochs=4)
    expected = np.concatenate([batch["dense"][batch["mask"], 0] for batch in batches])
    assert (
        list(model.seen) == expected.tolist() and len({*map(tuple, expected.reshape(4, -1))}) == 4
    )
    assert history.params["steps"] == 3 and feed.stats.rows == 3 * job.ROWS


@runs_under("jax")
def test_an_endless_feed_goes_on_from_its_state(folder):
    models, case = case_of(folder)
    whole, parts = case.model(), case.model()
    whole.fit(case.data(shuffle=True), epochs=2, verbose=0)
    first = case.data(shuffle=True, epochs=None)
    parts.fit(first, steps_per_epoch=2, verbose=0)
    rest = case.data(shuffle=True, epochs=None, state=first.get_state())
    parts.fit(rest, steps_per_epoch=2, epochs=2, verbose=0)
    models.assert_same_weights(models.weights_of(parts), models.weights_of(whole))
    with pytest.raises(SpecError, match="cannot have a state"):
        parts.fit(case.data(shuffle=True, state=first.get_state()))


@runs_under("jax", "tensorflow")
def test_rows_that_where_leaves_out_count_nowhere(folder):
    models, case = case_of(folder)
    model, chosen = case.model(), job.columns()["age"][:, 0] < 0.3
    feed = case.data(where=lambda batch: batch["dense"][:, 0] < 0.3)
    expected = job.scores(models.weights_of(model))[chosen]
    np.testing.assert_allclose(model.predict(feed, verbose=0), expected, atol=1e-5)
    model.compile("sgd", "mae", metrics=["mse"], weighted_metrics=["mae"], steps_per_execution=2)
    errors = expected - job.columns()["rating"][chosen]
    found = model.evaluate(feed, verbose=0, return_dict=True)
    absolute = np.mean(abs(errors))
    assert found == pytest.approx(
        {"loss": absolute, "mae": absolute, "mse": np.mean(errors**2)}, 1e-4
    )


@runs_under("jax")
def test_class_weights_apply(folder):
    models, case = case_of(folder)
    model, ratings = case.model(lambda: keras.optimizers.SGD(0.0)), job.columns()["rating"]
    squares = (job.scores(models.weights_of(model)) - ratings) ** 2
    loss = model.fit(case.data(), class_weight={2: 5.0}, verbose=0).history["loss"]
    assert loss == pytest.approx([np.mean(squares * np.where(ratings == 2, 5, 1))], 1e-4)


@runs_under("jax", "tensorflow")
@pytest.mark.parametrize("style", ["functional", "subclassed"])
def test_read_dataset_trains_with_no_glue(folder, style):
    models, case = case_of(folder, style, "plain")
    model = case.model()
    model.evaluate(case.data(tf_data=True), verbose=0)
    before = models.weights_of(model)
    assert model.fit(case.data(tf_data=True), verbose=0).params["steps"] == 3
    models.assert_same_weights(models.weights_of(model), job.after_an_epoch(before), 1e-5)


@runs_under("tensorflow")
@pytest.mark.parametrize(("style", "form"), [("functional", "packed"), ("subclassed", "plain")])
def test_distribute_feeds_the_replicas_of_a_strategy(folder, style, form):
    from tests.tf_devices import mirrored
    from tpuinput.tf import distribute

    models, case = case_of(folder, style, form)
    strategy = mirrored(2)
    with strategy.scope():
        model = case.model(per_core_batch_size=None)
    batches = case._replace(form="plain").data(tf_data=True)
    steps = distribute(batches, strategy, global_batch_size=job.BATCH, plan=case.plan)
    first = model.evaluate(steps, verbose=0, return_dict=True)["loss"]
    expected = job.scores(models.weights_of(model))
    assert first == pytest.approx(np.mean((expected - job.columns()["rating"]) ** 2), 1e-4)
    np.testing.assert_allclose(model.predict(steps, verbose=0), expected, atol=1e-5)
    before = models.weights_of(model)
    assert model.fit(steps, verbose=0).params["steps"] == len(steps) == 3
    models.assert_same_weights(models.weights_of(model), job.after_an_epoch(before), 1e-5)
    with pytest.raises(SpecError, match=r"tf\.distribute"):
        model.fit(case.data())


@runs_under("jax")
def test_tf_data_that_jax_would_misread_is_refused():
    import tensorflow as tf

    layer = tpuinput.keras.TPUEmbedding(tpuinput.FeatureSpec(tpuinput.TableSpec("t", 9, 2)), None)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), layer])
    with pytest.raises(SpecError, match="dense=True"):
        model.predict(tf.data.Dataset.from_tensors(tf.ragged.constant([[1, 2], [3]])))
    with pytest.raises(tf.errors.InvalidArgumentError, match="32 bits"):
        model.predict(tf.data.Dataset.from_tensors(np.array([[2**32 + 5]])), verbose=0)


@runs_under("jax")
def test_a_feed_that_would_mislead_is_refused_and_the_model_survives(folder):
    models, case = case_of(folder)
    model = case.model()
    before = models.weights_of(model)
    pod = dataclasses.replace(case.plan, topology=Topology(2, 2, 4))
    tight = dataclasses.replace(case.plan, limits=dict.fromkeys(case.plan.stacks, Limits(1, 1)))
    for call, error, message in [
        (lambda: model.predict(case.data(shuffle=True)), SpecError, "shuffle=False"),
        (lambda: model.fit(case.data(), np.ones(job.ROWS)), SpecError, "its own y"),
        (lambda: model.fit(case.data(pod)), SpecError, "one of 2 hosts"),
        (lambda: model.evaluate(case.data(tight), verbose=0), CapacityError, "needs"),
    ]:
        with pytest.raises(error, match=message):
            call()
        models.assert_same_weights(models.weights_of(model), before)


@runs_under("jax")
def test_a_functional_model_that_changes_packed_ids_is_refused(folder):
    _, case = case_of(folder)
    ids = {name: keras.Input((None,), dtype="int32") for name in case.plan.features}
    layer = tpuinput.keras.TPUEmbedding(case.plan.features, None, plan=case.plan)
    for given, message in [
        (ids | {"user": ids["user"] + 1}, '"user" goes to another layer'),
        (ids | {"liked": ids["seen"], "seen": ids["liked"]}, 'passes "seen" as feature "liked"'),
    ]:
        with pytest.raises(SpecError, match=message):
            keras.Model(ids, layer(given)["user"]).predict(case.data(), verbose=0)


@runs_under("jax")
@pytest.mark.parametrize("style", ["functional", "subclassed"])
def test_a_model_can_be_called_on_a_batch(folder, style):
    models, case = case_of(folder, style)
    model, files = case.model(), (folder / "job.toml", folder / "rows.csv")
    for batch in (next(case.data()), next(tpuinput.read(*files, per_host_batch_size=job.BATCH))):
        found = model(batch)
        expected = job.scores(models.weights_of(model), slice(job.BATCH))
        np.testing.assert_allclose(found, expected, atol=1e-5)
    models.assert_scores_plain_ids(model, models.weights_of(model))


class EachPosition(keras.Model):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, ids):
        return self.embedding(ids)["seen"]


@runs_under("tensorflow")
def test_padded_steps_of_any_dataset_count_their_real_positions(tmp_path):
    import tensorflow as tf

    from tpuinput.tf import distribute

    table = tpuinput.TableSpec("t", 9, 2)
    features = {"seen": tpuinput.FeatureSpec(table, sequence=True, max_length=4, padding_id=0)}
    random = np.random.default_rng(0)
    ids, labels = {"seen": random.integers(1, 9, (6, 4)) * [1, 1, 1, 0]}, random.random((6, 4, 2))
    plan = tpuinput.Plan(
        features, Topology(1, 1, 2), global_batch_size=4, limits={"t": Limits(8, 8)}
    )
    model = EachPosition(tpuinput.keras.TPUEmbedding(features, None, plan=plan))
    model.compile("sgd", "mse", metrics=["mae"])
    batches = tf.data.Dataset.from_tensor_slices((ids, labels)).batch(4)
    steps = distribute(batches, None, global_batch_size=4, remainder="pad", plan=plan)
    found = model.evaluate(steps, verbose=0)
    vectors = model.embedding.get_embedding_tables()["t"][ids["seen"][:, :3]]
    errors = vectors - labels[:, :3]
    assert found == pytest.approx([np.mean(errors**2), np.mean(abs(errors))], 1e-4)
    model.export(tmp_path, verbose=False)
    served = tf.saved_model.load(tmp_path)
    np.testing.assert_allclose(served.serve(ids)[:, :3], vectors, atol=1e-6)


@runs_under("tf_keras", "tensorflow", "jax")
def test_a_loss_or_metric_of_the_whole_batch_is_refused(folder):
    def whole(y_true, y_pred):
        return (y_true - y_pred)[0, 0]

    model = case_of(folder)[1].model()
    for options in ({"loss": whole}, {"loss": "mse", "metrics": [whole]}):
        model.compile("sgd", **options)
        with pytest.raises(ValueError) as caught:  # Keras 3.16 raises its own from ours.
            model.evaluate(case_of(folder)[1].data(), verbose=0)
        assert '"whole" gives one number' in f"{caught.value} {caught.value.__cause__}"


@runs_under("tf_keras", "jax")
@pytest.mark.parametrize("compiled_loss", [None, "mse"])
def test_a_compute_loss_of_the_models_own_gets_the_label(folder, compiled_loss):
    models, case = case_of(folder, "subclassed")

    class Own(models.Subclassed):
        def compute_loss(self, x, y, y_pred, sample_weight, training=True):
            real = sample_weight[None]
            return (real @ (y - y_pred) ** 2 / (real @ sample_weight[:, None]))[0, 0]

    model = Own(case.model().embedding)
    model.compile(models.optimizers.SGD(job.RATE), compiled_loss)
    model.predict(case.data(), verbose=0)
    before = models.weights_of(model)
    model.fit(case.data(), verbose=0)
    models.assert_same_weights(models.weights_of(model), job.after_an_epoch(before), 1e-5)


@runs_under("jax")
def test_a_plan_with_no_sparsecores_serves_too(folder):
    models, case = case_of(folder)
    plan = dataclasses.replace(case.plan, topology=Topology.from_name("v5e-4"), limits={})
    with keras.RematScope("full"):
        layer = tpuinput.keras.TPUEmbedding(plan.features, "sgd", plan=plan)
    model = models.compiled(models.functional(layer), keras.optimizers.SGD(job.RATE))
    before = models.weights_of(model)
    model.fit(case.data(plan), verbose=0)
    models.assert_same_weights(models.weights_of(model), job.after_an_epoch(before), 1e-5)


@runs_under("tf_keras", "jax")
def test_class_weights_for_tf_data_need_the_label_beside_the_batch(folder):
    models, case = case_of(folder, "functional", "plain")
    model, batches = case.model(lambda: models.optimizers.SGD(0.0)), case.data(tf_data=True)
    ratings, weights = job.columns()["rating"], {0: 1.0, 1: 1.0, 2: 5.0, 3: 1.0}
    with pytest.raises(SpecError, match="Map the dataset"):
        model.fit(batches, class_weight=weights)
    pairs = batches.map(lambda batch: (batch, batch["label"]))
    loss = model.fit(pairs, class_weight=weights, verbose=0).history["loss"]
    squares = (job.scores(models.weights_of(model)) - ratings) ** 2
    assert loss == pytest.approx([np.mean(squares * np.where(ratings == 2, 5, 1))], 1e-4)


@runs_under("tf_keras", "jax")
def test_fit_refuses_labels_from_another_shuffle(folder):
    import tensorflow as tf

    _, case = case_of(folder, "functional", "plain")
    rows = case.data(tf_data=True, shuffle=True)
    with pytest.raises(SpecError, match="Two branches of a zip"):
        case.model().fit(tf.data.Dataset.zip(rows, rows.map(lambda batch: batch["label"])))


@runs_under("tf_keras", "jax")
def test_a_mask_of_the_users_own_is_no_padding(folder):
    models, _ = case_of(folder)
    feature = tpuinput.FeatureSpec(tpuinput.TableSpec("t", 9, 2))
    layer = tpuinput.keras.TPUEmbedding(feature, None, per_core_batch_size=2, initializer="ones")
    inputs = {"features": models.keras.Input((1,), dtype="int32"), "mask": models.keras.Input((2,))}
    model = models.keras.Model(inputs, layer(inputs["features"]) * inputs["mask"])
    x = {"features": np.array([[1], [2]]), "mask": np.array([[0.0, 1.0], [0.0, 0.0]])}
    assert model.predict(x, verbose=0).tolist() == x["mask"].tolist()


@runs_under("tf_keras", "jax")
def test_a_short_first_pass_cannot_shorten_later_epochs(folder):
    models, case = case_of(folder, "functional", "plain")
    files = folder / "job.toml", folder / "rows.csv"
    state = tpuinput.read(*files, per_host_batch_size=job.BATCH).get_state(2)
    model, resumed = case.model(), case.data(tf_data=True, state=state)
    with pytest.raises(SpecError, match="first pass short"):
        model.fit(resumed, epochs=2, verbose=0)
    model.fit(resumed, verbose=0)  # As the error advises.
    before = models.weights_of(model)
    model.fit(case.data(tf_data=True), epochs=2, verbose=0)
    expected = job.after_an_epoch(job.after_an_epoch(before))
    models.assert_same_weights(models.weights_of(model), expected, 1e-5)


@runs_under("jax")
def test_ids_of_a_generator_or_a_py_dataset_keep_their_top_bits():
    layer = tpuinput.keras.TPUEmbedding(tpuinput.FeatureSpec(tpuinput.TableSpec("t", 9, 2)), None)
    model = keras.Sequential([keras.Input((1,), dtype="int32"), layer])
    model.compile("sgd", "mse")
    steps = [(np.array([[value]]), np.ones((1, 2))) for value in (1, 2, 3, 2**32 + 5)]

    class Steps(keras.utils.PyDataset):
        num_batches = len(steps)

        def __getitem__(self, index):
            return steps[index]

    def validate(data, **options):
        model.fit(*steps[0], validation_data=data, **options)

    before = layer.get_embedding_tables()["t"]
    for run in (model.fit, model.evaluate, model.predict, validate):
        for data in ((step for step in steps), Steps()):
            with pytest.raises(tpuinput.BatchError, match="4294967301"):
                run(data, verbose=0)
    np.testing.assert_array_equal(layer.get_embedding_tables()["t"][5], before[5])


@runs_under("jax", "tensorflow")
def test_the_state_of_an_endless_feed_has_no_batch_that_was_only_read_ahead(folder):
    _, case = case_of(folder)
    trained, read = (case.data(shuffle=True, epochs=None) for _ in range(2))
    with contextlib.ExitStack() as stack:
        if keras.config.backend() == "jax":  # Keras reads ahead only on an accelerator.
            stack.enter_context(mock.patch("jax.default_backend", return_value="gpu"))
        case.model().fit(trained, steps_per_epoch=2, verbose=0)
    next(read), next(read)
    assert trained.get_state() == read.get_state()
