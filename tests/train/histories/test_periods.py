"""--holdout_periods and --eval_files: what is trained on, what is scored, and what is refused."""

import json
import shutil
import signal
import warnings

import pytest

import tpuinput
from tests.launch.gke.printed import printed_by
from tests.samples import written
from tests.train.histories.days import DAYS, JAX, by_period, rows_of, with_histories, write_days
from tests.train.jobs import loaded_job, parsed
from tests.train.runs import ONE_FEATURE, near, script
from tpuinput._console import UsageError
from tpuinput._train import passes, stopping
from tpuinput._train.jax.backend import JaxStepRunner
from tpuinput._train.job.first_rows import with_first_rows
from tpuinput._train.job.limits import with_fitted_limits
from tpuinput._train.rows import RowSelection

LAST = "--holdout_periods=1"
large = pytest.mark.large


def assert_taken(taken, trained, scored):
    assert sorted(taken["trained"]) == with_histories(rows_of(*trained))
    assert sorted(taken["scored"]) == with_histories(rows_of(*scored))
    taken.update(trained=[], scored=[])


@pytest.mark.parametrize(
    ("kind", "framework"),
    [
        ("prepared", "jax"),
        pytest.param("raw", "jax", marks=large),
        pytest.param("raw", "tensorflow", marks=large),
        pytest.param("prepared", "tensorflow", marks=large),
    ],
)
def test_each_day_trains_on_what_was_held_out_the_day_before(
    train, taken, tmp_path, kind, framework
):
    flags = [*JAX, f"--framework={framework}", LAST, f"--model_dir={tmp_path}/run"]
    found = train(*by_period(tmp_path, kind, DAYS[:3]), *flags)
    assert (found["split"], found["step"], found["rows"]) == ("holdout_periods", 4, 24)
    assert_taken(taken, (8, 9), (10,))
    assert train(*by_period(tmp_path, kind, DAYS[3:]), *flags)["step"] == 6
    assert_taken(taken, (10,), (11,))


@pytest.mark.parametrize("kind", ["raw", pytest.param("prepared", marks=large)])
def test_a_day_that_arrives_in_the_middle_of_an_epoch(train, taken, tmp_path, monkeypatch, kind):
    take = JaxStepRunner.take

    def stopped(self, done, *arguments):
        if done == 2:
            signal.raise_signal(signal.SIGTERM)
        return take(self, done, *arguments)

    flags = [*JAX, LAST, f"--model_dir={tmp_path}/run"]
    with monkeypatch.context() as patch, pytest.raises(stopping.StoppedError, match="at step 3"):
        patch.setattr(stopping, "_PATIENCE_ALONE", 3600)
        patch.setattr(passes, "_CALL_MICROSECONDS", 0)
        patch.setattr(JaxStepRunner, "take", stopped)
        train(*by_period(tmp_path, kind, DAYS[:3]), *flags)
    train(*by_period(tmp_path, kind, DAYS[3:]), *flags)
    assert_taken(taken, (8, 9, 10), (11,))


@pytest.mark.parametrize(
    ("kind", "framework"),
    [
        ("raw", "tensorflow"),
        pytest.param("raw", "jax", marks=large),
        pytest.param("prepared", "jax", marks=large),
    ],
)
def test_eval_files_have_histories_from_the_training_files(train, taken, tmp_path, kind, framework):
    config, log, _ = by_period(tmp_path, kind)
    train(config, f"{log}/*=[89]", f"--eval_files={log}/*=1?", *JAX, f"--framework={framework}")
    assert_taken(taken, (8, 9), (10, 11))


def test_prepared_eval_files_from_before_the_training_files_are_refused(train, tmp_path):
    config, data, _ = by_period(tmp_path, "prepared")
    with pytest.raises(tpuinput.SpecError, match=r"period=9/.* histories of period=11"):
        train(config, f"{data}/period=1?", f"--eval_files={data}/period=9", *JAX)


@pytest.fixture(scope="module")
def trained_to_day_2(train, tmp_path_factory):
    """Has no histories. Days 1 and 2 are trained on, and 3 and 4 are held out."""
    folder = tmp_path_factory.mktemp("days")
    for day in (1, 2, 3, 4):
        (folder / f"log/day={day}").mkdir(parents=True)
        written(folder / f"log/day={day}", "row,label\n" + f"{day},{day}\n" * 8)
    job = [written(folder, ONE_FEATURE, "job.toml"), folder / "log", *JAX, "--order_by=day"]
    found = train(*job, "--holdout_periods=2", f"--model_dir={folder}/run")
    assert (found["step"], found["rows"], found["label_mean"]) == (2, 16, 3.5)
    return job, folder / "run"


def test_a_period_that_was_trained_on_is_never_scored_as_held_out(
    train, trained_to_day_2, tmp_path
):
    job, run = trained_to_day_2
    refusal = "go up to day=2, and day=2 is held out. Pass --holdout_periods=2"
    warm = [f"--warm_start={run}", f"--model_dir={tmp_path}/new"]
    for flags in (
        [f"--model_dir={run}"],
        [f"--model_dir={run}", "--eval_only", "--trained_on=other_rows"],
        warm,
    ):
        with pytest.raises(tpuinput.SpecError, match=refusal):
            train(*job, "--holdout_periods=3", *flags)
    only_new = [job[0], job[1] / "day=4", *job[2:], f"--model_dir={run}", "--eval_only"]
    assert train(*only_new, LAST)["label_mean"] == 4

    # A warm start on day 1 alone does not forget day 2.
    train(job[0], job[1] / "day=1", *job[2:], *warm)
    with pytest.raises(tpuinput.SpecError, match=refusal):
        train(*job, "--holdout_periods=3", warm[1], "--eval_only")


@large
def test_a_run_that_held_nothing_out_must_wait_for_a_new_period(train, trained_to_day_2, tmp_path):
    job, run = trained_to_day_2
    run = shutil.copytree(run, tmp_path / "run")
    assert train(*job, f"--model_dir={run}")["step"] == 4
    with pytest.raises(tpuinput.SpecError, match=r"up to day=4.*Add a later period"):
        train(*job, LAST, f"--model_dir={run}")
    flags = [f"--warm_start={run}", "--trained_on=other_rows"]
    assert train(*job, LAST, *flags)["label_mean"] == 4


def test_scoring_a_daily_run_never_trains_it_on_mixed_days(train, taken, tmp_path, capfd):
    config, log, order = by_period(tmp_path, "raw", DAYS[:3])
    flags = [*JAX, f"--model_dir={tmp_path}/run"]
    train(config, log, order, *flags, LAST)
    assert "trained on 48 rows, from files up to day=9\n" in capfd.readouterr().err
    assert_taken(taken, (8, 9), (10,))

    flags += ["--epochs=3", f"--predict={log}/day=10", f"--predictions={tmp_path}/scores.csv"]
    with pytest.raises(tpuinput.SpecError, match=r"trained with --order_by=day.*add --eval_only"):
        train(config, log, *flags)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert train(config, log, *flags, "--eval_only")["step"] == 4
    assert not taken["trained"]
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 1 + 24


def test_a_checkpoint_that_knows_no_period_needs_the_users_word(train, tmp_path):
    from tests.train.test_checkpoints import RELEASED

    folder = RELEASED / "checkpoint_jax_v5"
    (tmp_path / "day=1").mkdir()
    shutil.copy(folder / "rows.csv", tmp_path / "day=1")
    job = [folder / "job.toml", tmp_path, "--order_by=day", LAST]
    job += [f"--model_dir={folder}", "--eval_only"]
    with pytest.raises(tpuinput.SpecError, match="from day=1 on, pass --trained_on=other_rows"):
        train(*job)
    metrics = json.loads((folder / "metrics.json").read_text()) | {"split": "holdout_periods"}
    assert train(*job, "--trained_on=other_rows") == near(metrics)


@large
def test_periods_of_another_length_do_not_pass_for_later_ones(train, tmp_path):
    train(*by_period(tmp_path, "prepared"), *JAX, f"--model_dir={tmp_path}/run")
    tpuinput.prepare(tmp_path / "job.toml", tmp_path / "log", tmp_path / "h", period="1h", steps=10)
    job = [tmp_path / "h/config.toml", tmp_path / "h/data", "--order_by=period", *JAX, LAST]
    with pytest.raises(tpuinput.SpecError, match="does not record which of these periods"):
        train(*job, f"--warm_start={tmp_path}/run")


@pytest.mark.parametrize(
    ("flags", "kind", "message"),
    [
        ([LAST], UsageError, "needs --order_by"),
        ([LAST, "--order_by=day", "--holdout=0.1"], UsageError, "--holdout or --holdout_periods"),
        ([LAST, "--order_by=day", "--eval_files=x"], UsageError, "or --eval_files, not both"),
        ([LAST, "--order_by=day", "--trained_on=raw"], UsageError, "--trained_on is for"),
        ([LAST, "--order_by=week"], tpuinput.SpecError, 'folder such as "week=1"'),
        (
            ["--holdout_periods=4", "--order_by=day"],
            tpuinput.SpecError,
            "needs 5 values of day, with one to train on, and the files have 4. Pass "
            "--holdout_periods=3",
        ),
    ],
)
def test_wrong_calls(train, tmp_path, flags, kind, message):
    with pytest.raises(kind, match=message):
        train(*write_days(tmp_path), *flags)


@pytest.mark.parametrize("split", [[LAST], ["--eval_files={}/day=11"]])
def test_the_limits_hold_for_the_longer_histories_of_the_evaluation(tmp_path, split):
    config, log = write_days(tmp_path)
    config.write_text(config.read_text().replace("length = 3", "length = 64"))
    (log / "day=11/rows.csv").write_text(
        "number,user,shop,time,liked\n" + "".join(f"4,0,0,{10**6 + n},0\n" for n in range(96))
    )
    files = log if split == [LAST] else f"{log}/day=[89]"
    flags = [*JAX, "--rehearse", "--order_by=day", split[0].format(log)]
    job = with_fitted_limits(with_first_rows(loaded_job(config, files, *flags)))
    batches = list(RowSelection.for_evaluation(job).reader())
    assert max(batch["lengths"]["seen"].max() for batch in batches) == 64
    for batch in batches:
        tpuinput.pack(job.plan, batch["features"], mask=batch["mask"])


def test_the_flag_reaches_a_jobsets_pods(capfd, tmp_path):
    config, _ = write_days(tmp_path)
    flags = [*JAX, "--tpu=v5p-16", "--global_batch_size=32", "--order_by=day", LAST]
    command = printed_by(capfd, config, "/mnt/shared/log", *flags).command()
    options, _, _ = parsed(*command[3:])
    assert (options.holdout_periods, options.order_by) == (1, ["day"])


@large
@pytest.mark.parametrize(("kind", "framework"), [("raw", "tensorflow"), ("prepared", "jax")])
def test_two_hosts_hold_out_what_one_does(train, tmp_path, kind, framework):
    job = [*by_period(tmp_path, kind), *JAX, f"--framework={framework}", "--holdout_periods=2"]
    job.append(f"--model_dir={tmp_path}/run")
    done = script("launch_local", 2, *job)
    assert done.returncode == 0, done.stderr[-4000:]
    found = json.loads(done.stdout)
    assert (found["step"], found["rows"]) == (4, 48)
    assert train(*job, "--eval_only") == near(found)
