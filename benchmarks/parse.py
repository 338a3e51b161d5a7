"""Times `tpuinput.parse` on a request of one row, beside `tpuinput.tf.parse` as a graph.

    python benchmarks/parse.py [--repeats 1000]

Each request is a dict of Python lists, and the two results are compared first.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

from absl import app, flags
from synthetic.criteo import write_criteo

import tpuinput

_REPEATS = flags.DEFINE_integer("repeats", 1000, "Calls of each side.", lower_bound=1)

CONFIGS = Path(__file__).parent.parent / "configs"


def requests(folder):
    yield "MovieLens", CONFIGS / "movielens.toml", {"userId": ["7"], "movieId": ["31"]}
    write_criteo(folder / "row.tsv", 1)
    criteo = tpuinput.load_config(CONFIGS / "criteo.toml")
    cells = (folder / "row.tsv").read_text().rstrip("\n").split("\t")
    row = dict(zip(criteo.data.columns, cells, strict=True))
    yield "Criteo", criteo, {name: [row[name]] for name in row if name != criteo.data.label}
    (folder / "words.txt").write_text("".join(f"word{n}\n" for n in range(100_000)))
    features = "".join(f'features.f{n}.table = "t"\n' for n in range(10))
    config = folder / "words.toml"
    config.write_text('tables.t = { vocabulary = "words.txt", dim = 8 }\n' + features)
    yield "Words, under a vocabulary", config, {f"f{n}": [f"word{n}"] for n in range(10)}
    yield "Lists of 20 such words", config, {f"f{n}": [[f"word{n}"] * 20] for n in range(10)}


def as_graph(config, request):
    import tensorflow as tf

    import tpuinput.tf

    def tensors(columns):
        return {name: tf.constant(cells) for name, cells in columns.items()}

    graph = tf.function(tpuinput.tf.parse(config).__call__).get_concrete_function(tensors(request))
    return lambda columns: graph(tensors(columns))


def milliseconds(parse, request):
    start = time.perf_counter()
    parse(request)
    return 1000 * (time.perf_counter() - start)


def main(_):
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    print("| Request | Columns | `tf.parse`, ms | `parse`, ms |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for name, config, request in requests(Path(folder)):
            sides = as_graph(config, request), tpuinput.parse(config)
            theirs, ours = (parse(request)["features"] for parse in sides)
            assert all(theirs[path].to_list() == ours[path].tolist() for path in ours)
            times = ([milliseconds(one, request) for _ in range(_REPEATS.value)] for one in sides)
            medians = " | ".join(f"{statistics.median(own):.2f}" for own in times)
            print(f"| {name} | {len(request)} | {medians} |")


if __name__ == "__main__":
    app.run(main)
