"""The trainer's held-out rows, and what a value means in its checkpoints, scores and exports."""

import csv
import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from pyarrow import parquet

import tpuinput
from tests.released.test_stored import WORDS
from tests.samples import written
from tests.train.runs import near
from tpuinput._train.tf.data import TfInput

FAST = ["--epochs=1", "--hidden_units=2"]
MEMORISING = ["--holdout=0.2", "--epochs=3", "--learning_rate=0.5", "--noeval_each_epoch"]
NOISE = """
global_batch_size = 128
tpu = "v3-8"
[data]
label = "label"
dense = ["row"]
dense_transform = "log1p"
{data}
[tables]
users = {{ vocabulary = "users.txt", dim = 8, {table} }}
tags = {{ vocabulary_size = 5000, dim = 8 }}
[features]
user = {{ table = "users" }}
tag = {{ table = "tags", parse = "hash" }}
"""


@pytest.fixture
def evaluated(monkeypatch):
    """Gives the dense value of each row that the last pass counted."""
    passes, host_batches = [], TfInput.host_batches

    def recording(self, *arguments):
        passes.append(host_batches(self, *arguments))
        return passes[-1]

    monkeypatch.setattr(TfInput, "host_batches", recording)
    return lambda: [x for one in passes[-1] for x in one["dense"][one["mask"]][:, 0].numpy()]


def noise(folder, data="", table="min_count = 2"):
    """Random labels, on rare users and a column that is mostly empty."""
    rng = np.random.default_rng(0)
    tags = np.where(rng.random(1500) < 0.7, "", [f"t{n}" for n in range(1500)])
    columns = {"row": range(1500), "user": rng.integers(1500, size=1500), "tag": tags}
    pd.DataFrame(columns | {"label": rng.integers(2, size=1500)}).to_csv(folder / "rows.csv")
    config = written(folder, NOISE.format(data=data, table=table), "job.toml")
    tpuinput.build_vocabularies(config, folder / "rows.csv", overwrite=True)
    return config, folder / "rows.csv"


def test_prepared_data_and_raw_files_hold_out_the_same_rows(train, tmp_path, evaluated):
    config, rows = noise(tmp_path)
    tpuinput.prepare(config, rows, ready := tmp_path / "ready", format="tfrecord")
    trained = train(
        ready / "config.toml", ready / "data", *MEMORISING, f"--model_dir={tmp_path}/run"
    )
    held_out = sorted(evaluated())
    raw = train(config, rows, "--holdout=0.2", "--eval_only", f"--model_dir={tmp_path}/run")
    assert raw == near(trained) and sorted(evaluated()) == held_out
    assert 250 < raw["rows"] < 350 and raw["auc"] < 0.6
    assert train(config, rows, "--eval_only", f"--model_dir={tmp_path}/run")["auc"] > 0.7


def test_extending_a_vocabulary_moves_no_row(train, tmp_path, evaluated):
    config, rows = noise(tmp_path)
    train(config, rows, "--holdout=0.2", *FAST, f"--model_dir={tmp_path}/run")
    held_out = evaluated()
    config.write_text(config.read_text().replace("min_count = 2", "min_count = 1"))
    assert tpuinput.build_vocabularies(config, rows, extend=True)["tables"]["users"]["added"] > 400
    train(config, rows, "--holdout=0.2", *FAST, f"--warm_start={tmp_path}/run")
    assert evaluated() == held_out


def test_split_by_holds_out_whole_users_and_cannot_change(train, tmp_path, evaluated):
    config, rows = noise(tmp_path, 'split_by = ["user"]')
    train(config, rows, "--holdout=0.2", *FAST, folder := f"--model_dir={tmp_path}/run")
    users, held_out = pd.read_csv(rows)["user"], np.expm1(evaluated()).round()
    assert 200 < len(held_out) < 400
    assert users.index[users.isin(users[held_out])].tolist() == held_out.tolist()
    config.write_text(config.read_text().replace('split_by = ["user"]', ""))
    with pytest.raises(tpuinput.SpecError, match=r"held out rows by split_by = \['user'\]"):
        train(config, rows, "--holdout=0.2", "--eval_only", folder)


def test_a_warm_start_holds_out_no_row_that_was_trained_on(train, tmp_path):
    config, rows = noise(tmp_path)
    train(config, rows, "--holdout=0.1", *FAST, f"--model_dir={tmp_path}/tenth")
    train(config, rows, *FAST, f"--model_dir={tmp_path}/whole")
    text = config.read_text().replace("[data]", '[data]\nsplit_by = ["user"]')
    by_user = written(tmp_path, text, "users.toml")
    for job, run, share, message in [
        (config, "whole", 0.1, "held out none, so evaluate on --eval_files"),
        (config, "tenth", 0.2, "pass --holdout=0.1"),
        (by_user, "tenth", 0.1, r"this data goes by split_by = \['user'\]"),
    ]:
        flags = [f"--warm_start={tmp_path / run}", f"--model_dir={tmp_path}/warm", *FAST]
        with pytest.raises(tpuinput.SpecError, match=f"{message}.*--trained_on=other_rows"):
            train(job, rows, f"--holdout={share}", *flags)
        assert not list(tmp_path.glob("warm/ckpt*"))
    again = [by_user, rows, "--holdout=0.2", "--trained_on=other_rows", *flags]
    assert 200 < train(*again)["rows"] == train(*again)["rows"] < 400


@pytest.fixture
def words(tmp_path):
    return shutil.copytree(WORDS, tmp_path / "words")


def scores_in(text):
    return [float(row["score"]) for row in csv.DictReader(io.StringIO(text))]


def test_an_old_checkpoint_of_parquet_keeps_its_meaning_and_its_held_out_rows(
    train, words, evaluated
):
    config, rows, run = words / "job.toml", words / "rows.parquet", words / "checkpoint_parquet_v2"
    then = json.loads((run / "results.json").read_text())
    assert scores_in(train(config, f"--model_dir={run}", f"--predict={rows}")) == pytest.approx(
        then["scores"], abs=1e-5
    )
    assert train(config, rows, "--holdout=0.25", "--eval_only", f"--model_dir={run}") == near(
        then["metrics"]
    )
    ages = parquet.read_table(rows)["age"].take(then["held_out"]).to_pylist()
    train(config, rows, "--holdout=0.25", "--epochs=2", f"--model_dir={run}")
    assert evaluated() == ages

    config.write_text(config.read_text().replace("min_count = 3", "min_count = 1"))
    assert tpuinput.build_vocabularies(config, rows, extend=True)["tables"]["users"]["added"]
    train(config, rows, "--holdout=0.25", "--epochs=1", f"--warm_start={run}")
    assert evaluated() == ages


def test_an_old_checkpoint_asks_once_what_it_was_trained_on_if_that_matters(train, words):
    config, run = words / "job.toml", words / "checkpoint_parquet_v2"
    frame = pd.read_parquet(words / "rows.parquet")
    frame.loc[0, "town"] = None
    frame.to_parquet(rows := words / "gap.parquet")
    call = config, rows, "--holdout=0.25", f"--model_dir={run}"
    with pytest.raises(tpuinput.SpecError, match=r'feature "town".*--trained_on=raw or'):
        train(*call, "--eval_only")
    with pytest.raises(tpuinput.SpecError, match="in prepared data, so give it prepared data"):
        train(*call, "--eval_only", "--trained_on=prepared")
    told = train(*call, "--epochs=2", "--trained_on=raw")
    assert train(*call, "--eval_only") == near(told)


def test_an_old_checkpoint_of_spaced_text_is_refused_with_the_setting(train, words):
    config, rows, run = words / "job.toml", words / "spaced.csv", words / "checkpoint_spaced_v2"
    flags, then = (
        (f"--model_dir={run}", f"--predict={rows}"),
        json.loads((run / "results.json").read_text()),
    )
    with pytest.raises(tpuinput.BatchError, match=r"line 2.*strip_spaces = false.*true only if"):
        train(config, *flags)
    config.write_text(config.read_text().replace("[data]", "[data]\nstrip_spaces = true"))
    scores = scores_in(train(config, *flags, f"--export={words}/model"))
    assert scores == pytest.approx(then["scores"], abs=1e-5) == served(words / "model", rows)


@pytest.mark.parametrize(
    ("name", "model"),
    [("tensorflow_v3", ""), ("jax_v3", ""), ("tensorflow_v4", "in_keras"), ("jax_v4", "InNnx")],
)
def test_a_stored_checkpoint_has_its_model_and_its_held_out_rows(train, words, name, model):
    run = words / f"checkpoint_{name}"
    flags = ["--holdout=0.25", "--eval_only", f"--model_dir={run}"]
    flags += [f"--model=tests.released.words.towers:{model}"] * bool(model)
    ready = words / "prepared_arrow_v2"
    found = train(ready / "config.toml", ready / "data", *flags)
    assert found == near(json.loads((run / "results.json").read_text())["metrics"])


def test_an_old_checkpoint_takes_newly_prepared_data_once_the_advice_is_followed(train, words):
    config, rows, run = words / "job.toml", words / "spaced.csv", words / "checkpoint_spaced_v2"
    flags = "--eval_only", f"--model_dir={run}"
    with pytest.raises(tpuinput.SpecError, match="Set rules_version = 1"):
        train(words / "prepared_arrow_v2/config.toml", words / "prepared_arrow_v2/data", *flags)
    settings = "[data]\nrules_version = 1\nstrip_spaces = true"
    config.write_text(config.read_text().replace("[data]", settings))
    tpuinput.prepare(config, rows, ready := words / "ready")
    assert train(ready / "config.toml", ready / "data", *flags) == near(train(config, rows, *flags))


def test_an_old_prepared_folder_holds_out_by_ids_and_refuses_the_raw_files(train, words):
    ready, flags = words / "prepared_arrow_v1", ["--holdout=0.25", f"--model_dir={words}/run"]
    assert 0 < train(ready / "config.toml", ready / "data", *flags, *FAST)["rows"] < 48
    with pytest.raises(tpuinput.SpecError, match="by their ids in prepared data"):
        train(words / "job.toml", words / "rows.parquet", *flags, "--eval_only")


def served(model, rows):
    header, *lines = (line.split(",") for line in rows.read_text().splitlines())
    cells = dict(zip(map(str.strip, header), zip(*lines, strict=True), strict=True))
    serve = tf.saved_model.load(str(model / "saved_model")).signatures["serving_default"]
    inputs = json.loads((model / "export.json").read_text())["inputs"]
    return (
        serve(**{name: tf.constant(cells[key]) for key, name in inputs.items()})["score"]
        .numpy()
        .tolist()
    )


def test_a_saved_model_scores_spaced_cells_as_training_did(train, tmp_path):
    text = 'global_batch_size=16\ndata={label="y", dense=["hours"]}\n'
    config = written(
        tmp_path,
        text + 'tables.t={vocabulary_size=99, dim=2}\nfeatures.work={table="t", parse="hash"}',
        "job.toml",
    )
    rows = written(
        tmp_path, "id, work, hours, y\n" + "r4, Private, 0.5, 0\nr5, State, 0.5, 1\n" * 160
    )
    flags = f"--predict={rows}", f"--predictions={tmp_path}/s.csv", f"--export={tmp_path}/model"
    train(config, rows, "--learning_rate=0.5", *flags)
    scores = scores_in((tmp_path / "s.csv").read_text())
    assert scores[0] < 0.1 and scores[1] > 0.9
    assert served(tmp_path / "model", rows) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize(
    ("lines", "message"), [("7 a\n9 b\n", "'7 a' where a cell has 'a'"), ("[UNK]\na\n", "Keras")]
)
def test_training_never_starts_on_a_vocabulary_of_another_form(train, tmp_path, lines, message):
    text = 'global_batch_size=16\ndata.label="y"\ntables.t={vocabulary="t.txt", dim=2}'
    text += '\nfeatures.x.table="t"'
    written(tmp_path, lines, "t.txt")
    with pytest.raises(tpuinput.BatchError, match=message):
        train(
            written(tmp_path, text, "job.toml"),
            written(tmp_path, "x,y\na,1\nb,0\n"),
            f"--model_dir={tmp_path}/run",
        )
    assert not (tmp_path / "run").exists()


SCORED = """
global_batch_size = 16
tables.t = { vocabulary_size = 16, dim = 2 }
features.item.table = "t"
[data]
label = "y"
keep = ["rid"]
columns = ["y", "item", "rid", "spare"]
"""


@pytest.fixture(scope="module")
def score(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    rows = written(
        folder, "".join(f'{{"rid": {n}, "item": {n}, "y": {n % 2}}}\n' for n in range(4))
    )
    train(written(folder, SCORED, "job.toml"), rows, *FAST, f"--model_dir={folder}")

    def call(*flags, more=""):
        return train(written(folder, SCORED + more, "job.toml"), f"--model_dir={folder}", *flags)

    return call, rows


def test_a_file_with_no_header_that_may_have_its_label(score, tmp_path):
    expected = score[0](f"--predict={written(tmp_path, '2,7,a', 'plain.csv')}")
    doubtful = f"--predict={written(tmp_path, '1,2,7,')}"
    with pytest.raises(tpuinput.BatchError, match='short_lines = "error"'):
        score[0](doubtful)
    assert score[0](doubtful, more='short_lines = "error"') == expected


def test_kept_cells_stay_text_in_a_spreadsheet(score, tmp_path):
    formulas = ["=1+1", "@SUM(A1)", "-1+1", "+cmd|' /C calc'!A0", "\t=1", " =1"]
    plain = ["-aB3", "-5", "+1.5e+05", "a=b", "-a-b_c"]
    pd.DataFrame({"item": 1, "rid": formulas + plain}).to_parquet(path := tmp_path / "a.parquet")
    kept = [row["rid"] for row in csv.DictReader(io.StringIO(score[0](f"--predict={path}")))]
    assert kept == [f"'{one}" for one in formulas] + plain
    score[0](f"--predict={path}", f"--predictions={tmp_path}/s.parquet")
    assert parquet.read_table(tmp_path / "s.parquet")["rid"].to_pylist() == formulas + plain


@pytest.mark.parametrize("name", ["s.parquet", "s.csv"])
def test_a_kept_column_of_numbers_and_of_text(score, tmp_path, name):
    other = written(tmp_path, "rid,item,y,spare\nr7,1,,\n8,2,,\n", "other.csv")
    score[0](f"--predict={score[1]}", f"--predict={other}", f"--predictions={tmp_path / name}")
    found = (pd.read_csv if name == "s.csv" else pd.read_parquet)(tmp_path / name)
    assert found["rid"].tolist() == ["0", "1", "2", "3", "r7", "8"]
