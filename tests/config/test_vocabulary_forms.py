"""Vocabulary files in other forms. Each is refused with a line of it, and never extended."""

import gzip
import pickle

import numpy as np
import pandas as pd
import pytest

import tpuinput
from tests.analysis.offline.logs import lines_of, one_table
from tests.samples import written, xs_of
from tpuinput import BatchError, SpecError

CELLS = "x,y\nplum,1\nfig,1\npear,1\nkiwi,1\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("30 plum\n20 fig\n7 pear\n", "counts: line 1 is '30 plum'"),
        ("plum\t30\nfig\t20\npear\t7\n", r"counts: line 1 is 'plum\\t30'"),
        (",x\n0,plum\n1,fig\n2,pear\n", "index: line 1 is ',x'"),
        ('plum\n"fig, dried"\npear\n', "a CSV column"),
        ("".join(f"w{n} {20 - n}\n" for n in range(12)), "counts: line 1 is 'w0 20'"),
        ('["plum", "fig", "pear"]', 'JSON list: line 1 is .."plum"'),
        ('[\n  "plum",\n  "fig"\n]\n', "JSON list"),
        ("[11, 22]\n", "JSON list"),
        ('{"plum": 1, "fig": 2}', "JSON map"),
        ('{\n  "plum": 1,\n  "fig": 2\n}\n', "JSON map"),
        ("b'plum'\nb'fig'\n", "Python's bytes: line 1 is .b'plum'"),
        (pd.DataFrame({"x": ["plum"]}).to_parquet(), "a Parquet file: it starts b'PAR1"),
        (gzip.compress(b"plum\n", mtime=0), "a gzip file"),
        (pickle.dumps(["plum"]), "a pickle file"),
        (np.arange(100).tobytes(), "a binary file"),
    ],
    ids=lambda value: repr(value[:14]),
)
def test_what_the_file_shows_is_refused_as_it_loads(tmp_path, content, message):
    written(tmp_path, content, "t.txt")
    with pytest.raises(SpecError, match=f"{message}.*Write one value a line"):
        tpuinput.load_config(one_table(tmp_path))
    with pytest.raises(SpecError, match=message):
        tpuinput.build_vocabularies(one_table(tmp_path), written(tmp_path, CELLS), extend=True)


def test_values_that_only_look_so_are_taken_once_the_config_says(tmp_path):
    config, data = (
        one_table(tmp_path),
        written(tmp_path, "x\n" + "3 Idiots\n" * 3 + "2 Guns\n" * 2 + "1 Night\n"),
    )
    with pytest.raises(SpecError, match="verbatim = true"):
        tpuinput.build_vocabularies(config, data, tpu="v3-8")
    tpuinput.build_vocabularies(one_table(tmp_path, "verbatim = true"), data, tpu="v3-8")
    assert xs_of(config, data)[2:4] == [[1], [2]]


@pytest.mark.parametrize(
    ("cells", "buckets"), [(["plum", "fig"], 1), (["plum", "fig"], 2), ([7, 9], 1)]
)
def test_a_keras_asset_gives_its_layers_ids_once_the_advice_is_followed(tmp_path, cells, buckets):
    import keras

    from tests import tf_devices  # noqa: F401

    kind = keras.layers.StringLookup if cells[0] == "plum" else keras.layers.IntegerLookup
    (layer := kind(num_oov_indices=buckets)).adapt(cells)
    layer.save_assets(str(tmp_path))
    path = (tmp_path / "vocabulary.txt").rename(tmp_path / "t.txt")
    with pytest.raises(SpecError, match=f"Keras.* remove (the|all 2) .* oov_buckets = {buckets}"):
        tpuinput.load_config(one_table(tmp_path))
    path.write_text("\n".join(path.read_text().split("\n")[buckets:]))
    found = xs_of(one_table(tmp_path, f"oov_buckets = {buckets}"), pd.DataFrame({"x": cells}))
    assert found == layer(cells).numpy()[:, None].tolist()


@pytest.mark.parametrize("first", ["[UNK]", "-1"])
def test_the_commonest_value_may_be_one_of_keras_tokens(tmp_path, first):
    config, data = one_table(tmp_path), written(tmp_path, f"x,y\n{first},1\n{first},1\n7,1\n")
    tpuinput.build_vocabularies(config, data)
    assert lines_of(tmp_path / "t.txt") == [first, "7"]
    assert tpuinput.profile(config, data, tpuinput.load_config(config).plan()).results["rows"] == 3


@pytest.mark.parametrize(
    ("lines", "cells", "message"),
    [
        ("7 pear\n30 plum\n", CELLS, "line '30 plum' where a cell has 'plum'.* a count beside"),
        ("11.0\n22.0\n", "x\n22\n11\n", "line '22.0' where a cell has '22'.* saved as floats"),
        ("'plum'\n'fig'\n", CELLS, "quotes around"),
        ("PLUM\nFIG\n", CELLS, "another case"),
        ("Oslo\n", CELLS, "Line 1 is 'Oslo', and a cell has 'plum'"),
        ("", CELLS, "It is empty"),
        ("[UNK]\nplum\nfig\n", CELLS, r"remove the \[UNK\] line"),
    ],
)
def test_what_only_the_data_shows_is_refused_by_profile_and_prepare(
    tmp_path, lines, cells, message
):
    written(tmp_path, lines, "t.txt")
    config, data = tpuinput.load_config(one_table(tmp_path)), written(tmp_path, cells)
    with pytest.raises(BatchError, match=message) as caught:
        tpuinput.profile(config, data, config.plan())
    assert "--extend" not in str(caught.value)
    with pytest.raises(BatchError, match=message):
        tpuinput.prepare(config, data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_extending_refuses_another_form_and_takes_values_that_are_just_new(tmp_path):
    path, data = written(tmp_path, "7 pear\n30 plum\n", "t.txt"), written(tmp_path, CELLS)
    with pytest.raises(BatchError, match="'30 plum' where a cell has 'plum'"):
        tpuinput.build_vocabularies(one_table(tmp_path), data, extend=True)
    assert lines_of(path) == ["7 pear", "30 plum"]
    path.write_text("Oslo\n")
    tpuinput.build_vocabularies(one_table(tmp_path), data, extend=True)
    assert len(lines_of(path)) == 5


def test_extending_adds_no_twin_of_a_line_with_spaces(tmp_path):
    path, data = written(tmp_path, " plum\nfig \n", "t.txt"), written(tmp_path, CELLS)
    tpuinput.build_vocabularies(config := one_table(tmp_path), data, extend=True)
    assert sorted(lines_of(path)[2:]) == ["kiwi", "pear"] and xs_of(config, data)[:2] == [[1], [2]]


@pytest.mark.parametrize("lines", [1, 500])
def test_one_bad_byte_is_an_error_with_its_line(tmp_path, lines):
    good = "".join(f"café {n}\n" for n in range(lines)).encode()
    written(tmp_path, good + b"th\xe9\nplum\n", "t.txt")
    with pytest.raises(SpecError, match=f"t.txt, line {lines + 1}: "):
        tpuinput.load_config(one_table(tmp_path))


@pytest.mark.parametrize(
    "words",
    [
        ["iOS 17", "Android 14", "Windows 11"],
        ["Köln", "NESTLÉ®", "„Viel Spaß“", "«\xa0café\xa0»"],
        [*(f"word{n}" for n in range(150_000)), "Köln"],
    ],
    ids=["numbered names", "pairs that are UTF-8 by chance", "a late accent"],
)
def test_ordinary_values_in_latin_1_load(tmp_path, words):
    written(tmp_path, "\n".join(words).encode("cp1252"), "t.txt")
    found = tpuinput.load_config(one_table(tmp_path)).vocabularies["t"].lines()
    assert found.decode().splitlines() == words
