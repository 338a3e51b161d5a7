"""`replicate_below`, from the plan to each framework."""

import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.jax
import tpuinput.keras
import tpuinput.tf
from tests import tf_devices
from tests.keras.cases import plain_lookup
from tests.keras.tpus import on_sparsecores, program_of, scope_of
from tests.samples import config_of, written
from tpuinput import FeatureSpec, Plan, TableSpec, Topology
from tpuinput._cli.main import main

SMALL, TINY = TableSpec("small", 7, 3, "sqrtn"), TableSpec("tiny", 3, 2)
FEATURES = {
    "a": FeatureSpec(SMALL, max_length=2, truncate="keep_last", padding_id=0),
    "b": FeatureSpec(TableSpec("large", 100, 3)),
    "c": FeatureSpec(TINY, on_invalid="drop"),
    "d": FeatureSpec(SMALL, max_length=3, sequence=True),
    "e": FeatureSpec(TableSpec("other", 8, 3)),
}
ROWS = {
    "a": [[1, 0, 2, 3], [], [0], [6]] * 2,
    "b": [[99, 4], [5], [], [5, 5]] * 2,
    "c": [[2], [9], [], [0]] * 2,
    "d": [[0, 1, 2], [3], [], [4, 4]] * 2,
    "e": [[7]] * 8,
}
WEIGHTS = {"a": [[1.0, 9.0, 2.0, 0.5], [], [1.0], [3.0]] * 2}
PLAN = Plan(FEATURES, Topology(1, 2, 2), global_batch_size=8, stacking="auto", replicate_below=8)
PLAN = tpuinput.fit_limits(PLAN, [ROWS])
ELEMENT = tuple({k: tf.ragged.constant(v) for k, v in part.items()} for part in (ROWS, WEIGHTS))
CONFIG = """
global_batch_size = 64
tpu = "v5p-8"
[tables]
users = { vocabulary_size = 900, dim = 8 }
kinds = { vocabulary_size = 3, dim = 8 }
[features]
user = { table = "users" }
kind = { table = "kinds" }
"""


def assert_vectors(vectors, tables):
    for path, spec in FEATURES.items():
        expected = plain_lookup(spec, tables[spec.table.name], ROWS[path], WEIGHTS.get(path))
        np.testing.assert_allclose(vectors[path], expected, atol=1e-6)


def test_small_tables_are_in_no_stack_and_their_ids_come_clean():
    packed = tpuinput.pack(PLAN, ROWS, weights=WEIGHTS, mask=np.arange(8) < 7)
    assert list(PLAN.stacks) == list(packed.buffers) == ["large_other"]
    assert list(packed.replicated) == ["a", "c", "d"]
    ids, weights = packed.replicated["a"]
    assert (ids.dtype, weights.dtype) == (np.int32, np.float32)
    assert ids[4:].tolist() == [[2, 3], [0, 0], [0, 0], [0, 0]] and ids[3].tolist() == [6, 0]
    assert weights[:4].tolist() == [[2, 0.5], [0, 0], [0, 0], [3, 0]]
    assert (packed.stats["small"].truncated_ids, packed.stats["tiny"].invalid_ids) == (2, 2)


def test_lookup_gives_the_vectors_of_the_definition():
    random = np.random.default_rng(0)
    tables = {
        s.table.name: random.random((s.table.vocabulary_size, s.table.dim))
        for s in FEATURES.values()
    }
    assert_vectors(
        tpuinput.lookup(PLAN, tpuinput.pack(PLAN, ROWS, weights=WEIGHTS), tables), tables
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"c": [[1, 2]] * 8}, '"c", row 0: .* needs max_length=2'),
        ({"e": [[8]] * 8}, '"e", row 0: id 8'),
    ],
)
def test_bad_ids_on_either_side_are_refused_by_name(change, message):
    with pytest.raises(tpuinput.BatchError, match=message):
        tpuinput.pack(PLAN, ROWS | change)
    element = {path: tf.ragged.constant(rows) for path, rows in (ROWS | change).items()}
    with pytest.raises(tf.errors.InvalidArgumentError, match=message.replace('"', ".")):
        list(tf.data.Dataset.from_tensors(element).apply(tpuinput.tf.pack(PLAN)))


def test_plans_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(tpuinput.SpecError, match=r"leaves no table .* Lower it to 100"):
        dataclasses.replace(PLAN, replicate_below=101, limits=None)
    with pytest.raises(tpuinput.SpecError, match='"s" lists "tiny"'):
        dataclasses.replace(PLAN, stacking={"s": ["large", "tiny"]}, limits=None)
    text = "replicate_below = 4\n" + CONFIG.replace('"kinds" }', '"kinds", separator = "|" }')
    with pytest.raises(tpuinput.SpecError, match=r'"kind" has rows of any length.*a max_length'):
        config_of(tmp_path, text).plan()
    assert len(config_of(tmp_path, text).plan("v5e-4").stacks) == 2


def test_the_advice_of_profile_removes_the_skew(tmp_path, capsys):
    rows = "".join(f"{row * 7 % 900},{row % 3}\n" for row in range(2000))
    config, path = config_of(tmp_path, CONFIG), written(tmp_path, "user,kind\n" + rows)
    found = tpuinput.profile(config, path, config.plan())
    assert "replicate_below = 4 copies 1 small table" in found.advice[0]
    assert "skews of up to 5, and costs 96 B a core" in found.advice[0]
    config = config_of(tmp_path, "replicate_below = 4\n" + CONFIG)
    found = tpuinput.profile(config, path, config.plan())
    assert found.results["replicate"] is None and list(found.plan.limits) == ["users"]
    batch = next(tpuinput.feed(config, path, found.plan, shuffle=False))
    assert batch["packed"].replicated["kind"][0].ravel().tolist() == [row % 3 for row in range(64)]
    assert main(["plan", str(tmp_path / "config.toml"), "--json"]) == 0
    memory = json.loads(capsys.readouterr().out)["memory"]
    assert memory["table_bytes_per_chip"] == 1024 * 8 * 4 // 4 + 96


def test_tf_pack_gives_each_replica_its_rows():
    expected, packing = tpuinput.pack(PLAN, ROWS, weights=WEIGHTS), tpuinput.tf.pack(PLAN)
    buffers, dense = zip(*tf.data.Dataset.from_tensors(ELEMENT).apply(packing), strict=True)
    assert list(buffers[0]) == list(packing.config.max_ids_per_table) == ["large_other"]
    joined = tf.nest.map_structure(lambda *parts: np.concatenate(parts), *dense)
    np.testing.assert_equal(joined, expected.replicated)


def test_the_layer_looks_both_kinds_up():
    strategy = tf_devices.mirrored(2)
    with strategy.scope():
        layer = tpuinput.keras.TPUEmbedding(FEATURES, None, plan=PLAN)
        layer.build(dict.fromkeys(FEATURES))
    dataset = tf.data.Dataset.from_tensors(ELEMENT)
    ((ids, _),) = tpuinput.tf.distribute(dataset, strategy, global_batch_size=8, plan=PLAN)
    vectors = [layer(share) for share in strategy.experimental_local_results(ids)]
    assert_vectors(
        tf.nest.map_structure(lambda *parts: np.concatenate(parts), *vectors),
        layer.embedding_tables,
    )
    assert tpuinput.keras.TPUEmbedding.from_config(layer.get_config()).plan.replicate_below == 8


def test_on_sparsecores_the_copies_are_trainable_and_move_with_the_checkpoint(tmp_path):
    def checkpoint(layer, optimizer):
        return tf.train.Checkpoint(layer=layer, optimizer=optimizer)

    def built(plan):
        optimizer = tf.keras.optimizers.legacy.Adagrad()
        layer = tpuinput.keras.TPUEmbedding(FEATURES, optimizer, plan=plan)
        layer.build(dict.fromkeys(FEATURES, (4,)))
        return layer, optimizer

    first, last = built(None), built(None)
    first[1].get_slot(first[0].embedding_tables["tiny"], "accumulator").assign(tf.fill([3, 2], 5.0))
    with scope_of("V2", cores=2, sparsecores=2) as strategy:
        on_tpu = built(PLAN)
    checkpoint(*on_tpu).read(checkpoint(*first).write(str(tmp_path / "cpu"))).expect_partial()
    checkpoint(*last).read(checkpoint(*on_tpu).write(str(tmp_path / "tpu"))).expect_partial()
    for name, table in first[0].embedding_tables.items():
        np.testing.assert_array_equal(last[0].embedding_tables[name], table)
    assert last[1].get_slot(last[0].embedding_tables["tiny"], "accumulator")[0, 0] == 5
    assert on_sparsecores(on_tpu[0]).keys() == {"large", "other"}
    assert len(on_tpu[0].trainable_variables) == 3
    program = program_of(strategy, on_tpu[0], ELEMENT, 8, plan=PLAN)
    assert {"GatherV2", "XlaSparseDenseMatmulWithStaticBufferSize"} <= program.operations
    assert (program.round_trips, program.unbounded) == (0, [])


def test_the_converters_keep_them_off_the_sparsecores():
    specs = tpuinput.jax.to_feature_specs(PLAN)
    assert [path for path, spec in specs.items() if spec] == ["b", "e"]
    assert [config.name for config in tpuinput.tf.to_feature_configs(PLAN)] == ["b", "e"]
    configs = tpuinput.keras.to_keras_rs_configs(PLAN, placement="sparsecore")
    assert [path for path, c in configs.items() if c.table.placement == "sparsecore"] == ["b", "e"]
