"""The JAX trainer, beside a plain JAX model and the TensorFlow trainer."""

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax_tpu_embedding.sparsecore.lib.nn import embedding, table_stacking
from jax_tpu_embedding.sparsecore.utils import utils

import tpuinput
from tests import libtpu_envs
from tests.jax_devices import emulation_ends  # noqa: F401
from tests.train.jobs import CONFIG, RUN, SCRIPTS, loaded_job
from tests.train.runs import ONE_FEATURE, near, script
from tpuinput._train import metrics
from tpuinput._train.checkpoint import compatibility
from tpuinput._train.jax import rehearsal
from tpuinput._train.jax.checkpoints import JaxCheckpoints
from tpuinput._train.jax.model import JaxRankingModel
from tpuinput._train.job.job import plan_to_trace

pytestmark = pytest.mark.usefixtures("emulation_ends")
JAX = ["--framework=jax", *RUN]
SPLIT = 'on_overflow = "split"\nlayout = "contiguous"\nstacking = "auto"'


def one_device():
    return Mesh(np.array(jax.devices()[:1]), ("cores",))


def plain_model(config):
    return JaxRankingModel(loaded_job(config, "rows", *JAX, "--task=regression"), one_device())


def weights_in(folder, config):
    checkpoints = JaxCheckpoints(str(folder), one_device())
    checkpoints.newest()
    return checkpoints.state_for(plain_model(config))["weights"]


def assert_same(found, expected, tolerance):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance), found, expected)


@pytest.fixture(scope="module")
def plain_weights(job_files):
    """The job in plain JAX and Optax, from `read`. It takes only its first weights from ours."""
    config = Path(job_files[0]).with_name("split.toml")
    config.write_text(
        CONFIG.replace("[data]", '[data]\nsplit_by = ["age", "seen", "tags", "user"]')
    )

    def loss(weights, means, dense, label, mask):
        (items, users), layers = weights["tables"], list(weights["tower"]["params"].values())
        seen = (means["seen"] @ items).reshape(32, -1)
        values = jnp.hstack([seen, means["tags"] @ items, means["user"] @ users, dense])
        values += values * (values @ layers[0]["kernel"] + layers[0]["bias"])
        for layer in layers[1:]:
            before = values @ layer["kernel"] + layer["bias"]
            values = before * jax.nn.sigmoid(before)
        return (mask * (before[:, 0] - label) ** 2).mean()

    def means_of(ids):
        counts = {"seen": np.zeros((32, 3, 60)), "tags": np.zeros((32, 60))}
        counts["user"] = np.zeros((32, 40))
        for path, rows in ids.items():
            row = np.repeat(np.arange(32), np.diff(rows.offsets))
            place = [np.arange(len(row)) - rows.offsets[row]] * (path == "seen")
            gains = 1 if rows.weights is None else rows.weights
            np.add.at(counts[path], (row, *place, rows.values), gains)
        return {k: v / np.maximum(v.sum(-1, keepdims=True), 1e-9) for k, v in counts.items()}

    starts = {"tables": 1e-4, "tower": 0.1}
    adagrads = {key: optax.adagrad(0.05, start, eps=0) for key, start in starts.items()}
    optimizer = optax.partition(adagrads, {key: key for key in starts})

    @jax.jit
    def step(weights, state, *batch):
        changes, state = optimizer.update(jax.grad(loss)(weights, *batch), state)
        return optax.apply_updates(weights, changes), state

    model = plain_model(job_files[0])
    weights = model.first_state()["weights"]
    state = optimizer.init(weights)
    for epoch in range(2):
        for batch in tpuinput.read(
            config, job_files[1], per_host_batch_size=32, shuffle=True, seed=3 << 32 | epoch
        ):
            means = means_of(tpuinput.to_ids(model.job.plan.features, batch["features"]))
            mask = batch["mask"] & (batch["split"] >= 0.25)
            weights, state = step(weights, state, means, batch["dense"], batch["label"], mask)
    return weights


@pytest.fixture(scope="module")
def unbroken(train, job_files, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jax")
    return folder, train(*job_files, *JAX, f"--model_dir={folder}")


def test_it_trains_as_a_plain_model_and_holds_out_tensorflows_rows(
    unbroken, plain_weights, job_files, trained
):
    assert_same(weights_in(unbroken[0], job_files[0]), plain_weights, 1e-4)
    assert unbroken[1] == near(trained[1]) | {"rmse": pytest.approx(trained[1]["rmse"], abs=0.1)}


@pytest.mark.parametrize("top", [SPLIT, "replicate_below = 41"], ids=["split", "replicated"])
def test_a_rehearsal_trains_as_a_plain_model(
    train, plain_weights, job_files, tmp_path, top, capsys
):
    config = tmp_path / "job.toml"
    config.write_text(top + CONFIG)
    arguments = [config, job_files[1], *JAX, f"--model_dir={tmp_path}"]
    limits = []
    if top == SPLIT:
        plan = tpuinput.load_config(config).plan(limits={"items_users": tpuinput.Limits(8, 2)})
        assert (
            max(b["packed"].num_minibatches for b in tpuinput.feed(config, job_files[1], plan)) > 1
        )
        tpuinput.save_limits(plan, tmp_path / "limits.json")
        limits = [f"--limits={tmp_path / 'limits.json'}"]
    else:  # The second epoch goes on from tables that were laid out for one device.
        train(*arguments, "--epochs=1")
    train(*arguments, "--rehearse", *limits)
    assert_same(weights_in(tmp_path, job_files[0]), plain_weights, 1e-4)
    assert "ok: JAX lowers the training and evaluation steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    "where", [["--strategy=mirrored", "--replicas=8"], ["--rehearse", "--tpu=v5e-4"]]
)
def test_a_checkpoint_evaluates_alike_on_other_devices(train, unbroken, job_files, where):
    found = train(*job_files, *JAX, f"--model_dir={unbroken[0]}", "--eval_only", *where)
    assert found == near(unbroken[1])


def test_damaged_checkpoints_and_another_frameworks(train, unbroken, job_files, tmp_path, capsys):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    largest = max(folder.glob("jax-64/state/*/c.*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    assert train(*job_files, *JAX, f"--model_dir={folder}") == unbroken[1]
    assert 'jax-64" is damaged' in capsys.readouterr().err
    about = folder / "jax-64/about/metadata"
    about.write_text(about.read_text().replace('"step": 64', '"step": 65'))
    assert JaxCheckpoints(str(folder), one_device()).newest().record.step == 32
    with pytest.raises(tpuinput.SpecError, match="holds checkpoints of --framework=jax"):
        train(*job_files, *RUN, f"--model_dir={folder}", "--framework=tensorflow")
    with pytest.raises(tpuinput.SpecError, match="--hidden_units"):
        train(*job_files, *JAX, f"--model_dir={folder}", "--hidden_units=8")


@pytest.mark.parametrize(
    ("version", "where"),
    [(2, []), (5, []), pytest.param(2, ["--rehearse", "--tpu=v6e-8"], marks=pytest.mark.large)],
    ids=["2", "5", "2 on v6e-8"],
)
@pytest.mark.usefixtures("no_trace")
def test_the_released_checkpoint_opens_with_its_framework_left_out(train, version, where):
    folder = SCRIPTS.parent / f"tests/released/checkpoint_jax_v{version}"
    arguments = [folder / "job.toml", folder / "rows.csv"]
    found = train(*arguments, f"--model_dir={folder}", "--eval_only", *where)
    assert found == near(json.loads((folder / "metrics.json").read_text()))


@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.large), 5])
def test_stored_tables_grow_on_another_slice_in_the_layout_of_a_tpu(tmp_path, monkeypatch, version):
    """Both samples were trained in one stack, on an emulated v5p-8."""

    def model_for(config, tpu):
        call = [config, "rows", *JAX, "--strategy=tpu", f"--tpu={tpu}"]
        job = loaded_job(*call, f"--model_dir={folder}")
        mesh = Mesh(np.array(tpuinput.jax.emulate(tpu)), ("cores",))
        checkpoints, plan = JaxCheckpoints(str(folder), mesh), plan_to_trace(job)
        job = compatibility.adopted(job, checkpoints.newest(plan).record)
        model = JaxRankingModel(dataclasses.replace(job, plan=plan), mesh)
        return model, checkpoints.state_for(model)

    def by_id(model, state):
        (stack,), plan = model.layout.stacks, model.job.plan
        specs = embedding.get_table_specs(tpuinput.jax.to_feature_specs(plan))
        arrays = {stack: [np.asarray(part["tables"][0]) for part in state.values()]}
        shards = plan.topology.num_cores * plan.topology.sparsecores_per_core
        return table_stacking.unshard_and_unstack_tables(specs, arrays, shards)

    folder = SCRIPTS.parent / f"tests/released/checkpoint_jax_v{version}"
    then = by_id(*model_for(folder / "job.toml", "v5p-8"))
    (tmp_path / "job.toml").write_text((folder / "job.toml").read_text().replace("= 9,", "= 99,"))
    monkeypatch.setattr(
        utils,
        "embedding_table_format",
        lambda mesh, spec: Format(Layout((1, 0), ()), NamedSharding(mesh, spec)),
    )
    model, state = model_for(tmp_path / "job.toml", "v6e-4")
    assert [part["tables"][0].format.layout.major_to_minor for part in state.values()] == [
        (1, 0)
    ] * 2
    found, fresh = by_id(model, state), model.first_rows("a", np.arange(9, 99))
    assert_same(found["b"], then["b"], 0)
    assert_same([rows[:9] for rows in found["a"]], then["a"], 0)
    assert_same([rows[9:] for rows in found["a"]], [fresh, np.full((90, 2), 1e-4)], 1e-7)
    assert np.ptp(then["a"][1]) > 0


@pytest.mark.large
def test_two_processes_train_together_and_resume_from_a_kill_with_no_tensorflow(
    job_files, tmp_path
):
    (tmp_path / "tensorflow.py").write_text("raise ModuleNotFoundError(name='tensorflow')")
    (tmp_path / "job.toml").write_text(SPLIT + CONFIG)
    blocked = {"PYTHONPATH": str(tmp_path)}
    arguments = [2, tmp_path / "job.toml", job_files[1], *JAX, "--rehearse", "--tpu=v6e-4"]
    command = [sys.executable, SCRIPTS / "launch_local", *map(str, arguments)]
    command += [f"--model_dir={tmp_path / 'killed'}", "--checkpoint_every=10"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | blocked
    ) as run:
        for line in run.stderr:
            if found := re.match(r"worker 1: process (\d+)", line):
                worker = int(found[1])
            if line.endswith(": 10 steps into epoch 1\n"):
                os.kill(worker, signal.SIGKILL)
    assert run.returncode == 128 + signal.SIGKILL
    resumed, whole = (
        script(
            "launch_local", *arguments, f"--model_dir={tmp_path / name}", env=os.environ | blocked
        )
        for name in ("killed", "whole")
    )
    assert "steps into epoch 1" in resumed.stderr
    assert json.loads(resumed.stdout) == json.loads(whole.stdout)
    assert json.loads(whole.stdout)["rmse"] < 0.4
    assert_same(*(weights_in(tmp_path / name, job_files[0]) for name in ("killed", "whole")), 0)


def test_the_metrics_are_those_of_keras():
    import tensorflow as tf

    random = np.random.default_rng(0)
    label, mask = np.float32(random.random((2, 5000)) < 0.7)
    scores = np.float32(random.normal(label))
    expected = tf.keras.metrics.AUC(num_thresholds=1000, from_logits=True)(label, scores, mask)
    for xp, convert in ((jnp, jnp.asarray), (tf.experimental.numpy, tf.constant)):
        batch = {"label": convert(label), "mask": convert(mask > 0)}
        totals = metrics.totals_of(xp, batch, convert(scores[:, None]), 1.0, [True], False)
        assert metrics.report(metrics.added({}, totals), ["y"], [True])["auc"] == pytest.approx(
            float(expected), abs=1e-5
        )


@pytest.mark.parametrize("tpu", ["v5p-128", "tpu7x-8"])
def test_the_step_is_lowered_to_sparsecore_operations(job_files, tpu):
    call = [job_files[0], "elsewhere", *JAX, "--strategy=tpu", f"--tpu={tpu}"]
    job = loaded_job(*call, "--global_batch_size=256", "--hidden_units=8")
    plan = plan_to_trace(job)
    mesh = jax.sharding.AbstractMesh(
        (plan.topology.num_cores,), ("cores",), (jax.sharding.AxisType.Auto,)
    )
    text = rehearsal.lowered(dataclasses.replace(job, plan=plan), mesh).as_text()
    assert text.count("@SparseDenseMatmulGradOpWithOptimizerUpdate") == len(plan.stacks)
    assert "callback" not in text


@pytest.mark.large
@pytest.mark.parametrize("tpu", ["v5p-8", "v6e-4"])
def test_the_real_compiler_takes_the_training_step(job_files, tmp_path, tpu):
    arguments = ["scripts/train.py", *job_files, *JAX, "--rehearse", f"--tpu={tpu}"]
    done = libtpu_envs.run_offline("compile", tmp_path, *arguments)
    assert done.returncode == 0 and f"compiles the training step for {tpu}" in done.stderr


@pytest.mark.large
def test_movielens_is_rehearsed(data_dir):
    config, ratings = SCRIPTS.parent / "configs/movielens.toml", data_dir / "movielens/ratings.csv"
    options = ["--framework=jax", "--rehearse", "--tpu=v5p-8", "--holdout=0.2"]
    assert json.loads(script("train.py", config, ratings, *options).stdout)["rmse"] < 0.92


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_each_label_gets_an_output_and_rows_count_by_their_weights(train, tmp_path, framework):
    data = 'data = { label = ["buy", "time"], sample_weight = "w", dense = ["v"], keep = ["row"] }'
    (tmp_path / "job.toml").write_text(ONE_FEATURE.replace('data.label = "label"', data))
    # Rows of weight 0 say the opposite, and are as many.
    lines = [
        f"{n % 2},{n % 2},{3 * (n % 2)},2,[1 0]\n{n % 2},{1 - n % 2},9,0,[1 0]" for n in range(400)
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["row,buy,time,w,v", *lines]))
    found = train(tmp_path / "job.toml", tmp_path / "rows.csv", f"--framework={framework}")
    assert (found["rows"], found["buy/label_mean"], found["time/label_mean"]) == (800, 0.5, 1.5)
    assert found["buy/auc"] > 0.99 and found["time/rmse"] < 0.2
