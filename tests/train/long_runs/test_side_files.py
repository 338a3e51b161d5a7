"""A run goes on with a newer side table, but not with other statistics or other features."""

import shutil

import pytest

import tpuinput
from tests.released.objects import HERE


@pytest.fixture
def run(train, tmp_path, monkeypatch):
    shutil.copytree(HERE / "derived", tmp_path / "job")
    monkeypatch.chdir(tmp_path / "job")

    def call(epochs, *job):
        flags = ["--framework=jax", "--model_dir=run", "--eval_files=rows.csv", "--hidden_units=2"]
        return train(*(job or ("job.toml", "rows.csv")), *flags, f"--epochs={epochs}")

    return call


def test_what_may_change_between_two_starts(run, capfd):
    def edited(name, old, new):
        with open(name) as file:
            before = file.read()
        with open(name, "w") as file:
            file.write(before.replace(old, new))

    assert run(1)["step"] == 1
    assert (
        "warning: 33% of a sample's rows have no match in [joins.films]" in capfd.readouterr().err
    )
    for name, old, new, message in [
        ("statistics.json", "4.0", "4.5", "other figures than statistics.json now has"),
        ("job.toml", '"hour" }', '"hour", time_unit = "ms" }', "time_unit = 's'"),
        ("job.toml", '["genres", "price"]', '["price", "genres"]', "cross"),
        ("job.toml", 'key = "film"', 'key = { row = "film" }', "key of"),
    ]:
        edited(name, old, new)
        with pytest.raises(tpuinput.SpecError, match=message):
            run(2)
        edited(name, new, old)
    edited("films.csv", "20,Drama,6\n", "20,Drama,6\n30,Comedy,3\n")
    capfd.readouterr()
    assert run(2)["step"] == 2
    assert "no match" not in capfd.readouterr().err


def test_scoring_and_exporting_warn_of_a_spoiled_side_table(run, train, capfd):
    run(1)
    with open("films.csv", "w") as file:
        file.write("film,genres,price\nf10,Drama,2\nf20,Drama,oops\n")
    capfd.readouterr()
    train("job.toml", "--model_dir=run", "--predict=rows.csv", "--export=model")
    told = capfd.readouterr().err
    assert "100% of a sample's rows have no match" in told and "cell 'f10'" in told
    assert "[joins.films] has 1 row with a bad cell" in told and "films.csv, line 3" in told


def test_a_model_of_prepared_data_scores_raw_rows(run, train):
    flags = ["--framework=jax", "--model_dir=run"]
    train("prepared/config.toml", "prepared/data", *flags)
    prepared = train("prepared/config.toml", *flags, "--predict=prepared/data")
    raw = train("job.toml", *flags, "--predict=rows.csv")
    assert sorted(raw.splitlines()) == sorted(prepared.splitlines()) and raw.count("\n") == 4


def test_a_misspelled_where_value_gets_a_warning(train, tmp_path, capfd):
    (tmp_path / "log.csv").write_text("user,film,at,kind,y\n1,2,2024-05-06,like,1\n")
    (tmp_path / "job.toml").write_text("""
        global_batch_size = 4
        data = { label = "y", time = "at" }
        histories.seen = { by = "user", length = 2, where = { kind = ["like", "Buy"] } }
        tables.films = { vocabulary_size = 8, dim = 2 }
        features.past = { table = "films", column = "seen.film" }
    """)
    train(str(tmp_path / "job.toml"), str(tmp_path / "log.csv"), "--framework=jax", "--epochs=1")
    assert """lists 'Buy' for column "kind\"""" in capfd.readouterr().err
