import pickle
import re
import shutil
import subprocess
import sys

import pytest

from tests.samples import CONFIGS, SHOP, config_of, written
from tpuinput import FeatureSpec, SpecError, TableSpec, Topology, load_config

TABLE = "[tables.t]\nvocabulary_size = 10\ndim = 8\n"
FEATURE = TABLE + '[features.x]\ntable = "t"\n'


def test_criteo_has_the_mlperf_tables():
    features = load_config(CONFIGS / "criteo.toml").features
    tables = [features[f"C{i}"].table for i in range(1, 27)]
    assert sum(table.vocabulary_size for table in tables) == 204_184_588
    assert {table.dim for table in tables} == {128}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_shipped_configs_plan_hash_and_pickle(path, tmp_path):
    for name in re.findall(r'vocabulary = "(.*?)"', path.read_text()):
        (tmp_path / name).write_text("1\n2\n")
    config = load_config(shutil.copy(path, tmp_path))
    copy = pickle.loads(pickle.dumps(config))
    assert (copy, hash(copy), copy.plan()) == (config, hash(config), config.plan())


def test_a_version_1_config_with_every_key_loads(tmp_path):
    config = config_of(
        tmp_path,
        """
        version = 1
        global_batch_size = 64
        tpu = "v6e-8"
        num_hosts = 2
        on_overflow = "split"
        layout = "contiguous"
        stacking = { both = ["b", "a"] }
        [data]
        columns = ["history", "w", "c", "y", "n"]
        label = "y"
        dense = ["n"]
        dense_transform = "log1p"
        delimiter = ";"
        encoding = "latin-1"
        decimal = ","
        missing = ["NA"]
        skip_lines = 1
        quoting = false
        strip_spaces = true
        short_lines = "pad"
        empty_lines = "skip"
        hash_floats = "as_written"
        [tables]
        a = { vocabulary_size = 10, dim = 8, combiner = "sum" }
        b = { vocabulary_size = 20, dim = 7, combiner = "sum" }
        [features.user.history]
        table = "a"
        max_length = 3
        sequence = true
        truncate = "keep_last"
        padding_id = -1
        on_invalid = "drop"
        separator = " "
        weights = "w"
        [features.item]
        table = "b"
        column = "c"
        parse = "hex"
        """,
    )
    rules = {
        "max_length": 3,
        "sequence": True,
        "truncate": "keep_last",
        "padding_id": -1,
        "on_invalid": "drop",
    }
    assert config.features == {
        "user": {"history": FeatureSpec(TableSpec("a", 10, 8, "sum"), **rules)},
        "item": FeatureSpec(TableSpec("b", 20, 7, "sum")),
    }
    plan = config.plan()
    assert (plan.topology, plan.on_overflow, plan.layout) == (
        Topology(2, 4, 2),
        "split",
        "contiguous",
    )
    assert [table.name for table in plan.stacks["both"].tables] == ["b", "a"]
    assert config.plan("v5p-8", global_batch_size=16, stacking=None).stacks.keys() == {"a", "b"}
    assert config.plan(topology=Topology(1, 2, 1)).per_core_batch_size == 32


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("global_batchsize = 8\n" + FEATURE, 'Did you mean "global_batch_size"'),
        (FEATURE + "seperator = '|'", r'\[features.x\]: .* Did you mean "separator"'),
        (FEATURE.replace("vocabulary_size", "vocab_size"), 'Did you mean "vocabulary_size"'),
        (FEATURE + "[data]\nlabels = 'y'", r'\[data\]: .* Did you mean "label"'),
        (FEATURE + "tpu = 'v5p-8'", "belongs at the top"),
        (FEATURE.replace('"t"', '"tt"'), 'no table "tt". Did you mean "t"'),
        (FEATURE.replace("dim = 8", ""), r"\[tables.t\]: dim is missing"),
        (FEATURE.replace("10", "1e6"), "vocabulary_size must be an integer"),
        (FEATURE + "parse = 'hexa'", 'Did you mean "hex"'),
        (FEATURE + "separator = ''", "separator must be text"),
        (FEATURE + "separator = '0'", "cannot contain a digit"),
        (FEATURE + "column = 3", "column must be text"),
        (FEATURE + "sequence = True", "lower case"),
        (FEATURE + "parse = hex", "Put text in quotes"),
        (FEATURE + "parse = \u201chex\u201d", "curly quotes"),
        (FEATURE + "[data]\ndense = 'age'", "dense must be a list"),
        (FEATURE + "[data]\ncolumns = ['x', 'x']", 'lists "x" 2 times'),
        (FEATURE + "[data]\ncolumns = ['xx']", 'columns has no "x".* Did you mean "xx"'),
        (FEATURE + "[data]\nencoding = 'hex'", 'no encoding "hex"'),
        (FEATURE + "[data]\ndelimiter = '\\t'", "tab in double quotes"),
        (FEATURE + "[stacking]\ns = ['u']", 'no feature uses a table named "u"'),
        ("tpu = 'v5p-7'\n" + FEATURE, "nearest sizes"),
        ("version = 3\nnew_key = 1\n" + FEATURE, "version 3.*Upgrade"),
        (TABLE + "[[features]]\ntable = 't'", "must be a section"),
        (TABLE, "no features"),
        ("a = " + "[" * 5000, "levels deep"),
        ("a." * 500_000 + "a = 1", "levels deep"),
        (TABLE + "[features." + "a." * 40 + "a]\ntable = 't'", "levels deep"),
        ("a = " + "9" * 5000, "not valid TOML"),
        ("#" * 2**22 + "\n", "at most 4 MiB"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(SpecError, match=f"config.toml.*{message}"):
        config_of(tmp_path, text)


def test_a_plan_needs_a_tpu_and_a_batch_size(tmp_path):
    config = config_of(tmp_path, FEATURE)
    with pytest.raises(SpecError, match="No TPU is named"):
        config.plan()
    with pytest.raises(SpecError, match="no global_batch_size"):
        config.plan("v5p-8")


def test_a_missing_config_is_our_error(tmp_path):
    with pytest.raises(SpecError, match="No such file"):
        load_config(tmp_path / "none.toml")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_configs_load_however_they_were_saved(tmp_path, encoding, line_end):
    text = SHOP.replace("age", "âge €")
    saved = written(tmp_path, text.replace("\n", line_end).encode(encoding), "saved.toml")
    assert load_config(saved) == config_of(tmp_path, text)


def test_check_loads_no_heavy_library():
    code = (
        "import sys, tpuinput; from tpuinput._cli.main import main;"
        f"assert main(['check', {str(CONFIGS / 'criteo.toml')!r}]) == 0;"
        "heavy = {'pyarrow', 'matplotlib', 'rich', 'tensorflow', 'jax'} & set(sys.modules);"
        "assert not heavy, heavy"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
