import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import tpuinput
from tests.samples import written
from tests.train.jobs import ROWS, RUN, SCRIPTS
from tests.train.runs import ONE_FEATURE, assert_same_weights, near, script, weights_in


def test_it_learns_and_the_tables_change(trained, job_files):
    folder, metrics = trained
    labels = np.loadtxt(job_files[1], delimiter=",", skiprows=1, usecols=5)
    assert metrics["rmse"] < labels.std() / 3
    assert (metrics["split"], metrics["step"]) == ("holdout", 2 * 32)
    assert 0.2 < metrics["rows"] / ROWS < 0.3
    before, after = weights_in(folder / "ckpt-32"), weights_in(folder)
    tables = [key for key in after if re.search(r"/(users|items)/\.ATTRIBUTES", key)]
    assert len(tables) == 2
    assert not any(np.array_equal(before[key], after[key]) for key in tables)


def test_8_replicas_train_and_evaluate_as_one_does(train, trained, job_files, tmp_path):
    mirrored = [*job_files, "--strategy=mirrored", "--replicas=8"]
    metrics = train(*mirrored, *RUN, f"--model_dir={tmp_path}")
    assert_same_weights(tmp_path, trained[0], tolerance=1e-5)
    assert metrics == near(trained[1])


@pytest.mark.large
def test_one_checkpoint_evaluates_alike_on_1_replica_8_replicas_and_2_processes(
    train, job_files, tmp_path
):
    arguments = [*job_files, f"--model_dir={tmp_path}"]
    result = script("launch_local", 2, *arguments, "--epochs=1", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    two = json.loads(result.stdout)
    labels = np.loadtxt(job_files[1], delimiter=",", skiprows=1, usecols=5)
    assert (two["rows"], two["label_mean"]) == (ROWS, pytest.approx(labels.mean(), rel=1e-5))
    assert two["rmse"] < labels.std() / 3
    assert train(*arguments, "--eval_only") == near(two)
    assert train(*arguments, "--eval_only", "--strategy=mirrored", "--replicas=8") == near(two)


def test_a_killed_run_resumes_to_the_same_weights(train, trained, job_files, tmp_path, capsys):
    arguments = [*job_files, *RUN, f"--model_dir={tmp_path}"]
    command = [sys.executable, SCRIPTS / "train.py", *arguments, "--checkpoint_every=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.endswith(": 5 steps into epoch 1\n"):
                process.kill()
    assert process.returncode == -signal.SIGKILL

    assert train(*arguments) == near(trained[1])
    assert re.search(r"restored .*: \d+ steps into epoch", capsys.readouterr().err)
    assert_same_weights(tmp_path, trained[0], tolerance=1e-6)


def test_held_out_rows_are_not_trained_on(train, tmp_path):
    (tmp_path / "job.toml").write_text(ONE_FEATURE)
    (tmp_path / "rows.csv").write_text("row,label\n" + "".join(f"{i},{i % 2}\n" for i in range(50)))
    metrics = train(tmp_path / "job.toml", tmp_path / "rows.csv", *RUN, f"--model_dir={tmp_path}")
    before, after = weights_in(tmp_path / "ckpt-4"), weights_in(tmp_path)
    (key,) = (key for key in after if "/rows/.ATTRIBUTES" in key)
    assert (before[key] == after[key]).all(axis=1).sum() == metrics["rows"] > 0
    assert {"auc", "log_loss"} < metrics.keys()


def test_a_bad_id_deep_in_a_file_is_named(train, trained, job_files, tmp_path):
    shutil.copy(job_files[1], tmp_path / "bad.csv")
    with open(tmp_path / "bad.csv", "a") as file:
        file.write("40,,,,0.5,1\n")
    with pytest.raises(tpuinput.Error, match=r"^[^\n]*id 40 is outside[^\n]*$"):
        train(*job_files, "--eval_only", f"--eval_files={file.name}", f"--model_dir={trained[0]}")


def test_a_raw_timestamp_is_refused_with_a_remedy_that_works(train, tmp_path):
    text = ONE_FEATURE + 'data.dense = ["hour", "time"]\n'
    lines = (f"{n % 50},{n % 24},{1_700_000_000 + n},{n % 5}\n" for n in range(320))
    rows = written(tmp_path, "row,hour,time,label\n" + "".join(lines))
    with pytest.raises(tpuinput.BatchError, match=r'^Dense column "time" [^\n]*$') as refusal:
        train(written(tmp_path, text, "job.toml"), rows)
    remedy = re.search(r"set (dense_transform = \{.*?\})", str(refusal.value))[1]
    assert train(written(tmp_path, f"{text}data.{remedy}", "job.toml"), rows)["rmse"] < 2


@pytest.mark.parametrize("flag", ["--model_dir", "--warm_start"])
def test_huge_dense_values_cannot_ruin_a_trained_model(train, trained, job_files, tmp_path, flag):
    folder = shutil.copytree(trained[0], tmp_path / "run")
    rows = written(tmp_path, "user,tags,tag_weights,seen,age,label\n" + "1,,,,1.7e9,2\n" * 64)
    with pytest.raises(tpuinput.BatchError, match=r'^Dense column "age" .* correct the values'):
        train(job_files[0], rows, *RUN, "--epochs=3", f"{flag}={folder}")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--strategy=mirrored", "--replicas=5"], 1, "nearest sizes that do are 30 and 35"),
        (["missing.csv"], 1, "missing.csv does not exist"),
        (["--strategy=multi_worker"], 1, "TF_CONFIG"),
        (["--epoch=3"], 2, "Did you mean: epochs"),
        (["--replicas=2"], 2, "--replicas is for --strategy=mirrored"),
    ],
)
def test_mistakes_are_refused_before_tensorflow_loads(
    job_files, tmp_path, arguments, status, message
):
    (tmp_path / "tensorflow.py").write_text("raise AssertionError('TensorFlow was imported')")
    result = script(
        "train.py", *job_files, *arguments, env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.large
def test_movielens_is_learned(data_dir):
    config, ratings = SCRIPTS.parent / "configs/movielens.toml", data_dir / "movielens/ratings.csv"
    result = script("train.py", config, ratings, "--holdout=0.2")
    assert json.loads(result.stdout)["rmse"] < 0.95


@pytest.mark.large
@pytest.mark.parametrize("name", ["criteo.tsv", "criteo_header.csv"])
def test_two_workers_train_on_criteo(data_dir, tmp_path, name):
    config = SCRIPTS.parent / "configs/criteo_small.toml"
    result = script("launch_local", 2, config, data_dir / name, f"--model_dir={tmp_path}")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["auc"] > 0.5
