"""--predict, --export, --warm_start and TensorBoard, in both frameworks."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from pyarrow import parquet
from tensorboardX.proto import event_pb2

import tpuinput
from tests.conftest import ROOT
from tests.jax_devices import emulation_ends  # noqa: F401
from tests.train.runs import script, weights_in
from tpuinput._cli.main import main
from tpuinput.jax import load_model

pytestmark = pytest.mark.usefixtures("emulation_ends")
CONFIG = """
global_batch_size = 16
tpu = "v5p-8"
[data]
label = "rating"
dense = ["age"]
keep = ["request"]
[tables]
users = { vocabulary_size = 20, dim = 3 }
films = { vocabulary = "films.txt", oov_buckets = 2, dim = 5 }
[features]
user = { table = "users", column = "user id" }
films = { table = "films", separator = "|" }
"""
HEADER = "request,user id,films,age,rating"
SERVE = """
import json, sys
sys.modules["tpuinput"] = None
import tensorflow as tf
found = []
for folder, signature, columns in json.load(sys.stdin):
    function = tf.saved_model.load(folder + "/saved_model").signatures[signature]
    scores = function(**{name: tf.constant(cells) for name, cells in columns.items()})
    found.append({name: score.numpy().tolist() for name, score in scores.items()})
print(json.dumps(found))
"""


def write_rows(path, count, films, label=True):
    random = np.random.default_rng(count)
    lines = [HEADER if label else HEADER.removesuffix(",rating")]
    for row in range(count):
        user, seen = random.integers(20), random.choice(films, random.integers(3))
        rating = f",{user % 3 + len(seen)}" if label else ""
        lines.append(f"r{row:03},{user},{'|'.join(seen)},{random.random():.2f}{rating}")
    path.write_text("\n".join(lines) + "\n")
    return path


def columns_of(text):
    header, *rows = csv.reader(io.StringIO(text))
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def scores_of(text):
    return np.float32(columns_of(text)["score"])


def served(*requests):
    text = json.dumps(requests, default=str)
    done = subprocess.run([sys.executable, "-c", SERVE], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def scalars_in(folder):
    found = {}
    for record in tf.data.TFRecordDataset(tf.io.gfile.glob(f"{folder}/tensorboard/*")):
        event = event_pb2.Event.FromString(record.numpy())
        for value in event.summary.value:
            found.setdefault(value.tag, {})[event.step] = value.simple_value
    return found


class Run:
    """A model trained from SparseCore buffers, and so in another layout than it is served in."""

    def __init__(self, train, folder, framework):
        self.folder, self.config, self.framework = folder, folder / "job.toml", framework
        self.model_dir, self._train = folder / "run", train
        self.config.write_text(CONFIG)
        self.rows = write_rows(folder / "rows.csv", 101, list("ABCDEFG"))
        self.new = write_rows(folder / "new.csv", 37, list("ABXYZ"), label=False)
        tpuinput.build_vocabularies(self.config, self.rows)
        flags = "--rehearse", "--epochs=2", "--hidden_units=6", "--steps_per_call=3"
        self.metrics = self(self.rows, *flags)

    def __call__(self, *arguments, config=None):
        own = f"--framework={self.framework}", f"--model_dir={self.model_dir}"
        return self._train(config or self.config, *own, *arguments)


@pytest.fixture(scope="module", params=["tensorflow", "jax"])
def run(request, train, tmp_path_factory):
    return Run(train, tmp_path_factory.mktemp("serving"), request.param)


@pytest.fixture(scope="module")
def exported(run):
    scores = run(f"--predict={run.new}", f"--export={run.folder}/export")
    return run.folder / "export", scores


def test_scores_give_the_metrics_and_come_in_order(run, tmp_path):
    run(f"--predict={run.rows}", f"--predict={run.new}", f"--predictions={tmp_path}/s.parquet")
    table, rows = parquet.read_table(tmp_path / "s.parquet"), columns_of(run.rows.read_text())
    assert table.schema == pa.schema({"request": pa.string(), "score": pa.float32()})
    assert table["request"].to_pylist() == rows["request"] + rows["request"][:37]
    errors = table["score"].to_numpy()[:101] - np.float32(rows["rating"])
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(run.metrics["rmse"], rel=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["s.parquet"]


def test_the_export_alone_gives_the_scores(run, exported):
    folder, text = exported
    about, rows = json.loads((folder / "export.json").read_text()), columns_of(run.new.read_text())
    sample = ROOT / f"tests/released/export_{run.framework}_v2.json"
    assert about == json.loads(sample.read_text())
    ids = tpuinput.parse(folder / about["config"])(rows)["features"]
    assert ids == tpuinput.parse(run.config)(rows)["features"]
    users, films = (np.load(folder / about["tables"][name]["rows"]) for name in ("users", "films"))
    words = (folder / about["tables"]["films"]["vocabulary"]).read_text().split()
    assert (users.shape, films.shape, sorted(words)) == ((20, 3), (9, 5), list("ABCDEFG"))
    if run.framework == "tensorflow":
        with pytest.raises(tpuinput.SpecError, match=r"Use tf\.saved_model\.load"):
            load_model(folder)
        cells = {name: rows[column] for column, name in about["inputs"].items()}
        lists = {"user_id": [[user] for user in rows["user id"]], "age": rows["age"]}
        lists["films"] = [[*cell.split("|"), "", ""][:3] for cell in rows["films"]]
        one = {name: column[:1] for name, column in cells.items()}
        requests = ("serving_default", cells), ("lists", lists), ("serving_default", one)
        for found in served(*((folder, *request) for request in requests)):
            expected = scores_of(text)[: len(found["score"])]
            np.testing.assert_allclose(found["score"], expected, atol=1e-5)
        return
    lookup = tf.keras.layers.StringLookup(vocabulary=words, num_oov_indices=2)
    seen = [
        films[lookup(cell.split("|"))].mean(0) if cell else np.zeros(5) for cell in rows["films"]
    ]
    x = np.column_stack([seen, users[np.int64(rows["user id"])], np.float32(rows["age"])])
    tower = np.load(folder / about["tower"])

    def dense(index, values):
        return values @ tower[f"Dense_{index}/kernel"] + tower[f"Dense_{index}/bias"]

    hidden = dense(1, x * dense(0, x) + x)
    expected = dense(2, hidden / (1 + np.exp(-hidden)))[:, 0]
    np.testing.assert_allclose(scores_of(text), expected, atol=1e-5)
    np.testing.assert_allclose(load_model(folder)(rows), expected, atol=1e-5)


def test_tensorboard_gets_the_loss_the_metrics_and_the_input(run):
    found = scalars_in(run.model_dir)
    assert sorted(found["train/loss"]) == [3, 6, 7, 10, 13, 14]
    assert sorted(found["eval/rmse"]) == [7, 14]
    assert found["eval/rmse"][14] == pytest.approx(run.metrics["rmse"])
    assert 0 < max(found["input/share_waited"].values()) < 1
    assert all(rate > 0 for rate in found["input/rows_per_second"].values())
    uses = [use for tag in found if tag.startswith("limits/") for use in found[tag].values()]
    assert uses and all(0 < use <= 1 for use in uses)


def state_of(run, folder):
    """Returns the films' rows and their accumulators, from a checkpoint made without packing."""
    if run.framework == "tensorflow":
        found = [own for key, own in sorted(weights_in(folder).items()) if "films" in key]
        return found[0], next(own for own in found[1:] if own.max() > 1.01e-4)
    import orbax.checkpoint as ocp

    from tpuinput.jax import Restore

    newest = max(folder.glob("jax-*"), key=lambda path: int(path.name[4:]))
    features = tpuinput.load_config(folder.parent / "job.toml").features
    plan = tpuinput.Plan(features, tpuinput.Topology(1, 1), global_batch_size=1)
    tables = {spec.table.name: spec.table for spec in features.values()}
    zeros = {name: np.zeros((one.vocabulary_size, one.dim), "f") for name, one in tables.items()}
    tree = {name: {"table": one, "slot": {"accumulator": one}} for name, one in zeros.items()}
    args = ocp.args.Composite(state=Restore({"tables": tree}, plan, partial_restore=True))
    state = ocp.Checkpointer(ocp.CompositeCheckpointHandler()).restore(newest, args).state
    return state["tables"]["films"]["table"], state["tables"]["films"]["slot"]["accumulator"]


@pytest.mark.usefixtures("no_trace")
def test_a_warm_start_keeps_old_rows_and_their_state_in_a_grown_table(run, exported, tmp_path):
    config = Path(shutil.copy(run.config, tmp_path))
    shutil.copy(run.folder / "films.txt", tmp_path)
    later = write_rows(tmp_path / "later.csv", 40, list("XYZ"))
    tpuinput.build_vocabularies(config, later, extend=True)
    with pytest.raises(tpuinput.SpecError, match="first train on the data that made the table"):
        run(later, "--eval_only", config=config)
    warm = f"--warm_start={run.model_dir}"
    flags = warm, f"--model_dir={tmp_path}/warm", "--epochs=1"
    metrics = run(later, *flags, config=config)
    assert metrics["step"] == 3
    rows, accumulators = state_of(run, tmp_path / "warm")
    assert len(rows) == 12
    np.testing.assert_array_equal(rows[:9], np.load(exported[0] / "tables/films.npy"))
    assert (accumulators[2:9].max(axis=1) > 1.01e-4).all()  # No row of this run has those films.
    assert len({tuple(row) for row in rows[9:]}) == 3

    # With steps too small to change it, the model is still the old one.
    still = f"--model_dir={tmp_path}/still", "--learning_rate=1e-12", "--rehearse"
    found = run(run.rows, *flags, *still, config=config)
    assert found["rmse"] == pytest.approx(run.metrics["rmse"], rel=1e-4)

    tpuinput.build_vocabularies(config, [later, run.rows], overwrite=True)
    with pytest.raises(tpuinput.SpecError, match="vocabulary --extend"):
        run(later, warm, f"--model_dir={tmp_path}/other", config=config)
    with pytest.raises(tpuinput.SpecError, match="vocabularies that it was trained with"):
        run(f"--predict={later}", config=config)


@pytest.mark.usefixtures("no_trace")
def test_a_resumed_run_takes_the_new_learning_rate(run, tmp_path):
    folder = shutil.copytree(run.model_dir, tmp_path / "run")
    flags = f"--model_dir={folder}", "--epochs=3", "--learning_rate=1e-12", "--rehearse"
    found = run(run.rows, *flags)
    assert (found["step"], found["rmse"]) == (21, pytest.approx(run.metrics["rmse"], rel=1e-4))


def test_a_bad_row_late_in_the_file_leaves_the_old_predictions(run, tmp_path):
    rows = write_rows(tmp_path / "rows.csv", 9000, list("AB"), label=False)
    rows.write_text(rows.read_text() + "r,99,A,1\n")
    (scores := tmp_path / "scores.csv").write_text("old")
    with pytest.raises(tpuinput.BatchError, match="line 9002"):
        run(f"--predict={rows}", f"--predictions={scores}", "--global_batch_size=2048")
    assert (scores.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)
    with pytest.raises(tpuinput.SpecError, match="is an input"):
        run(f"--predict={rows}", f"--predictions={rows}")
    with pytest.raises(tpuinput.SpecError, match="exists"):
        run(f"--export={tmp_path}")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--predict=a.csv"], "Give the --model_dir"),
        (["r.csv", "--predict=a.csv"], "name a file with --predictions"),
        (["r.csv", "--predictions=a.csv"], "scores of --predict"),
        (["--model_dir=m", "--predict=a.csv", "--predictions=a.txt"], "must end in"),
        (["--model_dir=m", "--export=e", "--holdout=0.1"], "needs data files"),
        (["r.csv", "--export=e", "--strategy=tpu"], "run on one machine"),
        (["r.csv", "--trained_on=raw"], "is for --holdout"),
    ],
)
def test_wrong_calls(capsys, flags, words):
    assert main(["train", "job.toml", *flags]) == 2
    assert words in capsys.readouterr().err


def test_the_script_writes_scores_to_standard_output(run, exported):
    flags = f"--framework={run.framework}", f"--model_dir={run.model_dir}", f"--predict={run.new}"
    done = script("train.py", run.config, *flags)
    assert (done.returncode, done.stdout) == (0, exported[1])


@pytest.mark.large
def test_a_saved_model_gives_the_scores_of_raw_movielens_and_criteo(train, data_dir, tmp_path):
    ratings = (data_dir / "movielens/ratings.csv").read_text().splitlines()
    (tmp_path / "ratings.csv").write_text("\n".join(ratings[:5000]))
    unseen = "\n".join(line.rsplit(",", 2)[0] for line in ratings[:1] + ratings[4900::500])
    (tmp_path / "unseen.csv").write_text(unseen)
    films = shutil.copy(ROOT / "configs/movielens_vocabulary.toml", tmp_path)
    tpuinput.build_vocabularies(films, tmp_path / "ratings.csv")
    tpuinput.prepare(films, tmp_path / "ratings.csv", tmp_path / "ready")
    flags = f"--model_dir={tmp_path}/run", "--epochs=1", f"--export={tmp_path}/films"
    train(tmp_path / "ready/config.toml", tmp_path / "ready/data", *flags)
    of_films = train(films, flags[0], f"--predict={tmp_path}/unseen.csv")

    text = (ROOT / "configs/criteo.toml").read_text()
    (criteo := tmp_path / "criteo.toml").write_text(
        re.sub(r"[\d_]+, dim = 128", "97, dim = 2", text)
    )
    lines = [line.split("\t")[1:] for line in (data_dir / "criteo.tsv").read_text().splitlines()]
    (tmp_path / "clicks.tsv").write_text("\n".join(map("\t".join, lines)))
    flags = f"--predict={tmp_path}/clicks.tsv", f"--predict={data_dir}/criteo.tsv", "--epochs=1"
    flags += f"--predictions={tmp_path}/clicks.csv", f"--export={tmp_path}/clicks"
    train(criteo, data_dir / "criteo.tsv", "--global_batch_size=64", *flags)
    without_label, with_label = scores_of((tmp_path / "clicks.csv").read_text()).reshape(2, -1)
    np.testing.assert_array_equal(without_label, with_label)

    names = tpuinput.load_config(criteo).data.columns[1:]
    cells = {name: [line[at] for line in lines] for at, name in enumerate(names)}
    found = served(
        (tmp_path / "films", "serving_default", columns_of(unseen)),
        (tmp_path / "clicks", "serving_default", cells),
    )
    np.testing.assert_allclose(found[0]["score"], scores_of(of_films), atol=1e-5)
    np.testing.assert_allclose(found[1]["score"], with_label, atol=1e-5)
    assert 0 < with_label.min() < with_label.max() < 1
