"""A `padding_id` that real values can get is refused, whichever way they become ids."""

import pyarrow as pa
import pytest

import tpuinput
from tests.samples import config_of, written
from tpuinput import SpecError

START = """
global_batch_size = 16
tpu = "v5p-8"
tables.t = { vocabulary_size = 50, dim = 8 }
tables.words = { vocabulary = "words.txt", dim = 8 }
"""
HASHED = 'table = "t", parse = "hash"'
HISTORY = 'data.time = "at"\nhistories.seen = { by = "user", length = 3 }'
BOTH = f'{HASHED}, padding = "<pad>", padding_id = 0'


def load(folder, keys, more=""):
    written(folder, "plum\nfig\n", "words.txt")
    return config_of(folder, f"{START}{more}\nfeatures.x = {{ {keys} }}")


@pytest.mark.parametrize(
    ("keys", "more"),
    [
        (HASHED, ""),
        (HASHED, "data.rules_version = 1"),
        (f'{HASHED}, padding = "<pad>"', ""),
        (f"{HASHED}, keep_padding_id = false", ""),
        ('table = "words"', ""),
        ('table = "words", padding = "<pad>"', ""),
        (f'{HASHED}, column = "seen.x", sequence = true', HISTORY),
        (f'{HASHED}, column = "seen.x", padding = "<pad>"', HISTORY),
        (f'{HASHED}, column = "side.x"', 'joins.side = { files = "side.csv", key = "k" }'),
        ('table = "t", boundaries = [1]', ""),
        ('table = "t", quantiles = 4', ""),
        ('table = "t", time_part = "hour"', ""),
        ('table = "t", cross = ["a", "b"]', 'features.a.table = "t"\nfeatures.b.table = "t"'),
    ],
)
def test_it_is_refused(tmp_path, keys, more):
    with pytest.raises(SpecError, match=r"features.x.*padding_id"):
        load(tmp_path, f"{keys}, padding_id = 0", more)


def test_a_trained_model_can_keep_it_beside_a_padding_word(tmp_path):
    config = load(tmp_path, f"{BOTH}, keep_padding_id = true")
    assert (config.features["x"].padding_id, config.sources["x"].padding) == (0, "<pad>")


def test_an_export_that_has_it_still_opens(tmp_path):
    written(tmp_path, "{}", "export.json")
    assert load(tmp_path, BOTH).features["x"].padding_id == 0


@pytest.mark.parametrize("keys", [HASHED, 'table = "t", boundaries = [1]'])
def test_it_cannot_be_added_to_a_prepared_config(tmp_path, keys):
    tpuinput.prepare(load(tmp_path, keys), pa.table({"x": [0, 5]}), tmp_path / "out")
    path = tmp_path / "out/config.toml"
    text = path.read_text().replace("padding_id = -1\n", "")
    path.write_text(text.replace("[features.x]\n", "[features.x]\npadding_id = 0\n"))
    with pytest.raises(SpecError, match="padding_id = 0 would silently remove real values"):
        tpuinput.load_config(path)
