"""TensorFlow's real `TPUStrategy`, of each kind. Only the hardware is missing, so no step runs."""

import contextlib

import numpy as np
import tensorflow as tf

import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tpuinput._train.tf.rehearsal import bridge, stand_in


@contextlib.contextmanager
def scope_of(hardware, cores=4, sparsecores=4):
    strategy = stand_in.strategy(cores, hardware, sparsecores)
    with strategy.scope(), stand_in.without_engine():
        yield strategy


def traced(strategy, layer, batch, size, **options):
    """Returns a training step of the layer on `batch`, whose ids may come with weights."""
    dataset = tf.data.Dataset.from_tensors({"features": batch}).repeat()
    steps = tpuinput.tf.distribute(dataset, strategy, global_batch_size=size, **options)

    def on_core(element):
        inputs = element["features"]
        with tf.GradientTape() as tape:
            vectors = layer(*inputs) if isinstance(inputs, tuple) else layer(inputs)
            loss = sum(map(tf.reduce_sum, tf.nest.flatten(vectors)))
        tape.gradient(loss, layer.trainable_variables)
        return loss

    @tf.function(autograph=False)
    def step(steps):
        return strategy.run(on_core, (next(steps),))

    return step.get_concrete_function(iter(steps))


def program_of(strategy, *arguments, **options):
    return bridge.program_of(traced(strategy, *arguments, **options), strategy.num_replicas_in_sync)


def on_sparsecores(layer, slot="parameters"):
    """Reads each table out of its stack, id by id, by the layouts that TensorFlow's class has."""
    embedding, tables = layer._embedding._tpu_embedding, {}
    for name, layout in embedding.embedding_layouts.items():
        parts = [
            part.numpy() for part in embedding.variables[layout.stacked_table_name][slot].values
        ]
        shards = layout.num_sparse_cores
        owners = np.split(np.concatenate(parts), shards)
        rows, dim = layout.unsharded_shape
        turn, offset = layout.sparse_core_shard_rotation, layout.sparse_core_shard_row_offset
        tables[name] = np.array(
            [owners[(i + turn) % shards][i // shards + offset, :dim] for i in range(rows)]
        )
    return tables
