"""A cell has one meaning: in every format, through every reader, and in a served model."""

import os
import random
from functools import partial

import numpy as np
import pytest
import tensorflow as tf

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.meaning.jobs import Job, Refused
from tests.meaning.writers import FILES, TABLES, as_text

SEEDS = [  # Seed 1 draws text and numerals, which have the most ways to be refused.
    pytest.param(seed, marks=[pytest.mark.large] * (seed != 1))
    for seed in range(int(os.environ.get("TPUINPUT_MEANING_SEEDS", 16)))
]
REFUSALS = (tpuinput.BatchError, tf.errors.InvalidArgumentError)
pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")


def results(config, batches):
    """Returns each real row's meaning, and its split if there is one, in the order of the rows."""
    found = []
    for batch in batches:
        ids = tpuinput.to_ids(config.features, batch["features"])
        columns = {name: one.tolist() for name, one in ids.items()}
        columns["dense"] = np.asarray(batch["dense"])[:, 0].tolist()
        size, label = len(columns["dense"]), batch.get("label")
        for row in np.flatnonzero(batch.get("mask", np.ones(size))):
            place = float(batch["split"][row]) if "split" in batch else None
            meaning = {name: column[row] for name, column in columns.items()}
            found.append((row if label is None else float(label[row]), meaning, place))
    found.sort(key=lambda one: one[0])
    return [meaning for _, meaning, _ in found], [place for *_, place in found]


def sources(job, rows, folder):
    folder.mkdir()
    for name, write in FILES.items():
        write(job, rows, path := folder / name)
        yield name, path
    for name, make in TABLES.items():
        yield name, make(job, rows)


def saved_model(config, folder):
    module = tf.Module()
    module.parse = tpuinput.tf.parse(config)
    specs = {name: tf.TensorSpec([None], tf.string) for name in module.parse.columns}
    module.call = tf.function(lambda cells: module.parse(cells), [specs], autograph=False)
    tf.saved_model.save(module, str(folder))
    return module.parse, tf.saved_model.load(str(folder))


def readers(config, source, out):
    def prepared():
        tpuinput.prepare(config, source, out)
        stored = tpuinput.load_config(out / "config.toml")
        return results(stored, tpuinput.read(stored, out / "data", per_host_batch_size=7))

    def through(call, *arguments, **options):
        return lambda: results(config, call(config, source, *arguments, **options))

    return {
        "read": through(tpuinput.read, per_host_batch_size=5),
        "feed": through(tpuinput.feed, config.plan()),
        "prepare": prepared,
        "read_dataset": through(tpuinput.tf.read_dataset, per_host_batch_size=64),
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_random_cells_under_a_random_config(tmp_path, seed):
    rng = random.Random(seed)
    job, good, bad = Job.draw(rng), [], []
    config = tpuinput.load_config(job.write(tmp_path))
    while len(good) < 40:
        row = job.row(rng, doubtful=True)
        try:
            good.append((row | {"row": len(good)}, job.meaning(row)))
        except Refused:
            bad.append(row | {"row": 99})
    rows, expected = map(list, zip(*good, strict=True))
    parse, (tf_parse, loaded) = tpuinput.parse(config), saved_model(config, tmp_path / "model")

    def requests(rows):
        cells = {name: [row[name] for row in rows] for name in rows[0]}
        texts = as_text(job, rows, rng.choice([repr, None]))
        tensors = {name: tf.constant(texts[name]) for name in job.kinds}
        each = {"parse": (parse, cells), "parse of text": (parse, texts)}
        each |= {f"parse of {name}": (parse, make(job, rows)) for name, make in TABLES.items()}
        each |= {"tf.parse": (tf_parse, tensors), "SavedModel": (loaded.call, tensors)}
        return {name: partial(call, given) for name, (call, given) in each.items()}

    places = parse(TABLES["pyarrow"](job, rows))["split"].tolist()
    for name, call in requests(rows).items():
        found, found_places = results(config, [call()])
        assert found == expected, name
        assert found_places == ([None] * 40 if name in ("tf.parse", "SavedModel") else places), name
    whole = dict(sources(job, rows, tmp_path / "whole"))
    for kind, source in whole.items():
        for name, read in readers(config, source, tmp_path / f"{kind} prepared").items():
            assert read() == (expected, places), (kind, name)

    # No other row or file has a say: a row alone, and the rows cut over files of all the formats.
    for at in rng.sample(range(40), 2):
        for kind, source in sources(job, rows[at : at + 1], tmp_path / f"row {at}"):
            assert readers(config, source, None)["read"]() == ([expected[at]], [places[at]]), kind
    parts = [
        dict(sources(job, rows[n :: len(whole)], tmp_path / f"part {n}"))[kind]
        for n, kind in enumerate(whole)
    ]
    assert readers(config, parts, None)["feed"]() == (expected, places)

    for number, row in enumerate(bad[:2]):
        calls = requests([*rows[:3], row])
        for kind, source in sources(job, [*rows[:3], row], tmp_path / f"bad {number}"):
            reads = readers(config, source, tmp_path / "never")
            calls |= {(kind, name): read for name, read in reads.items()}
        for name, call in calls.items():
            with pytest.raises(REFUSALS):
                pytest.fail(f"{name} took {row}: {call()}")
