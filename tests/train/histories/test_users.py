"""With histories, --holdout keeps whole users out or is refused."""

import dataclasses

import pytest

import tpuinput
from tests.train.histories.days import CONFIG, JAX, LOG, with_histories, write_days
from tests.train.jobs import loaded_job
from tpuinput._train.checkpoint import compatibility, leaks
from tpuinput._train.holdout import Holdout

BY_SHOP = '[histories.sold]\nby = "shop"\nlength = 2\n'


@pytest.mark.parametrize(
    ("kind", "framework"),
    [
        ("raw", "jax"),
        pytest.param("prepared", "jax", marks=pytest.mark.large),
        pytest.param("raw", "tensorflow", marks=pytest.mark.large),
    ],
)
def test_no_held_out_event_is_in_a_training_row(train, taken, tmp_path, kind, framework):
    job = write_days(tmp_path)
    if kind == "prepared":
        tpuinput.prepare(*job, tmp_path / "ready", steps=10)
        job = [tmp_path / "ready/config.toml", tmp_path / "ready/data"]
    found = train(*job, *JAX, f"--framework={framework}", "--holdout=0.4")
    users = {LOG[number]["user"] for number, _ in taken["scored"]}
    held_out = [row for row in LOG if row["user"] in users]
    others = [row for row in LOG if row["user"] not in users]
    assert 2 <= len(users) <= 9 and found["rows"] == len(held_out)
    assert sorted(taken["scored"]) == with_histories(held_out)
    assert sorted(taken["trained"]) == with_histories(others, events=others)


def test_a_holdout_that_would_split_a_history_is_refused(tmp_path):
    job = write_days(tmp_path, config=CONFIG + BY_SHOP)
    message = r'there is none.*\[histories.sold\] goes by "shop".*--holdout_periods'
    with pytest.raises(tpuinput.SpecError, match=message):
        loaded_job(*job, "--holdout=0.1")
    assert loaded_job(*job, "--order_by=day", "--holdout_periods=1").options.holdout_periods


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("then", "message"),
    [
        (Holdout(), "single rows"),
        (Holdout((), False), "single rows"),
        (Holdout(("number", "user")), r"this data goes by split_by = \['user'\]"),
    ],
)
def test_a_checkpoint_cannot_bring_back_a_holdout_by_row(tmp_path, then, message, warm):
    job = loaded_job(*write_days(tmp_path), "--holdout=0.1")
    saved = dataclasses.replace(compatibility.record_of(job), holdout=then)
    with pytest.raises(tpuinput.SpecError, match=message):
        leaks.with_holdout_of(job, saved, warm=warm, quiet=True)
