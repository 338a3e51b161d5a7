"""Jobs written in jax-tpu-embedding's own terms, and comparisons of its result types."""

from dataclasses import dataclass

import jax
import numpy as np
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec, table_stacking

from tests.pack.peer import object_rows


def table(name="items", size=1000, combiner="sum", limit=64, **options):
    return embedding_spec.TableSpec(
        name=name,
        vocabulary_size=size,
        embedding_dim=8,
        initializer=None,
        optimizer=embedding_spec.SGDOptimizerSpec(),
        combiner=combiner,
        max_ids_per_partition=limit,
        max_unique_ids_per_partition=limit,
        **options,
    )


def feature(name, table_spec, rows):
    return embedding_spec.FeatureSpec(
        name=name, table_spec=table_spec, input_shape=[rows, 1], output_shape=[rows, 8]
    )


def set_limits(specs, **limits):
    for spec in jax.tree.leaves(specs):
        spec.table_spec.stacked_table_spec = spec.table_spec.stacked_table_spec.replace(**limits)


@dataclass
class PeerJob:
    specs: dict
    features: dict
    weights: dict | None
    devices: tuple  # Local and global.
    per_device: int

    def run(self, module, **options):
        return module.preprocess_sparse_dense_matmul_input(
            self.features,
            self.weights,
            self.specs,
            *self.devices,
            num_sc_per_device=self.per_device,
            **options,
        )

    def run_sparse(self, module, **options):
        indices, values, shapes = {}, {}, {}
        for key, rows in self.features.items():
            pairs = [(r, c) for r, row in enumerate(rows) for c in range(len(row))]
            indices[key] = np.array(pairs, np.int64).reshape(-1, 2)
            values[key] = np.concatenate(list(rows))
            shapes[key] = np.array([len(rows), max(map(len, rows))])
        return module.preprocess_sparse_dense_matmul_input_from_sparse_tensor(
            indices,
            values,
            shapes,
            self.specs,
            *self.devices,
            num_sc_per_device=self.per_device,
            **options,
        )


def random_peer_job(seed, *, one_host=False):
    """Features of unequal batch sizes, named out of order, on shared and stacked tables."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    local, hosts, per_device = pick(1, 2, 4), 1 if one_host else pick(1, 2, 8), pick(2, 4)
    stacking, combiners = pick(None, "auto", "explicit"), ("sum", "mean", "sqrtn")
    shared = pick(*combiners)
    tables = [
        table(f"t{k}", pick(5, 300, 40_000_000), shared if stacking else pick(*combiners))
        for k in range(rng.integers(1, 5))
    ]
    specs, features, weights = {}, {}, {}
    for key, number in enumerate(rng.permutation(rng.integers(1, 6))):
        table_spec, rows = pick(*tables), pick(1, 2, 5) * local * per_device
        specs[f"k{key}"] = feature(f"f{number}", table_spec, rows * hosts)
        dense = pick(True, False)
        lengths = np.full(rows, pick(1, 3, 20)) if dense else rng.geometric(0.2, rows) - 1
        ids = [rng.zipf(1.3, length) * 7919 % table_spec.vocabulary_size for length in lengths]
        gains = [rng.integers(1, 25, length) / 8 for length in lengths]
        make = np.array if dense else object_rows
        features[f"k{key}"], weights[f"k{key}"] = make(ids, np.int32), make(gains, np.float32)
    shape = (local * hosts, per_device)
    if stacking == "auto":
        embedding.auto_stack_tables(specs, *shape)
    elif stacking == "explicit":
        names = rng.permutation(sorted({spec.table_spec.name for spec in specs.values()}))
        table_stacking.stack_tables(specs, names.tolist()[:3], *shape, rotation=pick(None, 1, 3))
    embedding.prepare_feature_specs_for_training(specs, *shape)
    set_limits(specs, max_ids_per_partition=512, max_unique_ids_per_partition=512)
    return PeerJob(specs, features, pick(weights, None), (local, local * hosts), per_device)


def assert_same_stats(ours, theirs):
    assert type(ours) is type(theirs)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert type(a) is type(b)
        np.testing.assert_array_equal(a, b, strict=True)


def assert_same_input(ours, theirs, job, contiguous=False):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (type(a), a.shape, a.dtype) == (type(b), b.shape, b.dtype)
    np.testing.assert_array_equal(ours.num_minibatches, theirs.num_minibatches)
    (local, total), c = job.devices, job.per_device
    lines, used = local if contiguous else local * c, c * max(8, c * total)
    for name in ours.lhs_gains:
        a, b = ([part[name] for part in x.sparse_dense_matmul_input] for x in (ours, theirs))
        # The peer leaves all past the last pointer uninitialised.
        pointers = [side[0].reshape(local, -1)[:, :used] for side in (a, b)]
        np.testing.assert_array_equal(*pointers)
        for line, end in enumerate(pointers[0].reshape(lines, -1)[:, -1]):
            x, y = ([part.reshape(lines, -1)[line, :end] for part in side[1:]] for side in (a, b))
            np.testing.assert_array_equal(x[:2], y[:2])
            np.testing.assert_allclose(x[2], y[2], rtol=1e-5)


def entries(result, name, local, per_device, total):
    """Decodes contiguous buffers to {(asker, owner, row, sample): (minibatch, gain)}."""
    pointers, *columns = (p[name].reshape(local, -1) for p in result.sparse_dense_matmul_input)
    shape = (per_device, int(result.num_minibatches.flat[0]), max(8, per_device * total))
    found = {}
    for device in range(local):
        start = 0
        for (core, minibatch, owner), end in zip(np.ndindex(shape), pointers[device], strict=False):
            for row, sample, gain in zip(*(c[device, start:end] for c in columns), strict=True):
                key = (device * per_device + core, owner, int(row), int(sample))
                assert key not in found
                found[key] = (minibatch, float(gain))
            start = -(-end // 8) * 8
    return found
