"""Profiles each public data file, and holds the counts to a plain Python parse."""

import csv
import struct

import farmhash
import pytest
from pyarrow import parquet

from tests.samples import CONFIGS, written
from tpuinput import load_config

CRITEO_IDS = [f"C{i}" for i in range(1, 27)]


def config_for(folder, data, features):
    lines = ['global_batch_size = 64\ntpu = "v5p-8"', "[data]", data]
    lines += ["[tables.t]\nvocabulary_size = 200000\ndim = 8", "[features]"]
    lines += [f'"{name}" = {{ table = "t"{keys} }}' for name, keys in features.items()]
    return written(folder, "\n".join(lines), "config.toml")


def assert_counts(cli, config, path, columns):
    run = cli("profile", config, path, "--json")
    assert run.code == 0, run.err
    assert run.json["features"].keys() == columns.keys()
    for name, rows in columns.items():
        ids = [one for row in rows for one in row]
        found = [
            run.json["features"][name][key] for key in ("ids", "empty_rows", "min_id", "max_id")
        ]
        assert [run.json["rows"], *found] == [
            len(rows),
            len(ids),
            rows.count([]),
            min(ids),
            max(ids),
        ]
    entries = sum(stack["entries"] for stack in run.json["stacks"].values())
    assert entries == sum(len(set(row)) for rows in columns.values() for row in rows)


def lines_of(path, delimiter=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=delimiter))


@pytest.mark.parametrize("config", ["criteo.toml", "criteo_small.toml"])
@pytest.mark.parametrize(
    ("name", "delimiter", "skip"), [("criteo.tsv", "\t", 0), ("criteo_header.csv", ",", 1)]
)
def test_criteo_text(cli, data_dir, config, name, delimiter, skip):
    rows, features = (
        lines_of(data_dir / name, delimiter)[skip:],
        load_config(CONFIGS / config).features,
    )
    columns = {
        key: [
            [int(row[i], 16) % features[key].table.vocabulary_size] if row[i] else []
            for row in rows
        ]
        for i, key in enumerate(CRITEO_IDS, 14)
    }
    assert_counts(cli, CONFIGS / config, data_dir / name, columns)


def test_criteo_records(cli, data_dir, tmp_path):
    from tensorflow.core.example.example_pb2 import Example

    rest, examples = (data_dir / "criteo.tfrecord").read_bytes(), []
    while rest:
        (size,) = struct.unpack_from("<Q", rest)
        examples.append(Example.FromString(rest[12 : 12 + size]).features.feature)
        rest = rest[16 + size :]
    columns = {key: [list(one[key].int64_list.value) for one in examples] for key in CRITEO_IDS}
    config = config_for(tmp_path, 'label = "label"\ndense = ["I1"]', dict.fromkeys(CRITEO_IDS, ""))
    assert_counts(cli, config, data_dir / "criteo.tfrecord", columns)


def test_movielens_ratings(cli, data_dir):
    path = data_dir / "movielens" / "ratings.csv"
    rows = lines_of(path)[1:]
    columns = {
        "user": [[int(row[0])] for row in rows],
        "movie": [[farmhash.fingerprint64(row[1]) % 65536] for row in rows],
    }
    assert_counts(cli, CONFIGS / "movielens.toml", path, columns)


def test_movielens_movies(cli, data_dir, tmp_path):
    path, hashed = data_dir / "movielens" / "movies.csv", ', parse = "hash"'
    rows = lines_of(path)[1:]
    columns = {
        "movieId": [[int(row[0])] for row in rows],
        "title": [[farmhash.fingerprint64(row[1]) % 200000] for row in rows],
        "genres": [[farmhash.fingerprint64(g) % 200000 for g in row[2].split("|")] for row in rows],
    }
    features = {"movieId": "", "title": hashed, "genres": hashed + ', separator = "|"'}
    assert_counts(cli, config_for(tmp_path, "", features), path, columns)


def test_clicks(cli, data_dir, tmp_path):
    table = parquet.read_table(data_dir / "clicks.parquet").to_pydict()
    columns = {name: table[name] for name in ("item_id/list", "category/list")}
    columns |= {name: [[int(one)] for one in table[name]] for name in ("user_country", "day_idx")}
    features = dict.fromkeys(columns, "") | {"item_id/list": ', weights = "timestamp/hour/list"'}
    config = config_for(tmp_path, 'dense = ["user_age"]', features)
    assert_counts(cli, config, data_dir / "clicks.parquet", columns)


def test_amazon(cli, data_dir, tmp_path):
    path, names = data_dir / "amazon_histories.txt", ["items", "categories", "item", "category"]
    rows = lines_of(path, ";")
    columns = {
        name: [list(map(int, row[i].split())) for row in rows] for i, name in enumerate(names)
    }
    data = f'columns = {[*names, "label"]}\nlabel = "label"'
    config = config_for(tmp_path, data, dict.fromkeys(names, ', separator = " "'))
    assert_counts(cli, config, path, columns)
