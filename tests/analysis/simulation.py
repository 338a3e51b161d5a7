"""Runs of training, reduced to what each step needs by the plain definition of the limits."""

import numpy as np
import pyarrow as pa
from pyarrow import feather

import tpuinput
from tests.samples import config_of
from tpuinput._plan.stack import members_of

KEYS = ("max_ids_per_partition", "max_unique_ids_per_partition", "buffer_size_per_core")
LOG = """
global_batch_size = 1024
stacking = { both = ["items", "days"] }
[tables]
items = { vocabulary_size = 5000, dim = 8 }
days = { vocabulary_size = 40, dim = 8 }
users = { vocabulary_size = 2000, dim = 8 }
[features]
day = { table = "days" }
user = { table = "users" }
history = { table = "items", weights = "weights" }
[features.recent]
table = "items"
column = "history"
sequence = true
max_length = 3
truncate = "keep_last"
"""


def synthetic_log(folder, rows, seed=0):
    """Sorted by day. Popular items drift, users come in bursts, and lengths have a long tail."""
    random = np.random.default_rng(seed)
    days = np.sort(random.integers(40, size=rows))
    lengths = np.minimum(random.pareto(1.5, rows) * (1 + days / 20), 300).astype(int)
    offsets = np.append(0, np.cumsum(lengths))
    items = (random.zipf(1.3, offsets[-1]) + 97 * np.repeat(days, lengths)) % 5000
    users = np.repeat(random.integers(2000, size=rows), random.geometric(0.2, rows))[:rows]
    lists = {"history": items, "weights": random.random(len(items)) + 0.5}
    columns = {name: pa.LargeListArray.from_arrays(offsets, flat) for name, flat in lists.items()}
    path = folder / f"log_{seed}.arrow"
    feather.write_feather(pa.table({"day": days, "user": users, **columns}), path, "uncompressed")
    return config_of(folder, LOG), path


def needs_of_epoch(config, path, plan, **order):
    """Returns `{stack: [steps, 3]}`: what each step needs, over all hosts, of each limit."""
    topology, size = plan.topology, plan.per_host_batch_size
    hosts = [
        [
            b["features"]
            for b in tpuinput.read(
                config,
                path,
                per_host_batch_size=size,
                host_index=host,
                num_hosts=topology.num_hosts,
                num_threads=1,
                **order,
            )
        ]
        for host in range(topology.num_hosts)
    ]
    batches = [batch for step in zip(*hosts, strict=True) for batch in step]
    joined = {
        path: tpuinput.IdBatch(
            np.concatenate([batch[path].values for batch in batches]),
            np.append(
                0, np.cumsum(np.concatenate([np.diff(batch[path].offsets) for batch in batches]))
            ),
        )
        for path in config.features
    }
    ids = tpuinput.to_ids(config.features, joined)
    return {name: needs_of_rows(plan, stack, ids) for name, stack in plan.stacks.items()}


def needs_of_rows(plan, stack, ids):
    shards = plan.topology.num_cores * plan.topology.sparsecores_per_core
    share, entries, unique = plan.global_batch_size // shards, [], []
    for member in members_of(stack):
        batch = ids[member.path]
        rows = np.repeat(np.arange(len(batch)), np.diff(batch.offsets))
        partitions = rows // share * shards + (batch.values + member.rotation) % shards
        keys = batch.values + np.int64(member.row_offset * shards)
        unique.append(partitions << 32 | keys)
        if not member.spec.sequence:
            partitions = partitions[np.unique(rows << 32 | keys, return_index=True)[1]]
        entries.append(partitions)
    # NumPy's plain `unique` hashes, which takes several times as long as this sort.
    pairs = np.sort(np.concatenate(unique))
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    loads, distinct = (
        np.bincount(partitions, minlength=len(batch) // share * shards).reshape(-1, shards, shards)
        for partitions in (np.concatenate(entries), pairs >> 32)
    )
    buffers = (-(-loads // 8) * 8).sum(2).max(1) * plan.topology.sparsecores_per_core
    return np.stack([loads.max((1, 2)), distinct.max((1, 2)), buffers], axis=1)


def needs_of_run(config, path, plan, orders):
    """Returns `{stack: [3]}`: the most that any step of these epochs needs."""
    epochs = [needs_of_epoch(config, path, plan, **order) for order in orders]
    return {name: np.max([one[name].max(0) for one in epochs], 0) for name in plan.stacks}


def assert_hold(plan, needs):
    for name, limits in limits_of(plan).items():
        assert (needs[name] <= limits).all(), (name, needs[name], limits)


def limits_of(plan):
    return {
        name: np.array([getattr(one, key) for key in KEYS]) for name, one in plan.limits.items()
    }


def every_order(plan, epochs):
    """File order, then windows of several sizes and the full shuffle in turn."""
    size = plan.per_host_batch_size
    kinds = [{"shuffle": True}, {"shuffle": True, "shuffle_buffer_size": size}]
    kinds += [{"shuffle_buffer_size": batches * size} for batches in (1, 3, 20, 10**4)]
    return [{}, *(kinds[seed % len(kinds)] | {"seed": seed} for seed in range(epochs))]
