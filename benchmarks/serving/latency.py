"""Times one request to `tpuinput.jax.load_model`, beside the SavedModel of the same config.

    benchmarks/run serving FOLDER [--rows 1,100,1000] [--requests 1000] [--nopeer]

FOLDER has ratings.csv and movies.csv of MovieLens. Each model is the built-in one, trained for an
epoch. A request is a dict of lists of text, with rows drawn at random, and a time runs from that
dict to the scores in NumPy. Each side's scores are first compared with those of its --predict.
"""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

import tpuinput
import tpuinput.jax

_ROWS = flags.DEFINE_list("rows", ["1", "100", "1000"], "The sizes of a request.")
_REQUESTS = flags.DEFINE_integer("requests", 1000, "Those of each size.", lower_bound=1)
_PEER = flags.DEFINE_bool("peer", True, "Whether to train and time the SavedModel too.")
_JOBS = flags.DEFINE_list("jobs", ["plain", "joined"], "The configs to time.")

HERE = Path(__file__).parent
CONFIGS = {"plain": HERE.parent.parent / "configs/movielens.toml", "joined": HERE / "joined.toml"}


def exported(config, ratings, framework):
    """Returns the export's folder, and the scores of all the ratings."""
    folder = config.with_name(f"{config.stem}_{framework}")
    command = [sys.executable, "-m", "tpuinput", "train", config, ratings, "--epochs=1"]
    command += [f"--framework={framework}", f"--export={folder}"]
    command += [f"--predict={ratings}", f"--predictions={folder}.csv"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return folder, np.loadtxt(f"{folder}.csv", skiprows=1)


def saved_model(folder):
    import tensorflow as tf

    serve = tf.saved_model.load(str(folder / "saved_model")).signatures["serving_default"]
    return lambda request: serve(**{k: tf.constant(request[k]) for k in request})["score"].numpy()


def milliseconds(function, request):
    start = time.perf_counter()
    function(request)
    return 1000 * (time.perf_counter() - start)


def show(name, config, ratings):
    folder, scores = exported(config, ratings, "jax")
    start = time.perf_counter()
    model = tpuinput.jax.load_model(folder)
    seconds = time.perf_counter() - start
    with ratings.open() as file:
        cells = {column[0]: column[1:] for column in zip(*csv.reader(file), strict=True)}
    whole = {column: list(cells[column]) for column in model.columns}
    np.testing.assert_allclose(model(whole), scores, atol=1e-4)
    sides = [model, tpuinput.parse(folder / "config.toml")]
    if _PEER.value:
        folder, scores = exported(config, ratings, "tensorflow")
        sides.append(saved_model(folder))
        np.testing.assert_allclose(sides[-1](whole), scores, atol=1e-4)
    random = np.random.default_rng(0)
    for rows in map(int, _ROWS.value):
        picks = random.integers(len(scores), size=(_REQUESTS.value, rows))
        requests = [{k: [whole[k][at] for at in one] for k in whole} for one in picks]
        # One side at a time, since a framework's threads go on spinning after its call.
        times = [[milliseconds(side, request) for request in requests] for side in sides]
        (ours, *others), slow = np.median(times, axis=1), np.percentile(times[0], 99)
        figures = " | ".join(f"{one:.2f}" for one in (ours, slow, *others))
        print(f"| {name} | {seconds:.1f} | {rows:,} | {figures} |", flush=True)


def main(arguments):
    if len(arguments) != 2 or not CONFIGS.keys() >= set(_JOBS.value):
        raise app.UsageError(f"Give MovieLens's folder. The jobs are {', '.join(CONFIGS)}.")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    jax.config.update("jax_platforms", "cpu")
    titles = ["Loading, s", "Rows", "`load_model`, ms", "Its 99th percentile", "`parse` alone, ms"]
    titles += ["SavedModel, ms"] * _PEER.value
    print(f"| Config | {' | '.join(titles)} |\n|---|{'--:|' * len(titles)}")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(Path(arguments[1], "movies.csv"), folder)
        for name in _JOBS.value:
            config = Path(shutil.copy(CONFIGS[name], folder))
            show(name, config, Path(arguments[1], "ratings.csv"))


if __name__ == "__main__":
    app.run(main)
