"""Reading through a vocabulary file, against Keras's `StringLookup`."""

import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuinput
from tests.analysis.offline.logs import one_table
from tests.samples import rows_of, written
from tpuinput import SpecError
from tpuinput._config import _words, vocabulary

WORDS = ["café", "a b", " a", "7", "007", "Drama", "drama", "日本", "a,b", "x" * 300]


@pytest.mark.parametrize("buckets", [1, 2, 7])
def test_equals_string_lookup(tmp_path, buckets):
    import keras

    from tests import tf_devices  # noqa: F401

    random = np.random.default_rng(buckets)
    known = [*WORDS, *(f"w{n}" for n in random.permutation(2000))]
    path = written(tmp_path, "\n".join(known) + "\n", "t.txt")
    values = [*WORDS, "cafe", "a", "DRAMA", *(f"w{n}" for n in random.integers(4000, size=3000))]
    parquet.write_table(pa.table({"x": values}), data := tmp_path / "a.parquet")
    config = tpuinput.load_config(
        one_table(tmp_path, f"oov_buckets = {buckets}", "[data]\nstrip_spaces=false")
    )
    peer = keras.layers.StringLookup(vocabulary=str(path), num_oov_indices=buckets)
    assert [row["x"][0] for row in rows_of(config, data, 512)] == peer(values).numpy().tolist()
    assert config.features["x"].table.vocabulary_size == peer.vocabulary_size()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["thé\ncafé", "thé\r\ncafé\r\n", "thé\ncafé\n\n"])
def test_a_file_as_editors_save_it(tmp_path, text, encoding):
    written(tmp_path, text.encode(encoding), "t.txt")
    rows = rows_of(one_table(tmp_path), written(tmp_path, "x\ncafé\nthé\ntea\n"))
    assert [row["x"] for row in rows] == [[2], [1], [0]]


@pytest.mark.parametrize(
    ("text", "table", "feature", "message"),
    [
        ("a\nb\na\n", "", "", "line 3: 'a' is also on line 1"),
        ("a\n\nb\n", "", "", "line 2 is empty"),
        (None, "", "", "`tpuinput vocabulary CONFIG FILE...` writes it"),
        ("a\nb\n", "vocabulary_size = 2", "", "needs 3 rows"),
        ("a\n", "", 'parse = "hash"', "hashed ids would collide"),
    ],
)
def test_refusals(tmp_path, text, table, feature, message):
    if text:
        written(tmp_path, text, "t.txt")
    with pytest.raises(SpecError, match=message):
        tpuinput.load_config(one_table(tmp_path, table, feature))


def test_with_no_buckets_an_unknown_value_names_its_line(tmp_path):
    written(tmp_path, "a\nb\n", "t.txt")
    config = one_table(tmp_path, "oov_buckets = 0")
    assert [row["x"] for row in rows_of(config, written(tmp_path, "x\nb\na\n"))] == [[1], [0]]
    with pytest.raises(tpuinput.Error, match=r"(?s)line 3.*zebra"):
        rows_of(config, written(tmp_path, "x\nb\nzebra\n"))


def test_limits_and_states_notice_a_change_of_order_alone(tmp_path):
    written(tmp_path, "a\nb\n", "t.txt")
    path, data = one_table(tmp_path), written(tmp_path, "x\n" + "a\nb\n" * 40)
    config = pickle.loads(pickle.dumps(tpuinput.load_config(path)))
    plan = tpuinput.profile(config, data, config.plan()).plan
    tpuinput.save_limits(plan, limits := tmp_path / "limits.json")

    def readers(config):
        yield tpuinput.read(config, data, per_host_batch_size=16)
        yield tpuinput.feed(config, data, tpuinput.profile(config, data, config.plan()).plan)

    states = [reader.get_state() for reader in readers(config)]
    written(tmp_path, "a\r\nb", "t.txt")  # The same values, saved otherwise.
    assert tpuinput.load_limits(tpuinput.load_config(path).plan(), limits).limits == plan.limits
    written(tmp_path, "b\na\n", "t.txt")
    changed = tpuinput.load_config(path)
    with pytest.raises(SpecError, match="vocabulary"):
        tpuinput.load_limits(changed.plan(), limits)
    for reader, state in zip(readers(changed), states, strict=True):
        with pytest.raises(SpecError, match=r"vocabulary .* has changed"):
            reader.set_state(state)


@pytest.fixture
def word_tables(monkeypatch):
    """The tables of vocabulary files that are still in memory."""
    alive = weakref.WeakSet()

    class Watched(_words.WordTable):
        def __init__(self):
            super().__init__()
            alive.add(self)

    monkeypatch.setattr(vocabulary, "_words", SimpleNamespace(WordTable=Watched))
    return alive


def ids_of(config, words):
    return tpuinput.parse(config)({"x": words})["features"]["x"].values.tolist()


def test_extending_frees_the_old_versions_and_their_configs_keep_their_ids(tmp_path, word_tables):
    path, words, configs = one_table(tmp_path), ["a", "b", "c", "d", "e"], []
    for word in words:
        data = written(tmp_path, f"x\n{word}\n", f"{word}.csv")
        tpuinput.build_vocabularies(path, data, extend=True)
        configs.append(tpuinput.load_config(path))
        assert [row["x"] for row in rows_of(configs[-1], data)] == [[len(configs)]]
        assert len(word_tables) == 1
    assert ids_of(configs[0], words) == [1, 0, 0, 0, 0]
    assert ids_of(configs[2], words) == [1, 2, 3, 0, 0]
    assert ids_of(configs[4], words) == [1, 2, 3, 4, 5]
    assert len(word_tables) == 1


def test_an_old_config_does_not_see_a_later_word_with_spaces(tmp_path):
    written(tmp_path, "a\n", "t.txt")
    old = tpuinput.load_config(path := one_table(tmp_path))
    written(tmp_path, "a\n b\n", "t.txt")
    assert ids_of(tpuinput.load_config(path), ["a", "b"]) == [1, 2]
    assert ids_of(old, ["a", "b"]) == [1, 0]


def test_of_a_rewritten_file_only_the_version_before_is_kept(tmp_path, word_tables):
    path, configs = one_table(tmp_path), []
    for text in ("a\n", "b\na\n", "c\nb\na\n"):
        written(tmp_path, text, "t.txt")
        configs.append(tpuinput.load_config(path))
    assert len(word_tables) == 2
    with pytest.raises(SpecError, match="has changed since the config was loaded"):
        ids_of(configs[0], ["a"])
    assert [ids_of(config, ["a"]) for config in configs[1:]] == [[2], [3]]


def test_an_unchanged_file_is_not_read_again(tmp_path, word_tables):
    written(tmp_path, "a\n", "t.txt")
    tpuinput.load_config(path := one_table(tmp_path))
    before = set(word_tables)
    assert ids_of(tpuinput.load_config(path), ["a"]) == [1]
    assert set(word_tables) == before and len(before) == 1
