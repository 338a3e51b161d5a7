"""What earlier releases wrote still opens, and what they offered is still there."""

import json
import pickle

import numpy as np
import pytest

import tpuinput
from tests import tf_devices  # noqa: F401
from tests.released import objects, surface

PINNED = json.loads((objects.HERE / "surface.json").read_text())


@pytest.fixture(scope="module")
def stored():
    return pickle.loads((objects.HERE / "objects_v1.pickle").read_bytes())


@pytest.mark.parametrize("name", ["features", "topology", "limits", "stacks", "plan", "config"])
def test_a_pickled_object_equals_one_made_now(stored, name):
    fresh = objects.build()[name]
    assert stored[name] == fresh and isinstance(fresh, type(stored[name]))


def test_a_pickled_config_reads_the_pickled_batch(stored):
    batch = next(tpuinput.read(stored["config"], objects.HERE / "rows.csv", per_host_batch_size=16))
    assert batch["features"] == stored["batch"]["features"]
    for key in ("dense", "label", "mask"):
        np.testing.assert_array_equal(batch[key], stored["batch"][key])


def test_a_pickled_plan_packs_the_pickled_buffers(stored):
    plan, before = stored["plan"], stored["packed"]
    now = tpuinput.pack(plan, stored["batch"]["features"])
    assert now.stats == before.stats and before.lengths == {}
    np.testing.assert_equal(now.buffers, before.buffers)
    tables = {"users": np.ones((20, 2)), "items": np.ones((30, 2))}
    assert tpuinput.lookup(plan, before, tables)["user"].tolist() == [[1, 1]] * 16


def test_a_pickled_error_keeps_its_message(stored):
    assert (type(stored["error"]), str(stored["error"])) == (tpuinput.BatchError, "A message.")


def test_every_released_call_still_binds():
    now = surface.names()
    assert not PINNED["names"].keys() - now.keys()
    for name, then in PINNED["names"].items():
        if then is None:
            continue
        positional = [one for one in then if one[1].startswith("POSITIONAL")]
        assert now[name][: len(positional)] == positional, name
        assert all(one in now[name] for one in then), name
        added = [one for one in now[name] if one not in then]
        assert all(default or kind.startswith("VAR") for _, kind, default in added), name


def test_only_what_the_manual_shows_is_guarded():
    assert (
        surface.shown(PINNED["names"] | {"tpuinput.Error.ag_pass_through": None}) == PINNED["names"]
    )


def test_every_released_flag_keeps_its_default():
    now = surface.flags()
    for program, flags in PINNED["flags"].items():
        assert flags and flags.items() <= now[program].items(), program
