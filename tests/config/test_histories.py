"""`[histories]`: what it makes of a feature, and what it refuses."""

import pickle

import pytest

from tpuinput import FeatureSpec, SpecError, TableSpec, load_config, to_ids

ITEMS = TableSpec("items", 50, 8)
PARTS = {
    "data": 'time = "at"',
    "histories": 'seen = { by = "user", length = 5 }',
    "tables": "items = { vocabulary_size = 50, dim = 8 }",
    "features": 'past = { table = "items", column = "seen.item", sequence = true }',
}


def loaded(folder, **changes):
    text = "".join(f"[{name}]\n{lines}\n" for name, lines in (PARTS | changes).items())
    (folder / "job.toml").write_text(text)
    return load_config(folder / "job.toml")


def feature(keys):
    return {"features": f'past = {{ table = "items", {keys} }}\nnow.table = "items"'}


@pytest.mark.parametrize(
    ("keys", "spec"),
    [
        ("sequence = true", FeatureSpec(ITEMS, max_length=5, sequence=True)),
        ("sequence = true, max_length = 5", FeatureSpec(ITEMS, max_length=5, sequence=True)),
        ("padding_id = 0", FeatureSpec(ITEMS)),
        ("max_length = 2", FeatureSpec(ITEMS, max_length=2, truncate="keep_last")),
    ],
)
def test_the_spec_describes_a_whole_history_of_clean_ids(tmp_path, keys, spec):
    config = loaded(tmp_path, **feature(f'column = "seen.item", {keys}'))
    assert config.features["past"] == spec
    assert pickle.loads(pickle.dumps(config)) == config
    assert hash(config) == hash(load_config(tmp_path / "job.toml"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"histories": "seen = { length = 5 }"}, r'\[histories.seen\]: by is missing'),
        ({"histories": 'seen = { by = "user" }'}, "length is missing"),
        ({"histories": 'seen = { by = "user", length = 0 }'}, "length"),
        ({"histories": 'seen = { by = "user", length = 65537 }'}, "length.*65,?536"),
        ({"histories": 'seen = { by = "user", lenght = 5 }'}, 'Did you mean "length"'),
        ({"histories": 'seen = { by = "u", length = 5, where = "buy" }'}, "where: .*section"),
        ({"histories": 'seen = { by = "u", length = 5, where.kind = [] }'}, "values that count"),
        ({"histories": '"a.b" = { by = "u", length = 5 }'}, "only letters"),
        ({"histories": 'seen = { by = "seen.item", length = 5 }'}, 'value, use "item"'),
        ({"data": ""}, 'needs each event\'s time.*time = "timestamp"'),
        ({"data": 'time = "at"\nsequences = ["rating"]'}, 'Did you mean "seen.rating"'),
        ({"data": 'time = "at"\ndense = ["seen.rating"]'}, "only a feature or sequences"),
        ({"data": 'time = "at"\nsplit_by = ["item"]'}, 'held-out events.*Split by "user"'),
        ({"data": 'time = "at"\nsequence_types.x = "int64"'}, "not under sequences"),
        ({"joins": 'seen = { files = "a.csv", key = "k" }'}, "Rename one"),
        (feature('column = "seen.item", sequence = true, max_length = 3'), "another history"),
        (feature('column = "seen.tags", sequence = true, separator = "|"'), "pool them"),
        (feature('column = "seen.item", weights = "rating"'), "do not line up"),
        (feature('column = ["seen.item", "item"]'), "do not line up"),
        (feature('column = "user", separator = "|"'), r'write "user\[0\]"'),
        (
            {"features": PARTS["features"] + '\nnow.table = "items"\n'
             'both = { table = "items", cross = ["past", "now"], sequence = true }'},
            r"\[features.both\]: .*Leave sequence out",
        ),
    ],
)  # fmt: skip
def test_refusals(tmp_path, changes, message):
    with pytest.raises(SpecError, match=message):
        loaded(tmp_path, **changes)


@pytest.mark.parametrize(("given", "kept"), [(-1, [0, 3]), (0, [0, 3, 0])])
def test_only_a_padding_id_outside_the_table_pads_a_served_history(tmp_path, given, kept):
    keys = feature(f'column = "seen.item", sequence = true, padding_id = {given}')
    assert to_ids(loaded(tmp_path, **keys).features["past"], [[0, 3, given]]).tolist() == [kept]
