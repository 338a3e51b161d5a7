"""`load_model` on a --model: from its programs, and from its code."""

import shutil
import sys

import jax
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import tpuinput
from tests.conftest import ROOT
from tests.jax_devices import emulation_ends  # noqa: F401
from tests.train.exports import towers
from tpuinput.jax import load_model

pytestmark = pytest.mark.usefixtures("emulation_ends")
CONFIG = """
global_batch_size = 64
data = { label = "label", dense = ["age"] }
tables.t = { vocabulary_size = 9, dim = 2 }

[features]
a.b = { table = "t", column = "user" }
a-b = { table = "t", column = "seen", separator = "|", sequence = true, max_length = 2 }
"""
ROWS = {
    "user": [row % 9 for row in range(40)],
    "seen": [["", "1", "2|7", "8|3"][row % 4] for row in range(40)],
    "age": [row / 40 for row in range(40)],
    "label": [row % 2 for row in range(40)],
}


def flag_of(name):
    return f"{ROOT}/tests.train.exports.towers:{name}"


def export(train, folder, name):
    """Returns the export's folder, and the scores of --predict."""
    (folder / "job.toml").write_text(CONFIG)
    csv.write_csv(pa.table(ROWS), rows := folder / "rows.csv")
    flags = "--framework=jax", "--epochs=2", f"--model={flag_of(name)}", f"--export={folder}/model"
    train(folder / "job.toml", rows, *flags, f"--predict={rows}", f"--predictions={rows}.parquet")
    scores = parquet.read_table(f"{rows}.parquet")["score"].to_numpy()
    assert scores.std() > 0.01
    return folder / "model", scores


def assert_scores(model, expected):
    for rows in (0, 3, 40):
        found = model({name: cells[:rows] for name, cells in ROWS.items()})
        np.testing.assert_allclose(found, expected[:rows], atol=1e-5, strict=True)


def platforms_of(folder):
    return jax.export.deserialize(bytearray(np.load(folder / "programs.npz")["8"])).platforms


@pytest.fixture(scope="module")
def in_nnx(train, tmp_path_factory):
    return export(train, tmp_path_factory.mktemp("nnx"), "InNnx")


def test_the_programs_need_none_of_the_code(in_nnx, monkeypatch):
    monkeypatch.setitem(sys.modules, towers.__name__, None)
    monkeypatch.delattr(towers, "InNnx")
    assert_scores(load_model(in_nnx[0]), in_nnx[1])
    assert {"cpu", "cuda", "tpu"} <= set(platforms_of(in_nnx[0]))


def test_the_export_has_no_path_of_this_machine(in_nnx):
    for file in in_nnx[0].rglob("*.*"):
        for path in (ROOT, sys.prefix, in_nnx[0].parent.name, "towers.py"):
            assert str(path).encode() not in file.read_bytes(), file
    assert jax.config.jax_traceback_in_locations_limit


def test_the_code_takes_the_place_of_programs_that_jax_cannot_read(in_nnx, tmp_path):
    folder = shutil.copytree(in_nnx[0], tmp_path / "model")
    np.savez(folder / "programs.npz", **{"8": np.zeros(3, np.uint8)})
    with pytest.raises(tpuinput.SpecError, match=r"(?s)cannot run its.*\(folder, model=InNnx\)"):
        load_model(folder)
    assert_scores(load_model(folder, model=towers.InNnx), in_nnx[1])
    with pytest.raises(tpuinput.SpecError, match=r"other variables than .*towers:InLinen"):
        load_model(folder, model=towers.InLinen)


def test_programs_are_refused_with_other_variables_or_features(in_nnx, tmp_path):
    folder = shutil.copytree(in_nnx[0], tmp_path / "model")
    text = (config := folder / "config.toml").read_text()
    config.write_text(text.replace("max_length = 2", "max_length = 3"))
    with pytest.raises(tpuinput.SpecError, match=r"damaged: config\.toml has other features"):
        load_model(folder)
    np.savez(folder / "tower.npz")
    with pytest.raises(tpuinput.SpecError, match='damaged: for "first/bias"'):
        load_model(folder)


def test_a_model_that_only_a_cpu_runs_gets_programs_for_that(train, tmp_path, monkeypatch):
    folder, expected = export(train, tmp_path, "InLinen")
    assert platforms_of(folder) == ("cpu",)
    assert_scores(load_model(folder, model=towers.InLinen), expected)
    monkeypatch.setattr(jax.export, "default_export_platform", lambda: "tpu")
    assert_scores(load_model(folder), expected)


def test_a_model_that_jax_cannot_store_is_exported_all_the_same(train, tmp_path, capsys):
    folder, expected = export(train, tmp_path, "WithCallback")
    assert "load_model as model=" in capsys.readouterr().err
    with pytest.raises(tpuinput.SpecError, match=r"load_model\(folder, model=WithCallback\)"):
        load_model(folder)
    assert_scores(load_model(folder, model=flag_of("WithCallback")), expected)


def test_the_mask_hides_the_padding_from_a_model_that_mixes_rows(train, tmp_path):
    folder, expected = export(train, tmp_path, "Centred")  # 40 rows of 64, and then of 128.
    np.testing.assert_allclose(load_model(folder)(ROWS), expected, atol=1e-5)
