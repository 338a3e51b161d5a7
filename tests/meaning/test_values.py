"""Cells that once got an id by a guess, or another id in another place."""

import gzip
import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
from pyarrow import parquet

import tpuinput
import tpuinput.keras
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.analysis.offline.logs import one_table
from tests.parse.test_words import SIZE, hashed
from tests.samples import config_of, example, one_feature, rows_of, tfrecord, written, xs_of
from tpuinput import BatchError, SpecError

HASH = "parse='hash'\n"
REFUSALS = (BatchError, tf.errors.InvalidArgumentError)


def stored(folder, cells, name="data.parquet"):
    parquet.write_table(pa.table({"x": cells}), folder / name)
    return folder / name


def served(config, cells):
    return tpuinput.tf.parse(config)({"x": cells})["features"]["x"].to_list()


def test_a_word_has_one_id_in_files_with_many_spaces_and_with_few(tmp_path):
    many = written(tmp_path, "y,x\n" + "1, red\n" * 9, "many.csv")
    few = written(tmp_path, "y,x\n" + "1,blue\n" * 9 + "1, red\n", "few.csv")
    found = xs_of(one_feature(tmp_path, HASH, size=SIZE), [many, few])
    assert found[0] == found[-1] == hashed("red")
    found = xs_of(one_feature(tmp_path, HASH, "strip_spaces=false", SIZE), [many, few])
    assert found[0] == found[-1] == hashed(" red")


def test_a_vocabulary_that_was_built_from_spaced_cells(tmp_path):
    cells, config = ["plum ", "fig ", "pear ", "plum "], one_table(tmp_path)
    spaced = written(tmp_path, "x,y\n" + "".join(f"{cell},1\n" for cell in cells))
    half = written(tmp_path, "x,y\nplum ,1\nfig,1\npear,1\nplum,1\n", "half.csv")
    tpuinput.build_vocabularies(config, spaced)
    lines = (tmp_path / "t.txt").read_text().split("\n")
    expected = [[1 + lines.index(cell.strip())] for cell in cells]
    for found in (xs_of(config, path) for path in (spaced, half, stored(tmp_path, cells))):
        assert found == served(config, cells) == expected


@pytest.mark.parametrize("separator", ["", "|", ",", " "])
def test_read_and_serving_agree_on_floats_and_brackets(tmp_path, separator):
    cells = ["(1995)", "[UNK]", "[a]", "(no genres listed)"]
    config = one_feature(tmp_path, HASH + f"separator='{separator}'" * bool(separator), size=SIZE)
    assert xs_of(config, stored(tmp_path, cells)) == served(config, cells)
    assert served(config, cells)[0] == hashed("(1995)")
    for cell in ("260.0", "1e+05"):
        for read in (
            lambda given: xs_of(config, stored(tmp_path, given)),
            lambda given: served(config, given),
        ):
            with pytest.raises(REFUSALS, match="hash_floats"):
                read([cell])


@pytest.mark.parametrize("cell", [b"260.0", b"['a', 'b']"])
def test_tensorflow_refuses_a_record_however_late_it_comes(tmp_path, cell):
    config, plain = one_feature(tmp_path, HASH), tfrecord([example(x=[b"word" * 1000])]) * 1100
    path = written(tmp_path, plain + tfrecord([example(x=[cell])]))
    assert path.stat().st_size > 4e6
    with pytest.raises(BatchError, match="record 1101"):
        xs_of(config, path, size=512)
    with pytest.raises(tf.errors.InvalidArgumentError, match="record 1101"):
        list(tpuinput.tf.read_dataset(config, path, per_host_batch_size=512, allow_python=False))


def test_text_floats_are_asked_about_and_then_equal_stored_ones(tmp_path):
    written(tmp_path, "11\n22\n", "t.txt")
    config, path = one_table(tmp_path), written(tmp_path, "x,y\n22.0,1\n11.0,1\n")
    assert xs_of(config, stored(tmp_path, [22.0, 11.0])) == [[2], [1]]
    for read in (lambda: xs_of(config, path), lambda: served(config, ["22.0", "11.0"])):
        with pytest.raises(REFUSALS, match=r"hash_floats = .as_integers"):
            read()
    one_table(tmp_path, feature="[data]\nhash_floats='as_integers'")
    assert xs_of(config, path) == served(config, ["22.0", "11.0"]) == [[2], [1]]


@pytest.mark.parametrize("lines", ["0\n1\n", "False\nTrue\n", "false\ntrue\n"])
def test_booleans_as_pandas_saves_them(tmp_path, lines):
    written(tmp_path, lines, "t.txt")
    config, frame = one_table(tmp_path), pd.DataFrame({"x": [True, False], "y": 1})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    assert xs_of(config, tmp_path / "a.*") == [[2], [1]] * 3
    assert served(config, ["True", "false"]) == served(config, [True, False]) == [[2], [1]]


def test_missing_words_and_numbers_in_parquet(tmp_path):
    data = "missing=['NA', '-999']\ndense=['d']\nkeep=['x']"
    config, path = one_feature(tmp_path, HASH, data, SIZE), tmp_path / "data.parquet"
    parquet.write_table(pa.table({"x": ["NA", "a"], "d": [-999.0, 2]}), path)
    for file in (path, written(tmp_path, "x,d\nNA,-999.0\na,2\n")):
        assert rows_of(config, file) == [{"x": [], "dense": [0]}, {"x": hashed("a"), "dense": [2]}]
        kept = next(tpuinput.read(config, file, per_host_batch_size=2))["keep"]["x"]
        assert kept.tolist() == [None, "a"]


def test_a_missing_item_takes_its_weight_with_it(tmp_path):
    config = one_feature(tmp_path, "separator='|'\nweights='w'", "missing=['NA']")
    for cells in ({"x": ["1|NA|3", "NA"]}, {"x": [[1, np.nan, 3], None]}):
        ids = tpuinput.parse(config)(cells | {"w": [[4, 5, 6], None]})["features"]["x"]
        assert (ids.tolist(), ids.weights.tolist()) == ([[1, 3], []], [4, 6])


@pytest.mark.parametrize("table", ['vocabulary="t.txt"', "vocabulary_size=1000003"])
def test_a_padding_id_among_words_points_to_padding(tmp_path, table):
    written(tmp_path, "0\n6\n5\n", "t.txt")
    parse = "" if "t.txt" in table else HASH
    text = f"[tables.t]\n{table}\ndim=8\n[features.x]\ntable='t'\nseparator='|'\n{parse}"
    with pytest.raises(SpecError, match='padding = "0"'):
        config_of(tmp_path, text + "padding_id=0")
    path = written(tmp_path, "x,y\n5|77|0|0,1\n")
    assert xs_of(config_of(tmp_path, text + 'padding="0"'), path) == [
        hashed("5", "77") if parse else [3, 0]
    ]
    assert len(xs_of(config_of(tmp_path, text + "padding_id=0\npadding=false"), path)[0]) == 4


def test_a_list_that_pandas_left_out_of_json(tmp_path):
    path = written(tmp_path, '{"x": [4, 5]}\n{"x": NaN}\n')
    assert xs_of(one_feature(tmp_path), path) == [[4, 5], []]


def test_a_json_number_is_read_alike_whatever_its_neighbours(tmp_path):
    config = one_feature(tmp_path, HASH, "hash_floats='as_written'", SIZE)
    for other in (2, 2.5, "a", [1], True):
        path = written(tmp_path, "\n".join(json.dumps({"x": x}) for x in (other, 7, 2**53 + 1)))
        assert xs_of(config, path)[1:] == [hashed("7"), hashed(str(2**53 + 1))]
    hexes = written(tmp_path, '{"x": "10"}\n{"x": 10}\n')
    assert xs_of(one_feature(tmp_path, "parse='hex'"), hexes) == [[16], [10]]


@pytest.mark.parametrize("parse", ["", HASH])
def test_an_object_is_advised_its_field(tmp_path, parse):
    path = written(tmp_path, '{"x": {"$numberLong": "5"}}\n')
    with pytest.raises(BatchError, match="line 1") as caught:
        xs_of(one_feature(tmp_path, parse), path)
    assert xs_of(
        one_feature(tmp_path, re.search('column = ".*?"', str(caught.value))[0]), path
    ) == [[5]]


def test_one_position_of_a_matrix_or_a_list(tmp_path):
    np.savez(npz := tmp_path / "a.npz", X_cat=[[1, 2, 3], [4, 5, 6]])
    lines = written(tmp_path, gzip.compress(b'{"X_cat": [1, 2, 3]}\n{"X_cat": [4, 5, 6]}\n'), "b")
    text = written(tmp_path, 'X_cat,y\n"[1, 2, 3]",0\n[4 5 6],1\n')
    named = written(tmp_path, "X_cat[0],X_cat[2]\n1,3\n4,6\n", "named.csv")
    for position, expected in ((0, [[1], [4]]), (2, [[3], [6]])):
        config = one_feature(tmp_path, f"column='X_cat[{position}]'")
        assert xs_of(config, [npz, lines, text, named]) == expected * 4
        request = {"X_cat": np.array([[1, 2, 3], [4, 5, 6]])}
        assert tpuinput.parse(config)(request)["features"]["x"].tolist() == expected
        assert tpuinput.tf.parse(config)(request)["features"]["x"].to_list() == expected


def sequence_examples(folder, *tags):
    def record(steps):
        whole = tf.train.SequenceExample()
        for step in steps:
            whole.feature_lists.feature_list["x"].feature.add().int64_list.value.extend(step)
        return whole.SerializeToString()

    return written(folder, tfrecord(map(record, tags)))


@pytest.mark.parametrize("padding", ["", "padding_id=0"])
def test_an_empty_step_keeps_its_position(tmp_path, padding):
    config = one_feature(tmp_path, f"sequence=true\nmax_length=4\n{padding}", size=10)
    path, table = sequence_examples(tmp_path, [[7], [], [9]]), 1 + np.arange(80.0).reshape(10, 8)
    expected = [table[7], np.zeros(8), table[9], np.zeros(8)]
    tpuinput.prepare(config, path, tmp_path / "out")
    prepared = tpuinput.load_config(tmp_path / "out/config.toml")
    for job, files in ((config, path), (prepared, tmp_path / "out/data")):
        plan = tpuinput.profile(job, files, job.plan()).plan
        packed = next(tpuinput.feed(job, files, plan, shuffle=False))["packed"]
        np.testing.assert_array_equal(tpuinput.lookup(plan, packed, {"t": table})["x"][0], expected)
    (batch,), layer = (
        tpuinput.tf.read_dataset(config, path, per_host_batch_size=1),
        tpuinput.keras.TPUEmbedding(config.features, "sgd"),
    )
    layer(*batch["features"])
    layer.embedding_tables["t"].assign(table)
    np.testing.assert_allclose(layer(*batch["features"])["x"][0], expected)


def test_a_step_of_two_ids_is_no_position(tmp_path):
    path = sequence_examples(tmp_path, [[7], [], [9]], [[7, 8], [9]])
    with pytest.raises(BatchError, match=r"record 2.*a step has 2 ids"):
        xs_of(one_feature(tmp_path, "sequence=true\nmax_length=4"), path)
    assert xs_of(one_feature(tmp_path), path) == [[7, 9], [7, 8, 9]]
