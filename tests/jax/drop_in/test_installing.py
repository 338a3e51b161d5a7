"""`install`, and the drop-in between hosts."""

import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jax_tpu_embedding.sparsecore.lib.nn import embedding

import tpuinput
import tpuinput.jax
from tests.jax.host import PLAN, batch_of
from tpuinput.jax._drop_in import all_reduce, peer_specs

NAMES = [f"preprocess_sparse_dense_matmul_input{end}" for end in ("", "_from_sparse_tensor")]


@pytest.mark.parametrize("name", NAMES)
def test_it_reaches_earlier_imports_is_safe_twice_and_is_undone(name, monkeypatch):
    theirs, ours = getattr(embedding, name), getattr(tpuinput.jax, name)
    monkeypatch.setitem(sys.modules, "a_library", library := types.ModuleType("a_library"))
    setattr(library, name, theirs)
    tpuinput.jax.install()
    try:
        with tpuinput.jax.install():
            pass
        assert getattr(embedding, name) is getattr(library, name) is ours
    finally:
        tpuinput.jax.uninstall()
    tpuinput.jax.uninstall()
    assert getattr(embedding, name) is getattr(library, name) is theirs
    assert getattr(tpuinput.jax, name) is ours


def test_the_peers_all_reduce_works_with_our_function_patched_over_theirs(monkeypatch):
    monkeypatch.setattr(embedding, NAMES[0], getattr(tpuinput.jax, NAMES[0]))
    assert all_reduce.union_of_cuts([3, 40], None, 1) == [3, 40]


def test_hosts_that_pack_steps_in_opposite_orders_are_refused():
    specs, given, barrier = tpuinput.jax.to_feature_specs(PLAN), {}, threading.Barrier(2)

    def host(index):
        def agree(array):
            given[index] = array
            barrier.wait(60)
            return np.maximum(*given.values())

        with pytest.raises(tpuinput.SpecError, match=f"batch_number {index}, and another host"):
            tpuinput.jax.preprocess_sparse_dense_matmul_input(
                *(batch_of("first", index), None, specs, 1, 2),
                **{"num_sc_per_device": 2, "enable_minibatching": True},
                **{"batch_number": index, "all_reduce_interface": agree},
            )

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(host, range(2)))


def test_a_steps_key_for_the_all_reduce_depends_on_no_other_step():
    def keys(order):
        taken = all_reduce._StepKeys()
        return {(epoch, n): taken.take(n) for epoch in range(50) for n in order}

    assert keys(range(1000)) == keys(range(999, -1, -1))
    assert len(set(keys(range(1000)).values())) == 50_000


def test_a_global_batch_past_int32_is_packed_if_a_hosts_share_fits():
    table = tpuinput.jax.to_feature_specs(PLAN)["item"].table_spec
    spec = embedding.embedding_spec.FeatureSpec(
        name="item", table_spec=table, input_shape=(2**32, 1), output_shape=(2**32, 8)
    )
    assert peer_specs.read_specs([spec], (1, 2**14, 2), True, False).rows == (2**18,)
    rows = tpuinput.IdBatch([7], np.minimum(np.arange(2**18 + 1), 1))
    table.stacked_table_spec = table.stacked_table_spec.replace(max_ids_per_partition=1)
    inputs, _ = tpuinput.jax.preprocess_sparse_dense_matmul_input(
        [rows], None, [spec], 1, 2**14, num_sc_per_device=2
    )
    assert inputs.lhs_row_pointers["items"][6:8].tolist() == [0, 1]
