"""Where an export may be, and what is said of one that cannot be loaded."""

import shutil

import numpy as np
import pytest

import tpuinput
from tests.released.exports.towers import Normalized
from tests.released.test_exports import CONFIG, EXPORTS, assert_scores
from tpuinput.jax import load_model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXPORTS / "jax_v2", tmp_path / "model")


def test_a_loaded_model_needs_its_folder_no_more(folder):
    model = load_model(folder)
    for file in folder.rglob("*.*"):
        file.write_bytes(b"")
    assert_scores(model, "scores.csv")


def test_format_1_reads_values_by_the_rules_that_it_was_trained_with(tmp_path):
    explicit = tmp_path / "job.toml"
    explicit.write_text(CONFIG.read_text().replace("[data]", "[data]\nrules_version = 1"))
    request = {"tags": ["1"] * 4, "tag_weights": ["1"] * 4, "seen": ["c"] * 4, "age": [0.5] * 4}
    request["user"] = ["true", "false", "True", "260.0"]  # Later rules change or refuse these.
    found, expected = (load_model(EXPORTS / "jax_v1", config=one) for one in (CONFIG, explicit))
    np.testing.assert_array_equal(found(request), expected(request))


@pytest.mark.parametrize("name", ["absent", "tables", "export.json"])
def test_a_place_with_no_export(folder, name):
    with pytest.raises(tpuinput.SpecError, match=r"There is no .*export\.json.*--export=FOLDER"):
        load_model(folder / name)


def test_a_bucket_with_no_export(gcs):
    with pytest.raises(tpuinput.SpecError, match=r"There is no gs://.*/model/export\.json"):
        load_model(gcs.uri("model"))


@pytest.mark.parametrize(
    "name", ["config.toml", "tower.npz", "tables/users.txt", "tables/items.npy"]
)
def test_a_missing_file(folder, name):
    (folder / name).unlink()
    with pytest.raises(tpuinput.SpecError, match=f"is damaged: it has no {name}"):
        load_model(folder)


@pytest.mark.parametrize("share", [0, 0.2, 0.9])
@pytest.mark.parametrize(
    "name", ["export.json", "tower.npz", "tables/users.txt", "tables/items.npy"]
)
def test_a_file_that_is_cut_short(folder, name, share):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(tpuinput.SpecError, match=f"is damaged: {name}"):
        load_model(folder)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("export.json", '"format_version": 2', '"format_version": 3', "version 3.*Upgrade"),
        ("export.json", '"tower.npz"', "7", "damaged.*7 is no str"),
        ("export.json", '"task"', '"other"', "damaged.*task"),
        ("export.json", '"regression"', '"binary,binary"', "damaged"),
        ("config.toml", "max_length = 3", "max_length = 4", "damaged.*Dense_0"),
        ("tables/users.txt", "u", "v", "damaged: tables/users.txt has changed"),
    ],
)
def test_a_changed_file(folder, name, old, new, message):
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    with pytest.raises(tpuinput.SpecError, match=message):
        load_model(folder)


def test_a_changed_bit_of_a_variable(folder):
    kernel, content = np.load(folder / "tower.npz")["Dense_0/kernel"], folder / "tower.npz"
    spoiled = bytearray(content.read_bytes())
    spoiled[spoiled.index(kernel.tobytes())] ^= 1
    content.write_bytes(spoiled)
    with pytest.raises(tpuinput.SpecError, match=r"damaged: tower\.npz"):
        load_model(folder)


@pytest.mark.parametrize("rows", [np.zeros((30, 2)), np.zeros(3, "f"), np.array([{}])])
def test_a_table_of_another_type(folder, rows):
    np.save(folder / "tables/items.npy", rows)
    with pytest.raises(tpuinput.SpecError, match=r"damaged: tables/items\.npy"):
        load_model(folder)


@pytest.mark.parametrize(
    ("folder", "model", "message"),
    [
        (None, None, "given by its folder"),
        (EXPORTS / "jax_v2", Normalized, "built-in model. Leave model= out"),
        (EXPORTS / "jax_v2_own", Normalized(), "an instance of Normalized. Pass the class"),
        (EXPORTS / "jax_v2_own", 7, "must be a class, a function or text"),
        (EXPORTS / "jax_v2_own", "Normalized", "MODULE:NAME"),
        (EXPORTS / "jax_v2_own", "", "MODULE:NAME"),
        (EXPORTS / "jax_v2_own", lambda: 7, "not a Flax module"),
    ],
)
def test_a_wrong_argument(folder, model, message):
    with pytest.raises(tpuinput.SpecError, match=message):
        load_model(folder, model=model)
