"""What a checkpoint lets a config change about its histories."""

import json

import pytest

import tpuinput
from tests.parse.histories import logs
from tests.train.histories.days import CONFIG, JAX, write_days
from tests.train.jobs import loaded_job
from tests.train.runs import near
from tests.train.test_checkpoints import RELEASED
from tpuinput._train.checkpoint import compatibility
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord

FIRST = CONFIG.replace("length = 3", "length = 3\nwhere = { shop = [0, 1], liked = 1 }").replace(
    "[data]", '[data]\nsequences = ["seen.time"]'
) + (
    'own = { table = "items", column = "number" }\n'
    'some = { table = "items", column = "long.shop", padding_id = 0, on_invalid = "drop" }\n'
    '[histories.long]\nby = "user"\nlength = 9\n'
)


def resume(folder, old, new, first=FIRST):
    """Checks a changed config against the record of the first, as it comes back from a file."""
    job = write_days(folder, config=first)
    stored = json.dumps(compatibility.record_of(loaded_job(*job)).to_dict())
    assert first.count(old) == 1
    job[0].write_text(first.replace(old, new))
    found = FoundCheckpoint("run", RunRecord.from_dict(json.loads(stored)))
    compatibility.check_resuming(found, changed := loaded_job(*job))
    compatibility.check_warm_start(found, changed)
    return compatibility.has_grown(found.record, changed)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('column = "number"', 'column = "seen.number"', "\"own\": history = None.*'seen'"),
        ('"seen.number" }', '"number" }', "\"pooled\": history = 'seen'"),
        ('"seen.number" }', '"long.number" }', "\"pooled\": history = 'seen'.*'long'"),
        ('by = "user"\nlength = 9', 'by = ["user", "shop"]\nlength = 9', "long]: by"),
        ("length = 9", "length = 8", "long]: length"),
        ("length = 9", "length = 9\nwhere = { liked = 1 }", "long]: where"),
        ("shop = [0, 1]", "shop = [0]", "seen]: where"),
        ('time = "time"', 'time = "number"', "seen]: time"),
        ('time_unit = "s"', 'time_unit = "ms"', "seen]: time_unit"),
        ("padding_id = 0", "padding_id = 1", '"some": padding_id'),
        ('on_invalid = "drop"', 'on_invalid = "mod"', '"some": on_invalid'),
        ('["seen.time"]', '["seen.time", "seen.liked"]', "sequence"),
        ('sequences = ["seen.time"]', "", "sequence"),
        ("[data]", '[data]\nmissing = ["nobody"]', "missing"),
    ],
)
def test_a_change_of_meaning_is_refused(tmp_path, old, new, named):
    with pytest.raises(tpuinput.SpecError, match=f"trained with.*{named}"):
        resume(tmp_path, old, new)


def test_the_first_sequence_is_a_change_too(tmp_path):
    with pytest.raises(tpuinput.SpecError, match=r"trained with.*sequence"):
        resume(tmp_path, "[data]", '[data]\nsequences = ["seen.liked"]', first=CONFIG)


@pytest.mark.parametrize(
    ("old", "new", "grows"),
    [
        ("vocabulary_size = 100", "vocabulary_size = 200", True),
        ("length = 9", "length = 9\nmin_length = 2", False),
        ("shop = [0, 1], liked = 1", "liked = [1], shop = [1, 0]", False),
        ("sequence = true", 'sequence = true, on_invalid = "drop"', False),
    ],
)
def test_other_changes_are_taken(tmp_path, old, new, grows):
    assert resume(tmp_path, old, new) == grows


@pytest.mark.filterwarnings("ignore:.*have no match in")
def test_raw_and_prepared_data_mean_the_same(tmp_path):
    job = logs.write_config(tmp_path), *logs.write_log(tmp_path, logs.random_log(0))
    tpuinput.prepare(*job, tmp_path / "ready", steps=10)
    prepared = loaded_job(tmp_path / "ready/config.toml", tmp_path / "ready/data")
    rules = compatibility.record_of(prepared).rules
    assert rules == compatibility.record_of(loaded_job(*job)).rules
    assert rules["[data]"]["key of [joins.items]"] == {"item": "item"}


@pytest.mark.large
def test_a_vocabulary_that_only_a_history_reads_may_grow(train, tmp_path, capsys):
    config = CONFIG.replace("vocabulary_size = 100", 'vocabulary = "items.txt"')
    for days, step in (((8, 9), 2), ((10,), 4)):
        job = write_days(tmp_path, days, config)
        tpuinput.build_vocabularies(*job, extend=True)
        flags = ["--order_by=day", "--holdout_periods=1", f"--model_dir={tmp_path}/run"]
        assert train(*job, *JAX, *flags)["step"] == step
    assert "into larger tables" in capsys.readouterr().err


def test_the_released_checkpoint_keeps_its_histories_and_its_last_period(train):
    folder = RELEASED / "checkpoint_jax_v6"
    job = [folder / "job.toml", folder / "log", f"--model_dir={folder}", "--eval_only"]
    found = train(*job, "--order_by=day", "--holdout_periods=1")
    assert found == near(json.loads((folder / "metrics.json").read_text()))
    with pytest.raises(tpuinput.SpecError, match="go up to day=8"):
        train(*job, "--order_by=day", "--holdout_periods=2")
