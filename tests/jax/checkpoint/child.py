"""A process of test_resources.py. It runs the function that its first argument names."""

import json
import re
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import tpuinput
from tests.jax.checkpoint import trees
from tpuinput.jax import Restore, Save

SIZES = {"users": (100_000, 8), "films": (60_000, 6)}
BYTES = 2 * 4 * 8 * 160_000  # With their slots and padded columns.
ARRAYS, ROWS, DIM = 4, 1_000_000, 64


def bytes_read():
    return sum(
        value["value"]
        for metric in ts.experimental_collect_matching_metrics(
            "/tensorstore/kvstore/file/bytes_read"
        )
        for value in metric["values"]
    )


def host(index, count, port, folder, saved_for, *tpus):
    """Restores each checkpoint in the folder for each of `tpus`. Then it saves one of its own."""
    address, results = f"127.0.0.1:{port}", {}
    jax.config.update("jax_num_cpu_devices", 8 // int(count))
    jax.config.update("jax_enable_compilation_cache", False)
    jax.distributed.initialize(address, int(count), int(index), coordinator_bind_address=address)
    with ocp.CheckpointManager(folder) as manager:
        for step, tpu in ((step, tpu) for step in manager.all_steps() for tpu in tpus):
            plan, before = trees.plan_for(tpu, SIZES, stacking="auto"), bytes_read()
            expected = trees.tree_of(plan)
            try:
                found = manager.restore(step, args=Restore(trees.abstract(expected), plan))
            except tpuinput.BatchError as error:
                results[f"{step} {tpu}"] = str(error)
                continue
            results[f"{step} {tpu}"] = bytes_read() - before
            for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
                for one, other in zip(
                    ours.addressable_shards, theirs.addressable_shards, strict=True
                ):
                    is_row = np.asarray(other.data) != trees.OLD
                    assert is_row.any() and (np.asarray(one.data) == other.data)[is_row].all()
        plan = trees.plan_for(saved_for, SIZES)
        manager.save(10 + int(count), args=Save(trees.tree_of(plan), plan))
    return results


def memory(folder, action, tpu, more="0"):
    """Returns the peak beyond the tables, in arrays. Their layout is not the default one."""

    def used(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    def run(rows, path):
        plan = trees.plan_for(tpu, {f"t{n}": (rows + int(more), DIM) for n in range(ARRAYS)})
        shape = (plan.stacks["t0"].padded_vocabulary_size, DIM)
        laid_out = Format(Layout((1, 0), ()), NamedSharding(trees.mesh_of(plan), P("x", None)))
        tree = dict.fromkeys(plan.stacks, jax.ShapeDtypeStruct(shape, "float32", sharding=laid_out))
        before = used("VmRSS")
        if action != "abstract":
            full = jax.jit(lambda n: jnp.full(shape, n, "float32"), out_shardings=laid_out)
            tree = {name: full(action == "save").block_until_ready() for name in tree}
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        if action == "save":
            trees.save(path, tree, plan)
        else:
            tree = trees.restore(path, tree, plan, donate=action == "donated")
        peak = used("VmHWM") - before
        assert all(a.format == laid_out and a.addressable_data(0)[0, 0] == 1 for a in tree.values())
        return peak / (4 * shape[0] * DIM) - ARRAYS

    jax.config.update("jax_num_cpu_devices", 8)
    run(1000, f"{folder}/small")  # The first call loads the compiler and starts threads.
    return run(ROWS, f"{folder}/large")


if __name__ == "__main__":
    print(json.dumps({"host": host, "memory": memory}[sys.argv[1]](*sys.argv[2:])))
