"""The keys of derived features and joins."""

import pickle

import pytest

import tpuinput
from tests.samples import config_of

START = """
tables.t = { vocabulary_size = 10, dim = 4 }
tables.words = { vocabulary = "words.txt", dim = 4 }
features.a.table = "t"
features.b = { table = "t", separator = "|" }
"""
JOIN = 'joins.j = { files = "j.csv", key = "a" }\n'


def feature(keys):
    return f'features.x = {{ table = "t", {keys} }}\n'


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (feature("boundaries = []"), "must be a list of numbers"),
        (feature('boundaries = ["1"]'), "must be a list of numbers"),
        (feature("boundaries = [2, 1]"), "2 and 1 do not"),
        (feature("boundaries = [1700000000, 1700000001]"), "one number in float32"),
        (feature("boundaries = [16777217]"), "wrong bucket.*16777217.0"),
        (feature("boundaries = [1700000000]"), "wrong bucket"),  # 1699999999 rounds up to it.
        (feature("boundaries = [-16777216]"), "wrong bucket"),
        (feature("boundaries = [0, inf]"), "finite"),
        (feature("boundaries = [nan]"), "finite"),
        (feature(f"boundaries = {list(range(10))}"), "vocabulary_size to 11"),
        (feature("boundaries = [1], quantiles = 2"), "quantiles does not go with boundaries"),
        (feature("boundaries = [1], padding_id = -1"), "under missing"),
        (feature('boundaries = [1], parse = "hash"'), "parse does not go"),
        (feature("quantiles = 1"), "quantiles must"),
        (feature("quantiles = 4"), 'Add statistics = "statistics.json"'),
        (feature('quantiles = 4, column = ["a", "c"]'), "one column"),
        (feature('time_part = "minute"'), "weekday"),
        (feature('time_part = "hour"'), "vocabulary_size to 24"),
        (feature('time_part = "weekday", time_unit = "days"'), "time_unit"),
        (feature('time_unit = "s"'), "with time_part"),
        (feature('cross = "a"'), "2 to 16 features"),
        (feature('cross = ["a", "c"]'), 'no feature "c"'),
        (feature('cross = ["a", "x"]'), "a cross itself"),
        (feature('cross = ["a", "b"], column = "a"'), "column does not go with cross"),
        ('features.x = { table = "words", cross = ["a", "b"] }', "vocabulary"),
        ('data = { dense = ["a"], dense_transform = { c = "log1p" } }', "not under dense"),
        ('data = { dense = ["a"], dense_transform = { a = "log" } }', "log1p"),
        ('data = { dense = ["a"], dense_transform = "standard" }', "needs statistics"),
        ('joins.j.files = "j.csv"', "key is missing"),
        ('joins.j = { file = "j.csv", key = "a" }', '"files"'),
        (JOIN.replace('"a"', '"b"'), "has a separator"),
        (JOIN + 'joins.k = { files = "k.csv", key = "j.k" }', "Merge the two"),
        (JOIN + 'data.split_by = ["j.x"]', 'Split by its key, "a"'),
        (JOIN.replace(" }", ', columns = ["a"] }') + feature('column = "j.y"'), 'has no "y"'),
    ],
)
def test_a_wrong_key_is_refused(tmp_path, lines, message):
    (tmp_path / "words.txt").write_text("word\n")
    with pytest.raises(tpuinput.SpecError, match=message):
        config_of(tmp_path, START + lines)


def test_a_config_loads_without_its_side_table_and_stays_plain_data(tmp_path):
    (tmp_path / "words.txt").write_text("word\n")
    text = START + JOIN + feature('column = "j.y"') + 'data.dense = ["a"]\n'
    config = config_of(tmp_path, text + 'data.dense_transform.a = "log1p"')
    with pytest.raises(tpuinput.SpecError, match=r"joins.j.*j.csv"):
        tpuinput.parse(config)
    (tmp_path / "j.csv").write_text("a,y\n" + "".join(f"{n},1\n" for n in range(10**4)))
    size = len(pickle.dumps(config))
    assert tpuinput.parse(config)({"a": [3], "b": [""]})["features"]["x"].tolist() == [[1]]
    assert len(pickle.dumps(config)) < size + 50 and {pickle.loads(pickle.dumps(config))} == {
        config
    }


def test_a_cross_of_lists_needs_a_max_length_in_a_replicated_table(tmp_path):
    lines = "tables.c = { vocabulary_size = 5, dim = 4 }\n"
    lines += 'features.x = { table = "c", cross = ["a", "b"] }'
    (tmp_path / "words.txt").write_text("word\n")
    with pytest.raises(tpuinput.SpecError, match='"x" has rows of any length'):
        config_of(tmp_path, START + lines).plan("v5p-8", global_batch_size=16, replicate_below=6)
