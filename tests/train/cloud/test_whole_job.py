"""From raw files to an export, with everything in a bucket."""

import io
import json
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from pyarrow import parquet

from tests.train.cloud.test_model_dir import assert_no_secret
from tests.train.long_runs.test_stopping import start
from tests.train.runs import script
from tpuinput import SpecError
from tpuinput._cli.main import main

CONFIG = """
global_batch_size = 32
tpu = "v5p-8"
data = { label = "label", dense = ["age"] }

[tables]
users = { vocabulary = "users.txt", dim = 4 }
tags = { vocabulary_size = 60, dim = 3 }

[features]
user = { table = "users" }
tags = { table = "tags", separator = "|" }
"""
SMALL = ["--framework=jax", "--epochs=1", "--hidden_units=2"]


@pytest.fixture
def home(tmp_path):
    """A config, and two raw files of ten steps in all."""
    random = np.random.default_rng(0)
    (tmp_path / "raw").mkdir()
    (tmp_path / "job.toml").write_text(CONFIG)
    for day in range(2):
        lines = ["user,tags,age,label"]
        for user, age in zip(random.integers(40, size=157), random.random(157), strict=True):
            tags = "|".join(map(str, random.integers(60, size=random.integers(4))))
            lines.append(f"u{user},{tags},{age:.3f},{user % 4 + age:.3f}")
        (tmp_path / f"raw/{day}.csv").write_text("\n".join(lines) + "\n")
    return tmp_path


def files_under(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def assert_same_export(found, expected, tmp_path):
    def variables(files, name):
        if "tower.npz" in files:
            return dict(np.load(io.BytesIO(files["tower.npz"])))
        for path in (path for path in files if path.startswith("saved_model/variables/")):
            (tmp_path / f"{name}{Path(path).suffix}").write_bytes(files[path])
        reader = tf.train.load_checkpoint(str(tmp_path / name))
        return {
            k: reader.get_tensor(k) for k in reader.get_variable_to_shape_map() if "weights" in k
        }

    assert found.keys() == expected.keys()
    for name in ("export.json", "tables/users.txt", "tables/users.npy", "tables/tags.npy"):
        assert found[name] == expected[name], name
    weights = variables(expected, "expected")
    assert len(weights) > 2
    np.testing.assert_equal(variables(found, "found"), weights)


@pytest.mark.large
@pytest.mark.parametrize(
    ("framework", "bucket"),
    [("jax", "gcs"), ("tensorflow", "gcs"), ("jax", "s3")],
    indirect=["bucket"],
)
def test_a_job_that_is_killed_in_a_save_gives_the_model_of_a_disk(
    train, home, bucket, framework, tmp_path_factory
):
    def prepared(at):
        assert main(["vocabulary", at("job.toml"), at("raw/*.csv")]) == 0
        assert main(["prepare", at("job.toml"), at("raw/*.csv"), f"--out={at('ready')}"]) == 0
        flags = f"--framework={framework}", "--epochs=2", "--checkpoint_every=4", "--holdout=0.2"
        return "2", at("ready/config.toml"), at("ready/data"), *flags, f"--model_dir={at('run')}"

    def finished(at, arguments):
        done = script("launch_local", *arguments)
        assert done.returncode == 0, done.stderr
        train(at("ready/config.toml"), f"--model_dir={at('run')}", f"--export={at('model')}")
        return json.loads(done.stdout), done.stderr

    def on_disk(name):
        return str(home / name)

    bucket.upload(home)
    expected, _ = finished(on_disk, prepared(on_disk))

    arguments = prepared(bucket.uri)
    bucket.fail("hang", r"^(POST|PUT).*(jax-16/state/[1-9]|ckpt-16\.index)")
    with start("launch_local", *arguments) as job:
        try:
            while not any(one.status == 0 for one in bucket.requests()):
                assert job.poll() is None, job.stderr.read()
                time.sleep(0.2)
            log = os.read(job.stderr.fileno(), 1 << 20).decode()
            for worker in re.findall(r"worker \d: process (\d+)", log):
                os.kill(int(worker), signal.SIGKILL)
            assert job.wait(60)
        finally:
            job.kill()
    bucket.mend()
    assert any(re.match(r"(jax|ckpt)-16", name) for name in bucket.objects("run/"))

    if (framework, bucket.kind) == ("jax", "gs"):  # Only the second process asks for these rows.
        bucket.fail(403, r"jax-12/state/\d+\.0/c\.1\.")
        refused = script("launch_local", *arguments)
        assert refused.returncode == 1 and "jax-12 cannot be read" in refused.stderr
        assert not re.search("damaged|restored|Traceback", refused.stderr), refused.stderr
        bucket.mend()

    metrics, said = finished(bucket.uri, arguments)
    assert re.search(rf"restored {bucket.shown('run')}/(jax|ckpt)-12: 2 steps into epoch 2", said)
    assert "damaged" not in said and metrics == expected and metrics["step"] == 20
    scratch = tmp_path_factory.mktemp("scratch")
    assert_same_export(bucket.objects("model/"), files_under(home / "model"), scratch)
    left = {re.match(r"[a-z]+(-\d+(_temp)?)?", name)[0] for name in bucket.objects("run/")}
    steps = {name.partition("-")[2] for name in left - {"checkpoint", "tensorboard"}}
    assert steps == {"12", "16", "20"}
    assert_no_secret(bucket, log, said)


@pytest.mark.parametrize(
    "bucket", ["s3", pytest.param("gcs", marks=pytest.mark.large)], indirect=True
)
def test_scores_and_an_export_at_a_uri(train, home, bucket, capsys, tmp_path_factory):
    def run(at):
        outputs = f"--predictions={at('scores.parquet')}", f"--export={at('model')}"
        files = at("job.toml"), at("raw/0.csv"), f"--predict={at('raw/1.csv')}"
        return train(*files, *SMALL, f"--model_dir={at('run')}", *outputs)

    assert main(["vocabulary", str(home / "job.toml"), str(home / "raw/0.csv")]) == 0
    bucket.upload(home)
    assert run(bucket.uri) == run(lambda name: home / name)
    scores = parquet.read_table(io.BytesIO(bucket.objects()["scores.parquet"]))
    assert len(scores) == 157 and scores == parquet.read_table(home / "scores.parquet")
    scratch = tmp_path_factory.mktemp("scratch")
    assert_same_export(bucket.objects("model/"), files_under(home / "model"), scratch)
    assert_no_secret(bucket, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flag", "name", "words"),
    [
        ("predictions", "raw/1.csv", "is an input or a folder"),
        ("predictions", "folder.csv", "is an input or a folder"),
        ("predictions", "locked/scores.csv", "cannot be written"),
        ("export", "raw", "exists, and is not an empty folder"),
        ("export", "locked/model", "cannot be written"),
    ],
)
def test_a_result_with_no_place_is_refused_before_training(
    train, home, s3, impatient, flag, name, words
):
    assert main(["vocabulary", str(home / "job.toml"), str(home / "raw/0.csv")]) == 0
    s3.upload(home)
    s3.put({"folder.csv/file": "x"})
    s3.fail(403, "^(POST|PUT).*locked")
    before, files = s3.objects(), [s3.uri("job.toml"), s3.uri("raw/*.csv")]
    files += [f"--predict={s3.uri('raw/0.csv')}"] * (flag == "predictions")
    with pytest.raises(SpecError, match=f"{s3.shown(name)}.*{words}") as caught:
        train(*files, *SMALL, f"--model_dir={s3.uri('run')}", f"--{flag}={s3.uri(name)}")
    assert s3.objects() == before
    assert_no_secret(s3, str(caught.value))


@pytest.mark.large
@pytest.mark.usefixtures("no_trace")
def test_a_rehearsal_takes_its_limits_from_a_bucket(train, job_files, bucket):
    limits = bucket.uri("limits.json")
    assert main(["profile", *job_files, f"--out={limits}"]) == 0
    flags = "--rehearse", "--epochs=1", f"--limits={limits}", f"--model_dir={bucket.uri('run')}"
    assert train(*job_files, *flags)["step"] == 32
