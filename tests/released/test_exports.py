"""JAX exports of each format give the scores that --predict gave when format 1 was current."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest

import tpuinput
from tests.jax_devices import emulation_ends  # noqa: F401
from tests.released.exports.towers import Normalized
from tpuinput._model.export_folder import open_export
from tpuinput.jax import load_model

HERE = Path(__file__).parent
EXPORTS = HERE / "exports"
CONFIG = EXPORTS / "job.toml"


def assert_scores(model, name):
    with (HERE / "rows.csv").open() as file:
        header, *rows = csv.reader(file)
    found = model(dict(zip(header, zip(*rows, strict=True), strict=True)))
    np.testing.assert_allclose(found, np.loadtxt(EXPORTS / name, skiprows=1), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("jax_v1", {"config": CONFIG}),
        ("jax_v1_own", {"config": CONFIG, "model": Normalized}),
        ("jax_v2", {}),
        ("jax_v2_own", {"model": Normalized}),  # JAX reads its program for some months only.
    ],
)
def test_a_released_export_gives_its_scores(name, options):
    scores = "scores_own.csv" if "model" in options else "scores.csv"
    assert_scores(load_model(EXPORTS / name, **options), scores)


@pytest.mark.parametrize("change", ["gone", "rewritten", "prepared"])
def test_format_1_is_scored_with_its_own_vocabularies(tmp_path, change):
    config = shutil.copy(CONFIG, tmp_path)
    if change != "gone":
        (tmp_path / "users.txt").write_text("".join(f"u{n}\n" for n in range(40)))
    if change == "rewritten":
        config = tpuinput.load_config(config)
    if change == "prepared":
        tpuinput.prepare(config, HERE / "rows.csv", tmp_path / "ready", tpu="v6e-1")
        config = tmp_path / "ready/config.toml"
    assert_scores(load_model(EXPORTS / "jax_v1", config=config), "scores.csv")


def test_format_1_asks_for_what_it_lacks():
    with pytest.raises(tpuinput.SpecError, match=r"load_model\(folder, config="):
        load_model(EXPORTS / "jax_v1")
    with pytest.raises(tpuinput.SpecError, match=r"load_model\(folder, model=Normalized\)"):
        load_model(EXPORTS / "jax_v1_own", config=CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("size = 30", "size = 31", r'"items" has the shape = \[31, 2\].*with \[30, 2\]'),
        ("sqrtn", "sum", "combiner = sum in the config, and was exported with sqrtn"),
        ('vocabulary = "users.txt", oov_buckets = 2', "vocabulary_size = 14", "a vocabulary"),
        ("items", "things", 'tables are "things"'),
        ('["age"]', "[]", "Dense_0/bias.*dense_widths"),
        ('label = "label"', "", "no label"),
    ],
)
def test_format_1_refuses_another_config(tmp_path, old, new, message):
    (config := tmp_path / "job.toml").write_text(CONFIG.read_text().replace(old, new))
    with pytest.raises(tpuinput.SpecError, match=f"does not suit this config.*{message}"):
        load_model(EXPORTS / "jax_v1", config=config)


def test_a_later_export_refuses_a_config():
    with pytest.raises(tpuinput.SpecError, match="has its own config"):
        load_model(EXPORTS / "jax_v2", config=CONFIG)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_the_index_of_each_format_is_read(tmp_path, framework, version):
    shutil.copy(HERE / f"export_{framework}_v{version}.json", tmp_path / "export.json")
    export = open_export(tmp_path)
    assert (export.framework, export.hidden_units) == (framework, (6,))
    assert export.tables["films"].oov_buckets == 2
    if framework == "tensorflow":
        with pytest.raises(tpuinput.SpecError, match=r"tf\.saved_model\.load\(.*/saved_model"):
            load_model(tmp_path)
