"""Buckets and dense transforms, against Keras's Discretization and Normalization."""

import keras
import numpy as np
import pyarrow as pa
import pytest

import tpuinput
from tests import tf_devices  # noqa: F401
from tests.parse.derived.tables import WRITERS, read_all, saved
from tests.samples import config_of


def with_gaps(random, values):
    return pa.array(values, mask=random.random(len(values)) < 0.2)


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("seed", range(4))
def test_buckets_are_those_of_keras(tmp_path, format, seed):
    random = np.random.default_rng(seed)
    boundaries = np.unique(random.normal(size=random.integers(1, 70)).round(2)).tolist()
    values = [*boundaries, *random.normal(size=200).round(2), -1e30, 1e30, -0.0]
    table = pa.table({"x": with_gaps(random, values), "row": range(len(values))})
    config = config_of(
        tmp_path, f'tables.t.dim = 4\nfeatures.x = {{ table = "t", boundaries = {boundaries} }}'
    )
    expected = keras.layers.Discretization(boundaries)(np.float32(values)).numpy().tolist()
    rows = [[one] * cell.is_valid for one, cell in zip(expected, table["x"], strict=True)]
    assert read_all(config, saved(table, tmp_path, format))["x"] == rows
    assert config.features["x"].table.vocabulary_size == len(boundaries) + 1


def test_the_largest_integer_boundary_is_exact_and_a_float_may_be_larger(tmp_path):
    feature = f'features.x = {{ table = "t", boundaries = [{2**24}, 1700000000.0] }}'
    parse = tpuinput.parse(config_of(tmp_path, f"tables.t.dim = 4\n{feature}"))
    values = [2**24 - 1, 2**24, 1_699_999_000, 1_700_000_000]
    assert parse({"x": values})["features"]["x"].tolist() == [[0], [1], [1], [2]]


def test_each_number_of_a_list_has_a_bucket_and_keeps_its_weight(tmp_path):
    config = config_of(
        tmp_path,
        'data.missing = ["-1"]\ntables.t.dim = 4\n'
        'features.x = { table = "t", boundaries = [0, 10], separator = "|", weights = "w" }',
    )
    cells = {"x": ["5|nan|10", [-3.0, -1.0], "", "[0, 99]"], "w": ["1|2|3", "4|5", "", "6|7"]}
    rows = tpuinput.parse(config)(cells)["features"]["x"]
    assert rows.tolist() == [[1, 2], [0], [], [1, 2]]
    assert rows.weights.tolist() == [1, 3, 4, 6, 7]


def test_a_word_in_a_column_of_buckets_is_refused_with_its_line(tmp_path):
    config = config_of(tmp_path, 'tables.t.dim = 4\nfeatures.x = { table = "t", boundaries = [1] }')
    (tmp_path / "rows.csv").write_text("x,y\n1,1\n12 kg,1\n")
    with pytest.raises(tpuinput.BatchError, match=r"line 3.*'12 kg' is not a number"):
        read_all(config, tmp_path / "rows.csv")


SCALED = """
tables.t = { vocabulary_size = 1000, dim = 4 }
features.row.table = "t"
[data]
dense = ["price", "clicks", "image", "plain"]
dense_transform = { price = "standard", clicks = "log1p", image = "standard" }
statistics = "statistics.json"
"""


@pytest.mark.parametrize("format", ["jsonl", "parquet", "tfrecord"])
@pytest.mark.parametrize("seed", range(3))
def test_each_dense_column_has_its_transform(tmp_path, format, seed, small_blocks):
    random = np.random.default_rng(seed)
    price = np.float32(random.normal(10.0 ** random.integers(4), 30, 100))
    image = np.float32(random.normal([0, 5, -70], [1, 0.1, 20], (100, 3)))
    clicks = random.integers(-50, 1000, 100)
    columns = {"price": with_gaps(random, price), "clicks": clicks, "image": image.tolist()}
    path = saved(pa.table(columns | {"plain": price, "row": range(100)}), tmp_path, format)
    (tmp_path / "job.toml").write_text(SCALED)
    tpuinput.build_statistics(tmp_path / "job.toml", path)

    def normalized(values, known):
        layer = keras.layers.Normalization()
        layer.adapt(values[known])
        return np.where(known[:, None], layer(values), 0)

    has_price = columns["price"].is_valid().to_numpy(False)
    expected = [
        normalized(price[:, None], has_price),
        np.sign(clicks) * np.log1p(np.abs(clicks)),
        normalized(image, np.ones(100, bool)),
        price,
    ]
    found = read_all(tmp_path / "job.toml", path)["dense"]
    np.testing.assert_allclose(found, np.column_stack(expected), rtol=1e-4, atol=1e-4)
    request = {"price": [None], "clicks": [None], "image": [None], "plain": [2], "row": [0]}
    assert tpuinput.parse(tmp_path / "job.toml")(request)["dense"].tolist() == [[0] * 5 + [2]]


def test_a_constant_column_is_only_centred(tmp_path):
    (path := tmp_path / "job.toml").write_text(
        'data = { dense = ["x"], dense_transform = "standard", statistics = "s.json" }\n'
        'tables.t.dim = 4\nfeatures.x = { table = "t", boundaries = [1] }'
    )
    tpuinput.build_statistics(path, pa.table({"x": [0.1] * 1000}))
    dense = tpuinput.parse(path)({"x": [0.1, 2.1]})["dense"]
    np.testing.assert_allclose(dense, [[0], [2]], atol=1e-6)
