"""--predict, the SavedModel and `load_model` score a row alike, from raw or prepared training."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
from tests import tf_devices  # noqa: F401
from tests.jax_devices import emulation_ends  # noqa: F401
from tests.meaning.graphs import unoptimized  # noqa: F401
from tests.parse.histories import logs
from tests.parse.histories.lists import as_text, padded, request_of
from tpuinput.jax import load_model

pytestmark = [
    pytest.mark.usefixtures("emulation_ends"),
    pytest.mark.filterwarnings("ignore:.*have no match in"),
]
LOG = logs.random_log(4, 100)
OLD, NEW = LOG[:60], LOG[60:]
TOWERS = {"jax": "InFlax", "tensorflow": "InKeras"}
LARGE = pytest.mark.large


@pytest.fixture
def job(tmp_path):
    """The config, the training file, and a file to score that has no label."""
    text = (config := logs.write_config(tmp_path, min_length=2)).read_text()
    text += 'pairs = { table = "tags", cross = ["item", "seen"] }\n'
    config.write_text(text.replace('dense = ["number"]', 'keep = ["number"]'))
    unlabelled = [{k: x for k, x in row.items() if k != "liked"} for row in NEW]
    (old,) = logs.write_log(tmp_path, OLD, ["parquet"], "old")
    (new,) = logs.write_log(tmp_path, unlabelled, ["csv"], "new")
    return config, old, new


def model_flag(framework):
    return f"--model={Path(__file__).parent}/towers.py:{TOWERS[framework]}"


def predicted(text):
    """Returns the scores, which must be one for each row, in the file's order."""
    numbers, scores = np.loadtxt(text.splitlines()[1:], delimiter=",", quotechar='"').T
    assert numbers.tolist() == [row["number"] for row in NEW]
    return scores


def served(folder, request, signature="serving_default"):
    about = json.loads((folder / "export.json").read_text())
    if about["framework"] == "jax":
        return load_model(folder)(request)
    columns, inputs = padded(as_text(request)), {}
    call = (loaded := tf.saved_model.load(str(folder / "saved_model"))).signatures[signature]
    for column, name in about["inputs"].items():
        cells, spec = columns[column], call.structured_input_signature[1][name]
        if spec.shape.rank > cells.ndim:
            words = [[*cell.split("|"), "", ""][:3] for cell in cells.ravel()]
            cells = np.array(words, object).reshape(*cells.shape, 3)
        inputs[name] = tf.constant(cells, spec.dtype)
    scores = call(**inputs)["score"].numpy()
    del loaded  # Until here it holds the signature's variables.
    return scores


def by_definition(log, rows=NEW):
    """What the models of towers.py give these rows."""
    scores = []
    for row in logs.expected(log, rows=rows).values():
        count = len(row["seen"])
        ages = [(row["seen.time"][count - 1] - time) / 1000 for time in row["seen.time"][:count]]
        events = enumerate(zip(ages, row["seen.rating"], row["seen"], strict=False), 1)
        total = sum(n * (math.log1p(age) / 10 + stars + x[1]) for n, (age, stars, x) in events)
        scores.append(total + count + sum(row["bought.number"]))
    return scores


def training_error():
    rows = [OLD[number] for number in logs.expected(OLD, min_length=2)]
    errors = np.subtract(by_definition(OLD, rows), [row["liked"] for row in rows])
    return math.sqrt(np.mean(errors**2))


def test_some_histories_end_in_a_gap_and_some_are_too_short_to_train_on():
    histories = [row["seen"] for row in logs.expected(LOG, rows=NEW).values()]
    assert [] in histories and any(one[-1:] == [(0, 0)] and one[0][1] for one in histories)


@pytest.mark.parametrize(
    ("framework", "exports"),
    [("jax", True), ("tensorflow", False), pytest.param("tensorflow", True, marks=LARGE)],
)
def test_a_users_model_gets_the_same_numbers_everywhere(train, job, tmp_path, framework, exports):
    (config, old, new), folder = job, tmp_path / "model"
    flags = f"--framework={framework}", model_flag(framework), f"--model_dir={tmp_path}/run"
    metrics = train(config, old, *flags, "--epochs=1", "--task=regression", "--holdout=0")
    assert metrics["rmse"] == pytest.approx(training_error(), rel=1e-5)

    # With no data files the histories are those of the scored file alone.
    alone = train(config, *flags, f"--predict={new}", *[f"--export={folder}"] * exports)
    np.testing.assert_allclose(predicted(alone), by_definition(NEW), rtol=1e-5)
    if exports:
        scores = served(folder, request_of(LOG, NEW))
        np.testing.assert_allclose(scores, by_definition(LOG), rtol=1e-5)
        types = tpuinput.load_config(folder / "config.toml").data.sequence_types
        assert types == {"seen.time": "int64", "seen.rating": "float32", "bought.number": "int64"}


@pytest.mark.parametrize(
    ("framework", "is_prepared"),
    [
        ("jax", False),
        pytest.param("jax", True, marks=LARGE),
        pytest.param("tensorflow", False, marks=LARGE),
        pytest.param("tensorflow", True, marks=LARGE),
    ],
)
def test_the_built_in_model_is_served_as_it_predicts(train, job, tmp_path, framework, is_prepared):
    config, old, new = job
    flags = f"--framework={framework}", f"--model_dir={tmp_path}/run", "--hidden_units=4"
    export, predict = f"--export={tmp_path}/model", f"--predict={new}"
    if is_prepared:
        tpuinput.prepare(config, old, ready := tmp_path / "ready", steps=10)
        train(ready / "config.toml", ready / "data", *flags, "--epochs=1", export)
        scores, log = predicted(train(config, *flags, predict)), NEW
    else:
        output = tmp_path / "scores.csv"
        train(config, old, *flags, "--epochs=1", export, predict, f"--predictions={output}")
        scores, log = predicted(output.read_text()), LOG
    assert scores.std() > 1e-4
    for signature in ["serving_default", "lists"][: 1 + (framework == "tensorflow")]:
        found = served(tmp_path / "model", request_of(log, NEW), signature)
        np.testing.assert_allclose(found, scores, atol=1e-6)


@LARGE
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_users_model_gets_them_on_sparsecores_too(train, job, framework):
    flags = f"--framework={framework}", model_flag(framework), "--task=regression", "--rehearse"
    metrics = train(*job[:2], *flags, "--epochs=1", "--holdout=0")
    assert metrics["rmse"] == pytest.approx(training_error(), rel=1e-5)
