import shlex

from tests.analysis.offline.logs import one_table, shop_rows, write_shop
from tests.samples import written


def test_from_a_log_to_a_job_that_is_fit_to_launch(cli, tmp_path):
    job = write_shop(tmp_path, shop_rows(2000))
    assert "tpuinput vocabulary" in cli("profile", *job).err
    assert "Counted 2,000 rows" in cli("vocabulary", *job).words
    again = cli("vocabulary", *job)
    assert again.code == 1 and "--extend" in again.err
    assert cli("vocabulary", *job, "--extend", "--json").json["tables"]["items"]["added"] == 0
    printed = cli("prepare", *job, "--out", tmp_path / "my data").out.splitlines()[-1]
    config, _, limits = shlex.split(printed)
    assert cli("check", config, limits).code == 0
    assert cli("prepare", *job).code == 2


def test_the_advice_on_unknown_values_works(cli, tmp_path):
    data = written(tmp_path, "x\n" + "".join(f"k{n % 64}\nrare{n}\n" for n in range(2000)))
    assert "oov_buckets = 16" in cli("vocabulary", one_table(tmp_path, "min_count = 2"), data).words
    config = one_table(tmp_path, "min_count = 2\noov_buckets = 16")
    assert "oov_buckets" not in cli("vocabulary", config, data, "--overwrite").out
    assert (
        cli("vocabulary", config, data, "--overwrite", "--json").json["tables"]["t"]["skew"] < 1.2
    )
