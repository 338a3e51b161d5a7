"""What the trainer does with the checkpoints that it finds."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests.samples import written
from tests.train.jobs import CONFIG, RUN, SCRIPTS, parsed
from tests.train.runs import ONE_FEATURE, assert_same_weights, near, weights_in
from tpuinput._train.checkpoint.record import FORMAT_VERSION, RunRecord
from tpuinput._train.job.frameworks import with_default_framework

RELEASED = SCRIPTS.parent / "tests/released"
SAMPLE = Path(__file__).with_name("record_v1.json")


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "model")


def changed(folder, old, new):
    assert old in CONFIG
    (folder / "changed.toml").write_text(CONFIG.replace(old, new))
    return folder / "changed.toml"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"users" }', '"users", parse = "hash" }', "\"user\": parse = 'int', and now it is 'hash'"),
        ('"users" }', '"users", column = "seen", separator = "|", on_invalid = "mod" }', "column"),
        ('label = "label"', 'label = "age"', "label = 'label'"),
        ("dim = 3", 'dim = 3, combiner = "sum"', "combiner = 'mean'"),
        ("padding_id = 0", "padding_id = 1", "padding_id = 0"),
        ('weights = "tag_weights", ', "", "weights = 'tag_weights'"),
        ("padding_id = 0", 'padding_id = 0, max_length = 1, truncate = "keep_last"', "max_length"),
        ("[data]", '[data]\ndense_transform = "log1p"', "dense_transform"),
        ("[data]", '[data]\nmissing = ["7"]', "missing"),
    ],
)
def test_a_change_of_the_ids_meaning_is_refused_by_name(
    train, job_files, folder, old, new, message
):
    with pytest.raises(tpuinput.SpecError, match=f"was trained with .*{message}"):
        train(changed(folder, old, new), job_files[1], *RUN, f"--model_dir={folder}")


def test_the_changes_that_errors_advise_are_taken(train, trained, job_files, folder):
    advised = '"users", on_invalid = "drop", padding_id = -1 }'
    config = changed(folder, '"users" }', advised)
    config.write_text(config.read_text().replace("[data]", '[data]\nmissing = ["NULL"]'))
    assert train(config, job_files[1], *RUN, f"--model_dir={folder}") == near(trained[1])


@pytest.mark.parametrize("text", [b"", b'model_checkpoint_path: "ck', b"\xff\0"])
def test_a_damaged_list_does_not_hide_the_newest(train, trained, job_files, folder, capsys, text):
    (folder / "checkpoint").write_bytes(text)
    assert train(*job_files, *RUN, f"--model_dir={folder}") == near(trained[1])
    assert "ckpt-64: the end of epoch 2" in capsys.readouterr().err


def test_a_truncated_checkpoint_gives_way_to_the_one_before(
    train, trained, job_files, folder, capsys
):
    (index := folder / "ckpt-64.index").write_bytes(index.read_bytes()[:-40])
    train(*job_files, *RUN, f"--model_dir={folder}")
    said = capsys.readouterr().err
    assert 'ckpt-64" is damaged' in said and "ckpt-32: the end of epoch 1" in said
    assert_same_weights(folder, trained[0], tolerance=1e-6)


def test_only_resuming_takes_an_older_model_for_a_damaged_one(train, job_files, folder, tmp_path):
    (data := folder / "ckpt-64.data-00000-of-00001").write_bytes(data.read_bytes()[:-40])
    config, rows, model_dir = *job_files, f"--model_dir={folder}"
    for arguments in [
        (rows, *RUN, model_dir, "--eval_only"),
        (rows, *RUN, f"--warm_start={folder}"),
        (model_dir, f"--predict={rows}"),
        (model_dir, f"--export={tmp_path}/exported"),
    ]:
        with pytest.raises(tpuinput.SpecError, match=r'ckpt-64" is damaged.*ckpt-32", an older'):
            train(config, *arguments)
    for path in folder.glob("ckpt-64.*"):
        path.unlink()
    assert train(config, rows, *RUN, model_dir, "--eval_only")["step"] == 32


def test_with_no_whole_checkpoint_nothing_is_overwritten(train, job_files, folder):
    for path in folder.glob("*.data-*"):
        path.write_bytes(b"")
    with pytest.raises(tpuinput.SpecError, match=r"is damaged.*no earlier one is whole"):
        train(*job_files, *RUN, f"--model_dir={folder}")
    for path in folder.glob("ckpt-*"):
        path.unlink()
    with pytest.raises(tpuinput.SpecError, match="lists a checkpoint that is not there"):
        train(*job_files, *RUN, f"--model_dir={folder}")


def test_new_files_after_the_last_epoch_get_the_remedy(train, job_files, folder, capsys):
    arguments = [job_files[0], shutil.copy(job_files[1], folder / "new.csv"), *RUN]
    assert train(*arguments, f"--model_dir={folder}")["step"] == 64
    said = capsys.readouterr().err
    assert "nothing is trained" in said and "set --epochs=3" in said and "training a" not in said
    assert (
        train(*arguments, "--epochs=3", f"--model_dir={folder}", "--checkpoint_every=10")["step"]
        == 96
    )
    assert sorted(path.stem for path in folder.glob("*.index")) == ["ckpt-80", "ckpt-90", "ckpt-96"]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--hidden_units=8", r"trained with --hidden_units = \[64, 32\], and now it is \[8\]"),
        ("--holdout=0.5", "trained with --holdout = 0.25"),
        ("--task=binary", "trained with --task = regression"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(train, trained, job_files, flag, message):
    with pytest.raises(tpuinput.SpecError, match=message):
        train(*job_files, *RUN, flag, f"--model_dir={trained[0]}")


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_checkpoint_resumes_in_its_epoch_to_the_same_metrics(
    train, tmp_path, capsys, version
):
    folder = shutil.copytree(RELEASED / f"checkpoint_v{version}", tmp_path / "model")
    arguments = [RELEASED / "job.toml", RELEASED / "rows.csv", *RUN, "--hidden_units=4"]
    metrics = train(*arguments, f"--model_dir={folder}")
    assert "4 steps into epoch 2" in capsys.readouterr().err
    assert metrics == near(json.loads((folder / "metrics.json").read_text()))


def test_a_record_of_format_1_loads_and_a_newer_one_is_refused():
    record = RunRecord.from_dict(json.loads(SAMPLE.read_text()))
    assert (record.step, record.epoch, record.epoch_step, record.reader["step"]) == (37, 1, 5, 5)
    with pytest.raises(tpuinput.SpecError, match=f"checkpoint has version {FORMAT_VERSION + 1}"):
        RunRecord.from_dict(json.loads(SAMPLE.read_text()) | {"format_version": FORMAT_VERSION + 1})


def test_a_run_of_format_1_ends_its_epoch_in_windows_and_then_mixes_the_files(train, tmp_path):
    def order_at(step):
        saved = tf.train.load_variable(f"{folder}/ckpt-{step}", "record/.ATTRIBUTES/VARIABLE_VALUE")
        state = RunRecord.from_dict(json.loads(saved)).reader
        return state["version"], state.get("shuffle", False)

    folder = shutil.copytree(RELEASED / "checkpoint_v1", tmp_path / "old")
    arguments = [RELEASED / "job.toml", RELEASED / "rows.csv", *RUN, f"--model_dir={folder}"]
    with pytest.raises(tpuinput.SpecError, match="saved with shuffle_buffer_size=48"):
        train(*arguments, "--shuffle_buffer_size=0")
    train(*arguments, "--epochs=3", "--checkpoint_every=7")
    assert order_at(28) == (4, True)


def test_eval_only_needs_no_training_file(train, trained, job_files):
    flags = "--eval_only", f"--eval_files={job_files[1]}", f"--model_dir={trained[0]}"
    labels = np.loadtxt(job_files[1], delimiter=",", skiprows=1, usecols=5)
    found = train(job_files[0], *flags)
    assert (found["split"], found["step"], found["rows"]) == ("eval_files", 64, len(labels))
    assert found["label_mean"] == pytest.approx(labels.mean(), rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "missing", "framework"),
    [
        ([f"--model_dir={RELEASED}/checkpoint_jax_v2"], "", "jax"),
        ([f"--model_dir={RELEASED.as_uri()}/checkpoint_jax_v2"], "", "jax"),
        ([f"--warm_start={RELEASED}/checkpoint_jax_v2", "--model_dir=new"], "", "jax"),
        ([f"--model_dir={RELEASED}/checkpoint_v2"], "tensorflow_recommenders", "tensorflow"),
        ([], "tensorflow_recommenders", "jax"),
        (["--framework=tensorflow"], "tensorflow_recommenders", "tensorflow"),
        (["--model_dir=unknown://folder"], "", "tensorflow"),
    ],
    ids=["checkpoint", "uri", "warm", "not installed", "only jax", "flag", "no listing"],
)
def test_the_framework_when_it_is_left_out(monkeypatch, flags, missing, framework):
    monkeypatch.setitem(sys.modules, missing, None)
    assert with_default_framework(parsed("job.toml", *flags)[0]).framework == framework


def test_a_warm_start_takes_a_vocabulary_that_grew_into_spare_rows(train, tmp_path):
    table = 'vocabulary = "words.txt", vocabulary_size = 50'
    config = written(tmp_path, ONE_FEATURE.replace("vocabulary_size = 50", table), "job.toml")
    old = written(tmp_path, "row,label\n" + "a,0\nb,1\n" * 8, "old.csv")
    new = written(tmp_path, "row,label\n" + "c,0\nd,1\n" * 8, "new.csv")
    tpuinput.build_vocabularies(config, old)
    train(config, old, "--epochs=1", f"--model_dir={tmp_path}/old")
    tpuinput.build_vocabularies(config, new, extend=True)
    train(config, new, "--epochs=1", f"--warm_start={tmp_path}/old", f"--model_dir={tmp_path}/new")
    before, after = weights_in(tmp_path / "old"), weights_in(tmp_path / "new")
    (key,) = (key for key in after if "/rows/.ATTRIBUTES" in key)
    assert np.flatnonzero((before[key] != after[key]).any(axis=1)).tolist() == [3, 4]
