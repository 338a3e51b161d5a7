"""Vocabularies, prepared folders, states and pickles of each version, with what was read then."""

import json
import pickle
import shutil
from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import tensorflow as tf
from pyarrow import parquet

import tpuinput
import tpuinput.tf
from tests import tf_devices  # noqa: F401
from tests.released.objects import HERE
from tests.samples import one_feature, written, xs_of
from tpuinput._sources import blocks
from tpuinput._sources.ipc.messages import Outline

WORDS, STATES = HERE / "words", HERE / "states"
ROWS = json.loads((WORDS / "rows.json").read_text())  # Three features, dense and label, by request.
FEATURES = ("colour", "user", "town")


def rows_in(config, files):
    found = {}
    for batch in tpuinput.read(config, files, per_host_batch_size=len(ROWS)):
        ids = tpuinput.to_ids(config.features, batch["features"])
        columns = [ids[name] for name in FEATURES] + [batch["dense"], batch["label"]]
        found |= zip(
            batch["keep"]["request"],
            zip(*(one.tolist() for one in columns), strict=True),
            strict=True,
        )
    return [list(found[request]) for request in sorted(found)]


def test_a_vocabulary_keeps_its_ids_with_spaces_around_its_values():
    assert {" red", "red", "blue ", "True"} < set((WORDS / "colours.txt").read_text().split("\n"))
    found = rows_in(tpuinput.load_config(WORDS / "job.toml"), WORDS / "rows.parquet")
    assert [row[:2] for row in found] == [row[:2] for row in ROWS]


@pytest.mark.parametrize("format", ["arrow", "parquet", "tfrecord"])
def test_a_prepared_folder_gives_its_rows_and_its_limits(tmp_path, format):
    folder = shutil.copytree(WORDS / f"prepared_{format}_v1", tmp_path / "moved")
    config = tpuinput.load_config(folder / "config.toml")
    assert rows_in(config, folder / "data") == ROWS
    plan = tpuinput.load_limits(config.plan(), folder / "limits.json")
    assert sum(batch["mask"].sum() for batch in tpuinput.feed(config, folder / "data", plan)) == 96
    stored = config.prepared_from.vocabularies["colours"].lines()
    assert stored == (WORDS / "colours.txt").read_bytes()


each_state = pytest.mark.parametrize(
    "case",
    json.loads((STATES / "states.json").read_text()),
    ids=lambda case: f"{case['call']} {case['options']}",
)


@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
@each_state
def test_a_state_gives_the_same_rows_on_another_slice_with_a_new_file(tmp_path, case):
    config, state = tpuinput.load_config(STATES / "job.toml"), case["state"]
    data = shutil.copytree(STATES / "data", tmp_path / "data")
    written(data, "row,word\n1999,café\n", "z.csv")
    options = {k: x for k, x in case["options"].items() if k.startswith(("shuffle", "seed"))}
    hosts = [
        tpuinput.read(
            config, data, per_host_batch_size=7, num_hosts=5, host_index=n, state=state, **options
        )
        if case["call"] == "read"
        else tpuinput.feed(
            config,
            data,
            config.plan(topology=tpuinput.Topology(4, 1)),
            host_index=n,
            state=state,
            **case["options"],
        )
        for n in range(5 if case["call"] == "read" else 4)
    ]
    rows = [one for host in hosts for batch in host for one in batch["features"]["row"].values]
    assert sorted(rows) == sorted([1999, *chain(*chain(*case["rest"]))])


@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
@each_state
def test_a_state_in_mid_epoch_gives_each_host_the_rest_of_its_batches(case):
    config = tpuinput.load_config(STATES / "job.toml")
    plan = [config.plan(topology=tpuinput.Topology(2, 1))] * (case["call"] == "feed")
    for host, expected in enumerate(case["rest"]):
        call = getattr(tpuinput, case["call"])
        batches = call(config, STATES / "data", *plan, host_index=host, **case["options"])
        batches.set_state(case["state"])
        features = [batch["features"] for batch in batches]
        assert [one["row"].values.tolist() for one in features] == expected
        for one in features:  # The words are thé, café and an unknown one, in turn.
            np.testing.assert_array_equal(one["word"].values, (one["row"].values + 1) % 3)


@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
def test_a_state_of_version_3_cut_remote_arrow_files_at_their_record_batches(gcs):
    case, config = json.loads((STATES / "remote_v3.json").read_text()), STATES / "job.toml"
    gcs.upload(STATES / "data")
    for host, expected in enumerate(case["rest"]):
        options = case["options"] | {"host_index": host}
        reader = tpuinput.read(config, gcs.uri(), state=case["state"], **options)
        first = next(reader)  # The next state must say so too, wherever the files are then.
        rest = tpuinput.read(config, STATES / "data", state=reader.get_state(), **options)
        assert [one["features"]["row"].values.tolist() for one in (first, *rest)] == expected


@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
def test_a_state_of_version_3_took_no_notice_of_a_shards_batch_rows(tmp_path, monkeypatch):
    config = one_feature(tmp_path)
    rows = written(tmp_path, "x\n" + "".join(f"{number}\n" for number in range(200)))
    tpuinput.prepare(config, rows, tmp_path / "old", shards=1)
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    monkeypatch.setattr(blocks, "SEEK_POINT_ROWS", 3)

    def reader(folder, state=None):
        paths = tmp_path / folder / "config.toml", tmp_path / folder / "data"
        return tpuinput.read(*paths, per_host_batch_size=20, shuffle=True, state=state)

    def ids(batches):
        return [batch["features"]["x"].values.tolist() for batch in batches]

    with monkeypatch.context() as earlier:
        earlier.setattr(Outline, "listed_rows", None)
        next(unbroken := reader("old"))
        state, expected = unbroken.get_state() | {"version": 3}, ids(unbroken)
    state["begun"][0]["parts"][0].pop()
    first = next(resumed := reader("new", state))
    assert ids([first, *reader("new", resumed.get_state())]) == expected


def test_a_prepared_folder_of_version_2_has_the_split_of_its_raw_rows():
    config, found = tpuinput.load_config(WORDS / "prepared_arrow_v2/config.toml"), []
    raw = config.prepared_from
    assert rows_in(config, WORDS / "prepared_arrow_v2/data") == rows_in(raw, WORDS / "rows.parquet")
    config = replace(config, data=replace(config.data, split_by=raw.data.split_by))
    for own, files in ((config, "prepared_arrow_v2/data"), (raw, "rows.parquet")):
        (batch,) = tpuinput.read(own, WORDS / files, per_host_batch_size=len(ROWS))
        found.append(dict(zip(batch["keep"]["request"], batch["split"], strict=True)))
    assert found[0] == found[1] and len(set(found[0].values())) > 90


def test_a_pickled_parser_and_its_configs(monkeypatch):
    monkeypatch.chdir(HERE)
    stored = pickle.loads((HERE / "objects_v3.pickle").read_bytes())
    assert stored["config"] == tpuinput.load_config(WORDS / "job.toml")
    assert stored["prepared"] == tpuinput.load_config(WORDS / "prepared_arrow_v2/config.toml")
    batch = stored["parse"](parquet.read_table(WORDS / "rows.parquet")[:16])
    assert batch["features"] == stored["batch"]["features"]


def test_pickled_configs_with_vocabularies(monkeypatch):
    monkeypatch.chdir(HERE)  # Their paths start there.
    stored = pickle.loads((HERE / "objects_v2.pickle").read_bytes())
    assert stored["config"] == tpuinput.load_config(WORDS / "job.toml")
    assert stored["prepared"] == tpuinput.load_config(WORDS / "prepared_arrow_v1/config.toml")
    assert rows_in(stored["prepared"], WORDS / "prepared_arrow_v1/data") == ROWS
    batch = next(tpuinput.read(stored["config"], WORDS / "rows.parquet", per_host_batch_size=16))
    assert batch["features"]["colour"] == stored["batch"]["features"]["colour"]
    assert tpuinput.pack(stored["plan"], stored["batch"]["features"]).stats


def test_the_first_rules_for_values_are_kept_for_what_was_trained_under_them(tmp_path):
    """The ids are those that 66caf8d read from this text."""
    cells = ["a,NA", "NA", "True", "260.0,x", "['a, b', 'c']"]
    then = [[939, 856], [], [897], [959, 970], [284, 872]]
    data = "missing=['NA']\nstrip_spaces=false"
    config = one_feature(tmp_path, "parse='hash'\nseparator=','", data, size=1000)
    config = replace(config, data=replace(config.data, rules_version=1))
    assert xs_of(config, written(tmp_path, "x,y\n" + "".join(f'"{x}",1\n' for x in cells))) == then
    assert tpuinput.tf.parse(config)({"x": cells[:4]})["features"]["x"].to_list() == then[:4]
    with pytest.raises(tf.errors.InvalidArgumentError, match="this list"):
        tpuinput.tf.parse(config)({"x": cells})
