"""Jobs with histories for each kind of TPU, before any is there."""

import pytest

import tpuinput
from tests.launch.gke.printed import launch
from tests.train.histories.days import CONFIG, JAX, by_period, write_days
from tests.train.jobs import loaded_job
from tests.train.runs import near
from tpuinput._cli.main import main

POD = ["--tpu=v5p-16", "--global_batch_size=32"]


@pytest.mark.parametrize("kind", ["raw", "prepared"])
def test_a_tensorflow_pod_is_sent_to_jax(tmp_path, capfd, kind):
    config, *_ = by_period(tmp_path, kind)
    with pytest.raises(tpuinput.SpecError, match=r"cut \[histories.seen\]. Use --framework=jax"):
        loaded_job(config, "log", *POD, "--strategy=tpu")
    assert loaded_job(config, "log", *POD, "--strategy=tpu", "--framework=jax").packs
    assert launch(capfd, config, "/mnt/shared/log", *POD)[0] == 0


@pytest.mark.parametrize("kind", ["raw", "prepared"])
def test_on_a_v5e_a_pooled_history_is_as_wide_as_it_is_long(tmp_path, kind):
    def job_of(folder, config):
        job = write_days(folder, config=config)
        if kind == "prepared":
            tpuinput.prepare(*job, folder / "ready", steps=10)
            job = [folder / "ready/config.toml", folder / "ready/data"]
        return loaded_job(*job, "--rehearse", "--tpu=v5e-4")

    assert job_of(tmp_path / "one", CONFIG).plan.features["pooled"].max_length == 3
    tags = 'tags = { table = "items", column = "seen.shop", separator = "|" }'
    with pytest.raises(tpuinput.SpecError, match=r'"tags" has rows of any length.*max_length'):
        job_of(tmp_path / "lists", CONFIG + tags)


@pytest.mark.parametrize("tpu", ["v4-8", "v5e-4", "v5p-8"])
@pytest.mark.parametrize("command", ["plan", "check"])
def test_the_commands_that_read_no_data(tmp_path, capfd, command, tpu):
    assert main([command, str(write_days(tmp_path)[0]), f"--tpu={tpu}"]) == 0
    assert tpu in capfd.readouterr().out


@pytest.mark.large
@pytest.mark.usefixtures("emulation_ends")
@pytest.mark.parametrize(
    ("framework", "kind", "tpu"),
    [
        ("tensorflow", "raw", "v5e-4"),
        ("tensorflow", "prepared", "v5e-4"),
        ("tensorflow", "prepared", "v4-8"),
        ("tensorflow", "raw", "v5p-8"),
        ("jax", "raw", "v5e-4"),
        ("jax", "prepared", "v4-8"),
        ("jax", "raw", "v5p-8"),
    ],
)
def test_a_rehearsal_ends_as_a_plain_run_does(train, tmp_path, framework, kind, tpu):
    job = [*by_period(tmp_path, kind), *JAX, f"--framework={framework}", "--holdout_periods=1"]
    assert train(*job, "--rehearse", f"--tpu={tpu}") == near(train(*job))
