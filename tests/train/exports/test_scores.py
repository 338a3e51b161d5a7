"""`load_model` gives the scores of --predict, for the built-in model and every kind of feature."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuinput
from tests.conftest import ROOT
from tests.jax_devices import emulation_ends  # noqa: F401
from tests.train.exports import shop
from tpuinput.jax import load_model

pytestmark = pytest.mark.usefixtures("emulation_ends")
REQUEST = shop.columns(1100, seed=1)
del REQUEST["bought"], REQUEST["stars"]


def part(start, stop):
    return {name: cells[start:stop] for name, cells in REQUEST.items()}


@pytest.fixture(scope="module")
def exported(train, tmp_path_factory):
    """A moved export, whose job's files are gone, and the scores of `REQUEST`."""
    home = tmp_path_factory.mktemp("shop")
    files = shop.write(job := home / "job")
    parquet.write_table(pa.table(REQUEST), job / "new.parquet")
    flags = "--framework=jax", "--epochs=1", "--hidden_units=5", f"--export={job}/model"
    train(*files, *flags, f"--predict={job}/new.parquet", f"--predictions={job}/scores.parquet")
    table = parquet.read_table(job / "scores.parquet")
    expected = np.column_stack([table["bought/score"], table["stars/score"]])
    assert expected.std(axis=0).min() > 1e-3
    shutil.move(job / "model", home / "model")
    shutil.rmtree(job)
    return home / "model", expected


@pytest.fixture(scope="module")
def model(exported):
    return load_model(exported[0])


def test_any_number_of_rows_gets_its_scores_and_nothing_is_compiled(model, exported):
    events = []

    def note(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for rows in (0, 1, 7, 8, 9, 33, 100, 511, 512, 513, 1024, 1097):
            found = model(part(3, 3 + rows))
            assert (found.shape, found.dtype) == ((rows, 2), np.float32)
            np.testing.assert_allclose(found, exported[1][3 : 3 + rows], atol=1e-5)
        model(part(0, 1) | {"codes": [[1] * 3000]})
        assert not events
        jax.jit(lambda x: x + 1)(1)
        assert any("compile" in event for event in events)
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_it_names_its_scores_and_needs_only_the_raw_columns(model, exported):
    assert model.labels == ("bought", "stars")
    assert set(model.columns) == REQUEST.keys() - {"request"} | {"codes[0]"}
    for table in (pa.table(REQUEST), pd.DataFrame(REQUEST)):
        np.testing.assert_allclose(model(table), exported[1], atol=1e-5)
        assert model(table[:0]).shape == (0, 2)


def test_threads_share_a_model(model, exported):
    ranges = [(start, start + 1 + start % 150) for start in range(0, 900, 29)]
    with ThreadPoolExecutor(8) as threads:
        found = threads.map(model, (part(*one) for one in ranges))
        for (start, stop), scores in zip(ranges, found, strict=True):
            np.testing.assert_allclose(scores, exported[1][start:stop], atol=1e-5)


def test_a_bad_request_is_refused(model):
    with pytest.raises(tpuinput.BatchError, match=r'row 2.*"age"') as caught:
        model(part(0, 2) | {"age": ["3", "old"]})
    assert caught.value.row == 2
    with pytest.raises(tpuinput.BatchError, match='"taste"'):
        model(part(0, 1) | {"taste": [[1, 2, 3]]})
    with pytest.raises(tpuinput.Error, match='"item"'):
        model({name: cells for name, cells in part(0, 2).items() if name != "item"})


def test_it_loads_from_a_bucket(exported, bucket):
    bucket.upload(exported[0], "model/")
    np.testing.assert_allclose(load_model(bucket.uri("model"))(REQUEST), exported[1], atol=1e-5)


@pytest.mark.parametrize("pattern", ["statistics.json", "joins/items-*"])
def test_lost_statistics_or_side_tables_are_damage(exported, tmp_path, pattern):
    folder = shutil.copytree(exported[0], tmp_path / "model")
    next(folder.glob(pattern)).unlink()
    with pytest.raises(tpuinput.SpecError, match=f"is damaged: it has no {pattern}"):
        load_model(folder)


def test_it_needs_no_tensorflow_and_no_trainer(exported):
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['tensorflow', 'tpuinput._train', 'orbax']))\n"
        "import tpuinput.jax\n"
        "assert 'flax.nnx' not in sys.modules\n"
        f"print(*tpuinput.jax.load_model(sys.argv[1])({part(0, 1)!r})[0])"
    )
    command = [sys.executable, "-c", program, exported[0]]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    np.testing.assert_allclose(np.float32(done.stdout.split()), exported[1][0], atol=1e-5)


@pytest.mark.large
def test_a_model_of_prepared_data_takes_raw_requests(train, tmp_path):
    config, rows = shop.write(job := tmp_path / "job")
    tpuinput.prepare(config, rows, job / "ready")
    flags = "--framework=jax", f"--model_dir={job}/run"
    train(job / "ready/config.toml", job / "ready/data", *flags, f"--export={tmp_path}/model")
    train(config, *flags, f"--predict={rows}", f"--predictions={tmp_path}/scores.parquet")
    shutil.rmtree(job)
    expected = parquet.read_table(tmp_path / "scores.parquet").drop_columns("request").to_pandas()
    np.testing.assert_allclose(load_model(tmp_path / "model")(shop.columns()), expected, atol=1e-5)


@pytest.mark.large
def test_an_old_checkpoint_is_exported_with_its_rules_for_values(train, tmp_path):
    run = shutil.copytree(ROOT / "tests/released/checkpoint_jax_v2", tmp_path / "run")
    flags = f"--model_dir={run}", f"--predict={run}/rows.csv", f"--export={tmp_path}/model"
    expected = np.float32(train(run / "job.toml", *flags).split()[1:])
    assert tpuinput.load_config(tmp_path / "model/config.toml").data.rules_version == 1
    found = load_model(tmp_path / "model")(pd.read_csv(run / "rows.csv", dtype=str))
    np.testing.assert_allclose(found, expected, atol=1e-5)
