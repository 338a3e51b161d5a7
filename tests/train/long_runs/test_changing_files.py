"""A run that meets new days, bad rows and changed files."""

import re
import shutil

import numpy as np
import pytest

import tpuinput
from tests.samples import written
from tests.train.runs import ONE_FEATURE, weights_in

WORDS = ONE_FEATURE.replace("vocabulary_size = 50", 'vocabulary = "words.txt"')
ODD_LABELS = {4500: "", 4600: 2}
frameworks = pytest.mark.parametrize("framework", ["tensorflow", "jax"])


def add_day(log, day, words):
    (log / f"day={day}").mkdir(parents=True)
    written(log / f"day={day}", "row,label\n" + "".join(f"{x},1\n" for x in words * 10))


def table_in(folder):
    (table,) = (value for key, value in weights_in(folder).items() if "/rows/.ATTRIBUTES" in key)
    return table


@frameworks
def test_yesterdays_command_trains_on_todays_folder_alone(train, tmp_path, capsys, framework):
    config, log, run = written(tmp_path, WORDS, "job.toml"), tmp_path / "log", tmp_path / "run"
    flags = ["--order_by=day", "--epochs=1", f"--model_dir={run}", f"--framework={framework}"]

    def day(number, words):
        add_day(log, number, words)
        tpuinput.build_vocabularies(config, log, extend=True)
        return train(config, log, *flags)

    assert day(2, "ab")["step"] == 2
    before = shutil.copytree(run, tmp_path / "before")
    found = day(10, "cde")
    assert (found["step"], found["rows"]) == (4, 50)
    if framework == "tensorflow":  # The old ids are not in the new day.
        np.testing.assert_array_equal(table_in(run)[:3], table_in(before))
        capsys.readouterr()
        assert train(config, log, *flags)["step"] == 4
        assert "no new row has arrived" in capsys.readouterr().err
        with pytest.raises(tpuinput.SpecError, match="with --seed=0, and now it is 5"):
            train(config, log, *flags, "--seed=5")
        shutil.rmtree(log / "day=2")
        with pytest.raises(tpuinput.SpecError, match=r"day=2/data\.csv .* is gone.*--warm_start"):
            train(config, log, *flags)


@frameworks
def test_the_advice_for_a_missing_label_works(train, tmp_path, capsys, framework):
    lines = [f"{n % 50},{ODD_LABELS.get(n, n % 2)}\n" for n in range(5000)]
    text = ONE_FEATURE.replace("= 16", "= 1000")
    config, rows = (
        written(tmp_path, text, "job.toml"),
        written(tmp_path, "row,label\n" + "".join(lines)),
    )
    run = tmp_path / "run"
    flags = ["--epochs=1", "--shuffle_buffer_size=0", f"--framework={framework}"]
    flags += ["--checkpoint_every=2", f"--model_dir={run}"]
    with pytest.raises(tpuinput.BatchError, match=r'line 4502.*on_bad_row = "skip"'):
        train(config, rows, *flags)

    if framework == "tensorflow":  # This user removes the row instead.
        (tmp_path / "mended").mkdir()
        mended = written(tmp_path / "mended", re.sub(r"\n0,2?(?=\n)", "", rows.read_text()))
        with pytest.raises(tpuinput.SpecError, match=f"has changed.*--warm_start={run} and a new"):
            train(config, mended, *flags)
        again = f"--warm_start={run}", f"--model_dir={tmp_path}/new"
        assert train(config, mended, *flags, *again)["rows"] == 4998

    config.write_text(f'data.on_bad_row = "skip"\n{text}')
    capsys.readouterr()
    with pytest.warns(UserWarning, match="line 4502") as warned:
        found = train(config, rows, *flags)
    assert any(re.search(r"line 4602.*a binary label", str(one.message)) for one in warned)
    assert (found["step"], found["rows"], found["bad_rows"]) == (5, 4998, 2)
    said = capsys.readouterr().err
    assert "4 steps into epoch 1" in said and "skipped 2 bad rows" in said
