"""Each extra by itself, outside the checkout, at its newest and at its lowest versions."""

import functools
import json
import shutil

import pytest
from packaging.version import Version

from tests.conftest import ROOT
from tests.install.environments import (
    EXTRAS,
    GIT_URL,
    PYPROJECT,
    THIS_PYTHON,
    Environment,
    build_wheel,
    find_python,
    lower_bounds,
)

pytestmark = pytest.mark.large

OLDEST_PYTHON = "3.11"
# `compile` adds only libtpu to `jax`, and the tests of the compile check install it.
INSTALLS = [
    ("wheel", "3.11"),
    ("wheel", "3.12"),
    ("git", "3.11"),
    ("git", "3.12"),
    ("lowest", OLDEST_PYTHON),
]
DOT = """
import flax.linen as nn

class Dot(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        return nn.Dense(1)(inputs["embeddings"]["user"] * inputs["embeddings"]["movie"])
"""
SERVES = """
import numpy as np, tpuinput.jax
scores = tpuinput.jax.load_model("model")({"userId": [1, 4], "movieId": [2, 5]})
np.testing.assert_allclose(scores, np.loadtxt("p.csv", skiprows=1), rtol=1e-4)
"""
every_install = pytest.mark.parametrize(("kind", "release"), INSTALLS)


@pytest.fixture(scope="module")
def wheel_for(wheel, tmp_path_factory):
    @functools.cache
    def build(release):
        if release == THIS_PYTHON:
            return wheel
        python, folder = find_python(release), tmp_path_factory.mktemp("wheel")
        # Every other build takes the newest build tools.
        lowest = lower_bounds(PYPROJECT["build-system"]["requires"])
        pins = folder / "pins.txt"
        pins.write_text("".join(f"{name}=={version}\n" for name, version in lowest.items()))
        return build_wheel(ROOT, folder, "--build-constraints", pins, python=python)

    return build


@pytest.fixture
def install(wheel_for, tmp_path):
    def install(kind, release, *extras):
        environment = Environment(tmp_path, release)
        source = GIT_URL if kind == "git" else wheel_for(release).as_uri()
        package = f"tpuinput[{','.join(extras)}] @ {source}"
        if kind == "lowest":
            # What a wheel requires is not direct to uv, so the requirements are given again.
            direct = [line for extra in extras for line in EXTRAS[extra]]
            direct += PYPROJECT["project"]["dependencies"]
            environment.install("--resolution=lowest-direct", package, *direct)
            installed = environment.versions()
            for name, bound in lower_bounds(direct).items():
                assert Version(installed[name]) == Version(bound), f"{name}'s bound cannot be run"
        else:
            environment.install(package)
        print(environment.versions())
        return environment

    yield install
    shutil.rmtree(tmp_path / "env", ignore_errors=True)  # Up to 2 GB each.


def rehearsed_rmse(environment, data_dir, *flags):
    shutil.copy(ROOT / "configs/movielens.toml", environment.folder)
    job = ["movielens.toml", data_dir / "movielens/ratings.csv", "--holdout=0.2"]
    output = environment.run("tpuinput", "train", *job, "--rehearse", "--tpu=v5p-8", *flags)
    print(output)
    return json.loads(output)["rmse"]


@every_install
def test_the_jax_extra_trains_movielens(data_dir, install, kind, release):
    environment = install(kind, release, "jax")
    assert "tensorflow" not in environment.versions()
    uses = "import flax.nnx, tpuinput.jax; tpuinput.jax.emulate('v5p-8'); tpuinput.jax.install()"
    environment.run("python", "-c", uses)
    assert rehearsed_rmse(environment, data_dir, "--framework=jax") < 0.92

    (environment.folder / "dot.py").write_text(DOT)
    (environment.folder / "few.csv").write_text("userId,movieId,rating\n1,2,3\n4,5,1\n")
    flags = ["--framework=jax", "--model=dot:Dot", "--export=model", "--predict=few.csv"]
    environment.run("tpuinput", "train", "movielens.toml", "few.csv", *flags, "--predictions=p.csv")
    (environment.folder / "dot.py").unlink()
    environment.run("python", "-c", SERVES)


@every_install
def test_the_tf_extra_trains_movielens(data_dir, install, kind, release):
    environment = install(kind, release, "tf")
    assert "jax" not in environment.versions()
    uses = """
import tpuinput as t, tpuinput.keras
print(*t.keras.TPUEmbedding(t.FeatureSpec(t.TableSpec("t", 9, 8)), "sgd")([4, 7]).shape)"""
    assert environment.run("python", "-c", uses, TF_USE_LEGACY_KERAS="1").split() == ["2", "8"]
    assert rehearsed_rmse(environment, data_dir) < 0.92


@every_install
def test_the_beam_extra_counts_what_a_local_run_counts(install, tmp_path, kind, release):
    environment = install(kind, release, "beam")
    rows = "".join(f"{row % 7},{row},3.5\n" for row in range(3000))
    (tmp_path / "ratings.csv").write_text(f"userId,movieId,rating\n{rows}")
    command = ["tpuinput", "profile", ROOT / "configs/movielens.toml", "ratings.csv", "--json"]
    local = json.loads(environment.run(*command))
    on_beam = json.loads(environment.run(*command, "--runner=FnApiRunner"))
    assert on_beam["rows"] == 3000 and on_beam["features"] == local["features"]


def assert_tests_pass(environment, *arguments, **variables):
    """Runs a part of this suite on the installed copy."""
    environment.install("hypothesis", "pytest")
    for part in ("tests", "benchmarks", "configs"):
        shutil.copytree(ROOT / part, environment.folder / part)
    shutil.copy(ROOT / "pyproject.toml", environment.folder)
    environment.run("python", "-m", "pytest", "--quiet", "--tb=short", *arguments, **variables)


@pytest.mark.parametrize("kind", ["wheel", "lowest"])
def test_the_emulator_on_the_oldest_python(install, kind):
    """That Python gets an older JAX and jax-tpu-embedding than the rest of the suite runs on."""
    assert_tests_pass(install(kind, OLDEST_PYTHON, "jax", "keras-rs"), "tests/jax/emulate")


@pytest.mark.parametrize(("kind", "release"), [("lowest", OLDEST_PYTHON), ("wheel", "3.12")])
def test_the_keras_extra_trains_on_sparsecores_with_no_tensorflow(install, kind, release):
    environment = install(kind, release, "jax", "keras")
    assert "tensorflow" not in environment.versions()
    assert_tests_pass(environment, "tests/keras/keras3/test_sparsecores.py", KERAS_BACKEND="jax")


def test_every_format_on_the_lowest_arrow_and_numpy(install):
    environment = install("lowest", OLDEST_PYTHON, "tf", "beam")
    environment.install("duckdb", "google-crc32c", "pandas", "polars", "psutil")
    environment.install("flask", "flask-cors", "gcp-storage-emulator", "moto[s3]", "trustme")
    folders = ["tests/sources", "tests/parse", "tests/analysis/offline"]
    # The sanitizers build from a checkout, and PyArrow 24 cannot write the other test's tables.
    chosen = "not sanitizers and not (gives_the_parsers_rows and parquet)"
    assert_tests_pass(environment, *folders, "--ignore=tests/parse/test_fuzz.py", "-k", chosen)
