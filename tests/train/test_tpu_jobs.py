"""The trainer for a TPU: rehearsed, and under TensorFlow's real strategy."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests.keras.tpus import on_sparsecores
from tests.train.jobs import CONFIG, RUN, SCRIPTS, loaded_job
from tests.train.runs import ONE_FEATURE, assert_same_weights, near, script, weights_in
from tpuinput._cli.main import main
from tpuinput._train.job import job
from tpuinput._train.job.limits import with_fitted_limits
from tpuinput._train.rows import RowSelection
from tpuinput._train.tf import checkpoints, model, strategies
from tpuinput._train.tf.data import TfInput
from tpuinput._train.tf.rehearsal import stand_in, tracing


def records(folder, count=50):
    (folder / "job.toml").write_text(ONE_FEATURE)
    with tf.io.TFRecordWriter(str(folder / "rows.tfrecord")) as writer:
        for row in range(count):
            example = tf.train.Example()
            example.features.feature["row"].int64_list.value.append(row % 50)
            example.features.feature["label"].float_list.value.append(row % 2)
            writer.write(example.SerializeToString())
    return folder / "job.toml", folder / "rows.tfrecord"


@pytest.mark.parametrize(
    "top", ['stacking = { both = ["users", "items"] }', "replicate_below = 41"]
)
def test_a_rehearsal_ends_with_the_weights_of_a_run_without_packing(
    train, trained, job_files, tmp_path, capsys, top
):
    config = tmp_path / "stacked.toml"
    config.write_text(top + CONFIG)
    found = train(config, job_files[1], *RUN, "--rehearse", f"--model_dir={tmp_path}")
    assert found == near(trained[1])
    assert_same_weights(tmp_path, trained[0], tolerance=1e-5)
    said = capsys.readouterr().err
    assert "ok: TensorFlow's TPU bridge takes" in said and "left out" not in said
    assert "fitted the limits on 1,009 of 1,009 rows" in said


@pytest.mark.parametrize("tpu", ["v4-8", "v5e-4", "v6e-4"])
def test_each_kind_of_tpu_is_traced(job_files, tmp_path, tpu, capsys):
    (tmp_path / "job.toml").write_text(CONFIG.replace("padding_id", "max_length = 3, padding_id"))
    tracing.trace(loaded_job(tmp_path / "job.toml", "elsewhere-*", "--rehearse", f"--tpu={tpu}"))
    assert f"steps for {tpu}, with no host round trip" in capsys.readouterr().err


def test_v5e_is_refused_a_feature_of_any_length(job_files):
    with pytest.raises(tpuinput.SpecError, match=r'"tags" .*a max_length'):
        loaded_job(*job_files, "--rehearse", "--tpu=v5e-4")


def test_a_round_trip_fails_the_rehearsal(job_files, monkeypatch):
    call = model.TfRankingModel.call

    def through_the_host(self, batch, training=False):
        scores = call(self, batch, training)
        return scores + tf.stop_gradient(tf.compat.v1.tpu.outside_compilation(tf.sin, scores))

    monkeypatch.setattr(model.TfRankingModel, "call", through_the_host)
    with pytest.raises(tpuinput.Error, match="to wait for its host"):
        tracing.trace(loaded_job(*job_files, "--rehearse"))


@pytest.mark.usefixtures("no_trace")
def test_the_jobs_limits_hold_in_a_rehearsal(train, job_files, tmp_path):
    config = tpuinput.load_config(job_files[0])
    tight = dict.fromkeys(config.plan().stacks, tpuinput.Limits(1, 1))
    tpuinput.save_limits(config.plan(limits=tight), tmp_path / "limits.json")
    with pytest.raises(
        tpuinput.CapacityError,
        match=r"needs max_ids_per_partition=\d+ \(the limit is 1.*tpuinput profile",
    ):
        train(*job_files, "--rehearse", "--replicas=1", f"--limits={tmp_path / 'limits.json'}")


@pytest.fixture
def small_trace(monkeypatch):
    monkeypatch.setattr(tracing, "_MAX_TRACED_CORES", 2)
    monkeypatch.setattr(tracing, "_MAX_TRACED_ROWS", 1024)


@pytest.mark.usefixtures("small_trace")
@pytest.mark.parametrize(("tpu", "left_out"), [("v5p-16", 1), ("v5p-128", 3)])
def test_a_pod_is_rehearsed_on_every_row(train, tmp_path, capsys, tpu, left_out):
    options = [f"--tpu={tpu}", "--global_batch_size=256", "--epochs=1", "--replicas=2"]
    metrics = train(*records(tmp_path, 300), "--rehearse", *options)
    assert (metrics["rows"], metrics["step"], metrics["label_mean"]) == (300, 2, 0.5)
    assert capsys.readouterr().err.count("left out: ") == left_out + (tpu == "v5p-16")


@pytest.mark.usefixtures("small_trace")
def test_tables_too_large_for_this_machine_get_only_their_input(train, tmp_path, capsys):
    config, rows = records(tmp_path)
    config.write_text(ONE_FEATURE.replace("50, dim = 2", "2_000_000_000, dim = 128"))
    metrics = train(config, rows, "--rehearse", "--tpu=v5p-64", "--global_batch_size=128")
    assert metrics == {"step": 0, "prepared_steps": 1}
    assert "left out: training" in capsys.readouterr().err


def test_a_checkpoint_goes_to_sparsecores_and_back(train, trained, job_files, tmp_path):
    loaded = with_fitted_limits(loaded_job(*job_files, *RUN, "--strategy=tpu"))
    with stand_in.strategy(4, "V2", 4).scope():
        on_tpu = model.TfRankingModel(loaded)
    path, record, _ = checkpoints.TfCheckpoints(str(trained[0])).newest()
    moved = checkpoints.TfCheckpoints(str(tmp_path))
    moved.attach(on_tpu.state(), path)
    saved = weights_in(trained[0])
    for slot, ending in (
        ("parameters", "/"),
        ("accumulators", "/.OPTIMIZER_SLOT/table_optimizer/accumulator/"),
    ):
        for name, table in on_sparsecores(on_tpu.embedding, slot).items():
            key = f"embedding/_embedding/_tpu_embedding/{name}{ending}.ATTRIBUTES/VARIABLE_VALUE"
            np.testing.assert_array_equal(table, saved[key])
    moved.save(record)
    longer = [*job_files, *RUN, "--epochs=3"]
    stayed = shutil.copytree(trained[0], tmp_path / "stayed")
    assert train(*longer, f"--model_dir={tmp_path}") == train(*longer, f"--model_dir={stayed}")


@pytest.mark.large
def test_movielens_is_rehearsed(data_dir, tmp_path):
    config, ratings = SCRIPTS.parent / "configs/movielens.toml", data_dir / "movielens/ratings.csv"
    limits = tmp_path / "limits.json"
    assert main(["profile", str(config), str(ratings), f"--out={limits}"]) == 0
    assert main(["check", str(config), f"--limits={limits}"]) == 0
    common = ["train.py", config, ratings, "--holdout=0.2"]
    rehearsed = ["--rehearse", "--tpu=v5p-8", f"--limits={limits}"]
    result = script(*common, *rehearsed, f"--model_dir={tmp_path / 'packed'}")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["rmse"] < 0.92
    script(*common, f"--model_dir={tmp_path / 'plain'}")
    assert_same_weights(tmp_path / "packed", tmp_path / "plain", tolerance=1e-4)


@pytest.fixture
def tpu_calls(monkeypatch):
    """Replaces all that would look for a TPU or a metadata server, and lists the calls to it."""
    calls = []

    class Resolver:
        def __init__(self, *arguments):
            calls.append(arguments)

        def cluster_spec(self):
            return tf.train.ClusterSpec({"worker": ["127.0.0.1:8470"]})

    def strategy(resolver):
        return stand_in.strategy(2, "UNSUPPORTED")

    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", Resolver)
    monkeypatch.setattr(
        tf.config, "experimental_connect_to_cluster", lambda _: calls.append("join")
    )
    monkeypatch.setattr(
        tf.tpu.experimental, "initialize_tpu_system", lambda _: calls.append("init")
    )
    # Libraries test for the real class by this name, so only the trainer may see the stand-in.
    names = vars(tf.distribute) | {"TPUStrategy": strategy}
    trainers_tf = SimpleNamespace(distribute=SimpleNamespace(**names), config=tf.config, tpu=tf.tpu)
    monkeypatch.setattr("tpuinput._train.tf.strategies.tf", trainers_tf)
    monkeypatch.delenv("TPU_WORKER_ID", raising=False)
    return calls


def test_a_live_tpu_outranks_its_name(job_files, tpu_calls, capsys):
    loaded = loaded_job(job_files[0], "rows", "--strategy=tpu")
    live = job.on_live_topology(loaded, tpuinput.tf.topology_of(strategies.create(loaded)))
    assert tpu_calls == [("local",), "join", "init"]
    assert (live.plan.per_core_batch_size, live.packs) == (16, False)
    assert "but this TPU is Topology(num_hosts=1, cores_per_host=2" in capsys.readouterr().err


def test_only_the_first_host_of_a_slice_drives_it(job_files, tpu_calls, monkeypatch, tmp_path):
    rows = shutil.copy(job_files[1], tmp_path / "rows")
    call = [job_files[0], str(rows), "--strategy=tpu", "--tpu=v5p-16", "--tpu_name=pod"]
    loaded = loaded_job(*call)
    assert strategies.create(loaded) is not None
    assert tpu_calls == [("pod", None, None), "join", "init"]
    monkeypatch.setenv("TPU_WORKER_ID", "1")
    assert strategies.create(loaded) is None
    assert tpu_calls[3:] == [("pod", None, None)]
    with pytest.raises(tpuinput.SpecError, match="Write them as TFRecord"):
        TfInput(RowSelection(loaded, loaded.files))


def test_the_hosts_of_a_slice_read_each_row_once_without_python(tmp_path):
    records(tmp_path)
    call = [f"{tmp_path}/job.toml", f"{tmp_path}/rows.tfrecord", "--strategy=tpu"]
    loaded = loaded_job(*call, "--tpu=v5p-16", "--tpu_name=pod", "--global_batch_size=32")
    rows = TfInput(RowSelection(loaded, loaded.files, seed=1))
    found = []
    for host in range(2):
        dataset = rows.host_batches(host)
        assert b"PyFunc" not in dataset._as_serialized_graph().numpy()
        found += [row for batch in dataset for row in batch["features"]["row"].values.numpy()]
    assert sorted(found) == list(range(50))
