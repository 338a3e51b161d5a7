"""Limits that the trainer fitted on a sample, and rows that the sample missed."""

import json
import os
import re

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests.jax_devices import emulation_ends  # noqa: F401
from tests.train.runs import assert_same_weights, near, script
from tpuinput._train.tf import strategies
from tpuinput._train.tf.backend import TfStepRunner

pytestmark = pytest.mark.usefixtures("emulation_ends", "no_trace", "small_sample")
CONFIG = """
global_batch_size = 32
tpu = "v6e-4"
data.label = "label"
tables.users = { vocabulary_size = 4000, dim = 4 }
features.friends = { table = "users", separator = "|" }
"""
SPLIT = 'on_overflow = "split"\nlayout = "contiguous"'
RUN = ["--epochs=1", "--shuffle_buffer_size=0", "--hidden_units=4", "--noeval_each_epoch"]
RAISED = "the step is compiled again"
SAMPLE = 50
LONG_ROWS = (300, 301, 500)  # The first two are in step 10.


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("tpuinput._train.job.job.SAMPLED_ROWS", SAMPLE)


def job_in(folder, top="", long_rows=LONG_ROWS, name="rows.csv"):
    random, lines = np.random.default_rng(0), ["friends,label"]
    for row in range(640):
        ids = random.choice(4000, 2000 if row in long_rows else 2, replace=False)
        lines.append(f"{'|'.join(map(str, ids))},{row % 5}")
    (folder / "job.toml").write_text(top + CONFIG)
    (folder / name).write_text("\n".join(lines) + "\n")
    return [folder / "job.toml", folder / name, *RUN]


def limits_file(folder, one, tpu=None):
    plan = tpuinput.load_config(folder / "job.toml").plan(tpu, limits={"users": one})
    tpuinput.save_limits(plan, folder / "limits.json")
    return f"--limits={folder / 'limits.json'}"


@pytest.fixture
def many_steps_a_call(monkeypatch):
    """As on a TPU. The replicas of a rehearsal take one step a call."""
    monkeypatch.setattr(
        strategies, "for_rehearsal", lambda _: tf.distribute.OneDeviceStrategy("CPU:0")
    )
    monkeypatch.setattr("tpuinput._train.passes._CALL_MICROSECONDS", 10**12)


@pytest.mark.usefixtures("many_steps_a_call")
def test_tensorflow_goes_on_from_the_middle_of_a_call(train, tmp_path, capsys):
    job = job_in(tmp_path)
    found = train(*job, "--rehearse", f"--model_dir={tmp_path / 'raised'}")
    said = capsys.readouterr().err
    assert re.search(rf'ckpt-9: 9 steps.*\n.*{RAISED}: stack "users": max_ids_per_partition', said)
    assert found == near(train(*job, f"--model_dir={tmp_path / 'unpacked'}"))
    assert_same_weights(tmp_path / "raised", tmp_path / "unpacked", tolerance=1e-5)


@pytest.mark.large
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
@pytest.mark.parametrize("top", ["", 'on_overflow = "drop"', SPLIT], ids=["error", "drop", "split"])
def test_with_no_folder_it_ends_as_under_ample_limits(train, tmp_path, capsys, framework, top):
    job = [*job_in(tmp_path, top), "--rehearse", f"--framework={framework}"]
    found = train(*job)
    assert RAISED in capsys.readouterr().err
    ample = train(*job, limits_file(tmp_path, tpuinput.Limits(800, 800, 12_800)))
    assert RAISED not in capsys.readouterr().err
    assert found == ample | {"rmse": pytest.approx(ample["rmse"], rel=1e-6)}


@pytest.mark.large
@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_an_evaluation_counts_every_row_once(train, tmp_path, capsys, framework):
    job_in(tmp_path, name="test.csv")
    job = [*job_in(tmp_path, long_rows=()), f"--eval_files={tmp_path / 'test.csv'}"]
    job += [f"--framework={framework}", f"--model_dir={tmp_path}"]
    found = train(*job, "--rehearse")
    assert RAISED in capsys.readouterr().err.partition("the end of epoch 1")[2]
    assert (found["rows"], found["label_mean"]) == (640, 2)
    assert found == near(train(*job, "--eval_only"))


@pytest.mark.large
def test_a_file_that_arrives_before_the_large_batch_does_not_hide_it(train, tmp_path, monkeypatch):
    config, rows, *_ = job_in(tmp_path)
    take = TfStepRunner.take

    def after_an_arrival(self, *arguments):
        if not (arrived := rows.with_name("more.csv")).exists():
            arrived.write_text("friends,label\n" + "1,1\n" * 640)
        return take(self, *arguments)

    monkeypatch.setattr(TfStepRunner, "take", after_an_arrival)
    found = train(config, tmp_path / "*.csv", "--epochs=1", "--rehearse", "--replicas=1")
    assert (found["step"], found["rows"]) == (20, 1280)  # It joins at the next pass.


@pytest.mark.large
def test_a_checkpoint_remembers_them_for_its_slice(train, tmp_path, capsys):
    job = [*job_in(tmp_path), "--rehearse", "--replicas=1", f"--model_dir={tmp_path}"]
    for flags, raises in [
        ([], True),
        (["--epochs=2"], False),
        (["--epochs=3", "--tpu=v5p-8"], True),
    ]:
        train(*job, *flags)
        assert (RAISED in capsys.readouterr().err) == raises


@pytest.mark.large
def test_a_users_limits_stay_and_the_advice_works(train, tmp_path, capsys):
    job = [*job_in(tmp_path), "--rehearse", "--replicas=1", f"--model_dir={tmp_path}"]
    with pytest.raises(tpuinput.CapacityError, match="Without that flag, the trainer fits its own"):
        train(*job, "--checkpoint_every=5", limits_file(tmp_path, tpuinput.Limits(16, 16)))
    assert RAISED not in capsys.readouterr().err
    assert train(*job)["step"] == 20


@pytest.mark.large
def test_limits_past_the_hardware_are_named_and_the_advice_works(train, tmp_path, monkeypatch):
    call = TfStepRunner._call

    def on_a_small_device(self, *arguments):
        if self._job.plan.limits["users"].max_unique_ids_per_partition > 100:
            raise tf.errors.ResourceExhaustedError(None, None, "Ran out of memory")
        return call(self, *arguments)

    monkeypatch.setattr(TfStepRunner, "_call", on_a_small_device)
    flags = ["--rehearse", "--replicas=1", f"--model_dir={tmp_path}"]
    with pytest.raises(tpuinput.CapacityError, match=r"does not fit the hardware.*out of memory"):
        train(*job_in(tmp_path), *flags)
    assert train(*job_in(tmp_path, SPLIT), *flags)["step"] == 20


@pytest.mark.large
def test_a_model_too_large_to_rehearse_gets_all_its_input(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tpuinput._train.job.job.memory_limit", lambda: 0)
    for framework in ("tensorflow", "jax"):
        found = train(*job_in(tmp_path), "--rehearse", f"--framework={framework}")
        assert found == {"step": 0, "prepared_steps": 20} and RAISED in capsys.readouterr().err


@pytest.mark.large
def test_two_processes_raise_them_for_a_batch_of_one(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        f"from tpuinput._train.job import job\njob.SAMPLED_ROWS = {SAMPLE}"
    )
    job = [2, *job_in(tmp_path, long_rows=(500, 501)), "--framework=jax", "--rehearse"]
    raised = script("launch_local", *job, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert RAISED in raised.stderr and not raised.returncode, raised.stderr
    ample = script("launch_local", *job, limits_file(tmp_path, tpuinput.Limits(800, 800)))
    assert json.loads(raised.stdout) == near(json.loads(ample.stdout))
