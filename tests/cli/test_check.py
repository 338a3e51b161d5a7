import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.samples import CONFIGS, written
from tpuinput import CapacityError

CRITEO, MOVIELENS = CONFIGS / "criteo.toml", CONFIGS / "movielens.toml"


@pytest.fixture
def limits(cli, tmp_path):
    data = written(tmp_path, "userId,movieId,rating\n1,2,3\n")
    assert cli("profile", MOVIELENS, data, "--out", tmp_path / "limits.json").code == 0
    return tmp_path / "limits.json"


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_configs_are_fit_to_launch(cli, path, tmp_path):
    if "vocabulary" in path.name:  # As its first lines say.
        path = shutil.copy(path, tmp_path)
        data = written(tmp_path, "userId,movieId,rating\n1,2,3\n")
        assert cli("vocabulary", path, data).code == 0
    run = cli("check", path, "--optimizer=adagrad")
    assert (run.code, run.out.splitlines()[-1], run.err) == (
        0,
        "Fit to launch, but it may overflow.",
        "",
    )
    assert "warn limits There are no limits" in run.words


def test_every_failure_shows_with_a_fix_that_works(cli):
    run = cli(
        "check", CRITEO, "--tpu=v6e-4", "--optimizer=adam", "--global_batch_size=100", "--json"
    )
    batch, memory = run.json["checks"]
    assert (run.code, run.json["ok"], batch["ok"], memory["ok"]) == (1, False, False, False)
    assert "96 and 104" in batch["message"] and batch["message"] in run.err
    assert "Use v6e-16 or larger" in memory["message"]
    codes = [cli("check", CRITEO, "--tpu", t, "--optimizer=adam").code for t in ("v6e-8", "v6e-16")]
    assert codes == [1, 0]


def test_limits_must_match_the_job(cli, limits):
    assert cli("check", MOVIELENS, "--limits", limits, "--limits", limits).out.endswith("launch.\n")
    run = cli("check", MOVIELENS, "--limits", limits, "--tpu=v5p-16")
    assert run.code == 1 and "FAIL limits" in run.words and "profile --out" in run.err
    assert "Each step sends a core" in cli("plan", MOVIELENS, "--limits", limits).words


def test_compile_hands_the_fitted_plan_to_the_compile_check(cli, limits, monkeypatch):
    def compile_check(plan, tpu, *, optimizer):
        assert (tpu, set(plan.limits)) == ("v5p-8", {"users", "movies"})
        if optimizer == "adam":
            raise CapacityError('stack "users" is too large.')
        return SimpleNamespace(compiler="libtpu 1", seconds=2.0, hbm_bytes_per_core=2**20)

    monkeypatch.setitem(sys.modules, "tpuinput.jax", SimpleNamespace(compile_check=compile_check))
    call = ("check", MOVIELENS, "--compile", "--limits", limits)
    assert "ok compile libtpu 1 compiled" in cli(*call).words
    refused = cli(*call, "--optimizer=adam")
    assert refused.code == 1 and 'FAIL compile stack "users" is too large' in refused.words
    assert "needs limits" in cli(*call[:3]).err
    monkeypatch.setitem(sys.modules, "tpuinput.jax", None)
    assert "tpuinput[compile]" in cli(*call).err
