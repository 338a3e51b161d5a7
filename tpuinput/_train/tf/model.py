"""The ranking model, in TensorFlow Recommenders."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_recommenders as tfrs

from tpuinput._model import architecture, user_model
from tpuinput._plan.plan import view_of
from tpuinput._train import metrics
from tpuinput._train.job.job import Job
from tpuinput.keras import TPUEmbedding

ModelPart: TypeAlias = "tf.Module | tf.keras.optimizers.legacy.Optimizer"


class TfRankingModel(tfrs.Model):  # type: ignore[misc]
    """Create it in the strategy's scope. It takes one core's share of a batch from `TfInput`."""

    def __init__(self, job: Job, *, serving: bool = False) -> None:
        super().__init__()
        plan, packs, self.binary = job.plan, job.packs, job.binary
        self._serving = serving  # It then takes any number of rows, and cleans the ids itself.
        self._global_batch_size, self._flag = plan.global_batch_size, job.options.model
        self._paths, self._history_inputs_in = (
            view_of(plan).paths,
            job.tower_sizes.history_inputs_in,
        )
        self.table_optimizer, self.tower_optimizer = (
            tf.keras.optimizers.legacy.Adagrad(job.options.learning_rate, start)
            for start in (architecture.TABLE_ACCUMULATOR, architecture.TOWER_ACCUMULATOR)
        )
        # Each initializer has a seed of its own, so the first weights depend on no strategy.
        seeds = iter(range(job.options.seed + 1, 2**31))
        self.stacks = tuple(plan.stacks) if packs else ()
        self.embedding = TPUEmbedding(
            plan.features,
            self.table_optimizer,
            plan=plan if packs else None,
            per_core_batch_size=None if packs else plan.per_core_batch_size,
            cleaned=not packs and not serving,
            initializer={name: _small(next(seeds)) for name in view_of(plan).tables},
        )
        # Built now, so that a checkpoint is loaded into variables that all exist.
        shapes = tf.nest.map_structure(lambda _: tf.TensorShape([None, None]), plan.features)
        self.embedding.build(shapes)
        self.tower = _users_tower(self._flag, job) if self._flag else _cross_network(job, seeds)
        # Slots that the first step made would be missing from a warm start's checkpoint, and would
        # have that step traced twice. On a TPU, the embedding class keeps the tables' slots.
        _add_slots(self.tower_optimizer, self.tower, architecture.TOWER_ACCUMULATOR)
        if not isinstance(self.distribute_strategy, tf.distribute.TPUStrategy):
            _add_slots(self.table_optimizer, self.embedding, architecture.TABLE_ACCUMULATOR)

    def call(self, batch: Mapping[str, Any], training: bool = False) -> tf.Tensor:
        """Returns the scores, `[rows, labels]`."""
        features = batch["features"]
        ids, weights = features if isinstance(features, tuple) else (features, None)
        vectors = tf.nest.flatten(self.embedding(ids, weights, serving=self._serving))
        if not self._flag:
            parts = [tf.reshape(one, [-1, one.shape[1:].num_elements()]) for one in vectors]
            parts += [batch["dense"]] if "dense" in batch else []
            return self.tower(tf.concat(parts, axis=1))
        rows = vectors[0].shape[0] or tf.shape(vectors[0])[0]
        inputs = {
            "embeddings": dict(zip(self._paths, vectors, strict=True)),
            "dense": batch["dense"] if "dense" in batch else tf.zeros([rows, 0]),
            "mask": batch["mask"] if "mask" in batch else tf.ones([rows], tf.bool),
            **self._history_inputs_in(batch),
        }
        with user_model.explained(self._flag):
            scores = self.tower(inputs, training=training)
        user_model.check_scores(self._flag, scores, vectors[0].shape[0], len(self.binary))
        return tf.cast(tf.reshape(scores, [rows, len(self.binary)]), tf.float32)

    def totals(self, batch: Mapping[str, Any], training: bool = False) -> metrics.Totals:
        """Returns this core's sums. Rows outside the mask count for nothing."""
        xp = tf.experimental.numpy
        scores, labels = self(batch, training=training), metrics.labels_of(xp, batch)
        entropies = tf.nn.sigmoid_cross_entropy_with_logits(labels, scores)
        losses = tf.where(self.binary, entropies, tf.square(scores - labels))
        return metrics.totals_of(xp, batch, scores, losses, self.binary, training)

    def train_step(self, batch: Mapping[str, Any]) -> metrics.Totals:
        """Updates the tables and the dense layers, each with its optimizer."""
        with tf.GradientTape() as tape:
            totals = self.totals(batch, training=True)
            # The cores' gradients are added, so dividing by the global size makes any split of
            # the batch give the same update.
            loss = tf.reduce_sum(totals["loss"]) / self._global_batch_size
            if penalties := self.tower.losses:
                loss += tf.nn.scale_regularization_loss(tf.add_n(penalties))
        tables, tower = self.embedding.trainable_variables, self.tower.trainable_variables
        with user_model.explained(self._flag):  # It fails if the model uses no embedding.
            of_tables, of_tower = tape.gradient(loss, [tables, tower])
            self.table_optimizer.apply_gradients(zip(of_tables, tables, strict=True))
            if tower:
                self.tower_optimizer.apply_gradients(zip(of_tower, tower, strict=True))
        return totals

    def steps_trained(self) -> int:
        """Returns a count that each training step raises by one."""
        return int(self.table_optimizer.iterations.numpy())

    def is_finite(self) -> bool:
        """Tells whether the tower's weights are, which they are not after a loss that is not."""
        return all(np.isfinite(weight.numpy()).all() for weight in self.tower.trainable_variables)

    def check_tower_in(self, path: str, name: str) -> None:
        """Refuses a checkpoint whose tower has other variables, which loading would leave unset."""
        if not self._flag:
            return  # The checkpoint's record tells of the built-in one.
        reader = tf.train.load_checkpoint(path)
        kinds = reader.get_variable_to_dtype_map()
        stored = [
            shape
            for key, shape in reader.get_variable_to_shape_map().items()
            if key.startswith("tower/") and ".OPTIMIZER_SLOT" not in key and kinds[key].is_floating
        ]
        shapes = [one.shape.as_list() for one in self.tower.weights if one.dtype.is_floating]
        with contextlib.suppress(AssertionError, ValueError):
            if sorted(stored) == sorted(shapes):
                status = tf.train.Checkpoint(tower=self.tower).read(path).expect_partial()
                status.assert_existing_objects_matched()
                return
        raise user_model.changed_variables(self._flag, name)

    def warm_start(self, path: str) -> None:
        """Loads a checkpoint whose tables may be smaller, with the optimizers' state."""
        self.embedding.warm_start(path)
        rest = tf.train.Checkpoint(tower=self.tower, tower_optimizer=self.tower_optimizer)
        rest.read(path).expect_partial()

    def state(self) -> dict[str, ModelPart]:
        """Returns what a checkpoint holds."""
        names = ("embedding", "tower", "table_optimizer", "tower_optimizer")
        return {name: getattr(self, name) for name in names}


def _small(seed: int) -> tf.keras.initializers.Initializer:
    return tf.keras.initializers.TruncatedNormal(0.0, architecture.INITIAL_STDDEV, seed)


def _add_slots(
    optimizer: tf.keras.optimizers.legacy.Adagrad, layer: tf.keras.layers.Layer, start: float
) -> None:
    optimizer.iterations.assign(0)  # Reading it makes its variable.
    for variable in layer.trainable_variables:
        optimizer.add_slot(variable, "accumulator", tf.keras.initializers.Constant(start))


def _cross_network(job: Job, seeds: Iterator[int]) -> tf.keras.Model:
    width = sum(job.widths) + sum(map(math.prod, architecture.embedding_shapes(job.plan).values()))
    rank, small = architecture.cross_rank(width), _small(next(seeds))
    tower = tf.keras.Sequential([tfrs.layers.dcn.Cross(rank, kernel_initializer=small)])
    hidden = [(units, architecture.ACTIVATION) for units in job.hidden_units]
    for units, activation in [*hidden, (len(job.binary), None)]:
        kernel = tf.keras.initializers.GlorotUniform(seed=next(seeds))
        tower.add(tf.keras.layers.Dense(units, activation, kernel_initializer=kernel))
    tower.build([None, width])
    return tower


def _users_tower(flag: str, job: Job) -> tf.keras.layers.Layer:
    tf.keras.utils.set_random_seed(job.options.seed)
    tower = user_model.create(flag, job.tower_sizes.arguments())
    if not isinstance(tower, tf.keras.layers.Layer):
        raise user_model.wrong_kind(flag, tower, "a tf-keras model or layer")
    rows, shapes = job.plan.per_core_batch_size, architecture.embedding_shapes(job.plan)
    inputs = {
        "embeddings": {path: tf.zeros([rows, *shape]) for path, shape in shapes.items()},
        "dense": tf.zeros([rows, sum(job.widths)]),
        "mask": tf.ones([rows], tf.bool),
        **job.tower_sizes.history_inputs(lambda shape, kind: tf.zeros([rows, *shape], kind)),
    }
    with user_model.explained(flag):
        scores = tower(inputs, training=False)  # It makes the variables.
        if job.options.export:  # A SavedModel takes any number of rows. Fail before training.
            specs = tf.nest.map_structure(
                lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), inputs
            )
            tf.function(tower, autograph=False).get_concrete_function(specs, training=False)
    user_model.check_scores(flag, scores, rows, len(job.binary))
    return tower
