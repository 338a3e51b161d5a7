"""The config in an export parses a request as the job's own did, with none of the job's files."""

import shutil

import numpy as np
import pytest

import tpuinput
from tests.train.exports import shop
from tpuinput._train.serving.raw_config import config_files

WIDTHS = 1, 1, 2, 1


def exported(config, folder):
    """Writes the config's files as --export does."""
    words = (config.prepared_from or config).vocabularies
    names = {table: f"words-{at}.txt" for at, table in enumerate(words)}
    files = config_files(config, WIDTHS, names)
    for name, content in (files | {names[k]: one.lines() for k, one in words.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder / "config.toml"


def assert_parses_alike(config, expected):
    request = shop.columns(60, seed=1)
    for name in ("request", "bought", "stars"):
        del request[name]
    found = tpuinput.parse(config)(request)
    assert found["features"] == expected["features"]
    np.testing.assert_array_equal(found["dense"], expected["dense"])
    assert found.keys() == {"features", "dense", "label", "mask", "lengths"}


@pytest.mark.parametrize(
    "settings", ["", "rules_version = 1\nstrip_spaces = true", "strip_spaces = false"]
)
@pytest.mark.parametrize(
    "formats", [["csv"], ["parquet"], ["csv", "parquet"], ["arrow", "jsonl", "tfrecord", "csv"]]
)
def test_it_stands_alone_in_any_folder(tmp_path, formats, settings):
    text = shop.CONFIG.replace("[data]", f"[data]\n{settings}")
    path, _ = shop.write(tmp_path / "job", formats, text)
    expected = tpuinput.parse(path)(shop.columns(60, seed=1))
    exported(tpuinput.load_config(path), tmp_path / "export")
    shutil.rmtree(tmp_path / "job")
    moved = shutil.move(tmp_path / "export", tmp_path / "id=3/[new] model*")
    assert_parses_alike(moved / "config.toml", expected)


def test_prepared_data_gives_the_config_of_the_raw_rows(tmp_path):
    path, rows = shop.write(tmp_path / "job")
    expected = tpuinput.parse(path)(shop.columns(60, seed=1))
    tpuinput.prepare(path, rows, tmp_path / "ready")
    shutil.rmtree(tmp_path / "job")
    config = exported(tpuinput.load_config(tmp_path / "ready/config.toml"), tmp_path / "export")
    shutil.rmtree(tmp_path / "ready")
    assert_parses_alike(config, expected)


def test_a_side_table_that_only_training_reads_stays_behind(tmp_path):
    text = shop.CONFIG.replace('"towns.region"', '"town"').replace('"request"', '"towns.mayor"')
    path, _ = shop.write(tmp_path / "job", config=text)
    config = exported(tpuinput.load_config(path), tmp_path / "export")
    assert [one.name.split("-")[0] for one in config.parent.glob("joins/*")] == ["items"]
    assert_parses_alike(config, tpuinput.parse(path)(shop.columns(60, seed=1)))


def test_it_has_no_place_credentials_or_unused_column(tmp_path, s3):
    path, _ = shop.write(tmp_path / "job")
    s3.upload(tmp_path / "job", "job/")
    text = shop.CONFIG.replace('"side/items.*"', f'"{tmp_path}/job/side"')
    for name in ("figures.json", "towns.jsonl", "users.txt"):
        text = text.replace(name, s3.uri(f"job/{name}"))
    (remote := tmp_path / "remote.toml").write_text(text, encoding="utf-8")
    config = exported(tpuinput.load_config(remote), tmp_path / "export")
    assert_parses_alike(config, tpuinput.parse(path)(shop.columns(60, seed=1)))
    content = b"".join(one.read_bytes() for one in config.parent.rglob("*.*"))
    credentials = s3.uri().removeprefix("s3://").partition("@")[0]
    assert b"region" in content and ":" in credentials
    for secret in (tmp_path.name, s3.name, credentials, "endpoint", "private", "supplier", "mayor"):
        assert secret.encode() not in content
