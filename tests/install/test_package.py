"""What `import tpuinput` costs, and that the package works away from the checkout."""

import json
import shutil
import sys
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT
from tests.install.environments import (
    EXTRAS,
    GIT_URL,
    PYPROJECT,
    Environment,
    attempt,
    build_wheel,
    lower_bounds,
    run,
)
from tests.launch.cloud import Cloud
from tests.libtpu_envs import UV
from tpuinput._launch.sources import digest

PROJECT_FILES = ("pyproject.toml", "CMakeLists.txt", "README.md")
SMOKE_TEST = """
import tpuinput as t
plan = t.Plan(t.FeatureSpec(t.TableSpec("t", 9, 8)), t.Topology(1, 1, 2), global_batch_size=2)
print(t.pack(t.fit_limits(plan, [[4, 7]]), [4, 7]).buffers["t"].embedding_ids[0, 0], t.__file__)
"""


def assert_works(environment):
    first_row, location = environment.run("python", "-c", SMOKE_TEST).split(maxsplit=1)
    assert first_row == "2" and location.startswith(str(environment.folder))
    (environment.folder / "rows.tsv").write_text("\t".join(["1"] * 40) + "\n")
    command = ["profile", ROOT / "configs/criteo.toml", "rows.tsv", "--json"]
    assert json.loads(environment.run("tpuinput", *command))["rows"] == 1
    assert "--rehearse" in environment.run("tpuinput", "train", "--help")


def test_the_import_loads_no_framework():
    loaded = run(sys.executable, "-c", "import sys, tpuinput; print(*sys.modules)").split()
    heavy = {"tensorflow", "keras", "jax", "pyarrow", "matplotlib", "rich", "absl"}
    assert "tpuinput._pack._kernel" in loaded and not heavy.intersection(loaded)


def test_the_wheel_is_typed_and_holds_all_that_builds_it(wheel):
    archive = zipfile.ZipFile(wheel)
    names = set(archive.namelist())
    assert "tpuinput/py.typed" in names
    for pattern in ("*.cc", "*.h", "CMakeLists.txt", "requirements*.txt"):
        sources = {str(path.relative_to(ROOT)) for path in (ROOT / "tpuinput").rglob(pattern)}
        assert sources and sources <= names, pattern
    for name in PROJECT_FILES:
        assert archive.read(f"tpuinput/_launch/project/{name}") == (ROOT / name).read_bytes()
    assert not [name for name in names if name.endswith((".pyc", ".bazel"))]


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("installed"))
    environment.install(wheel)
    return environment


def test_a_copy_installed_from_the_wheel(installed):
    assert_works(installed)


def test_training_with_no_extra_names_the_one_to_install(installed, tmp_path):
    (tmp_path / "rows.csv").write_text("userId,movieId,rating\n1,2,3\n")
    job = ROOT / "configs/movielens.toml", tmp_path / "rows.csv"
    done = attempt(installed.python.with_name("tpuinput"), "train", *job)
    assert done.returncode == 1 and done.stderr.endswith('pip install "tpuinput[tf]".\n')


def test_an_installed_copy_gives_the_hosts_what_a_checkout_does(installed, tmp_path):
    with Cloud(tmp_path, 1) as cloud:
        cloud.launcher = [installed.python.with_name("tpuinput"), "launch"]
        cloud.environment["CXX"] = "absent"  # The hosts stop before they build.
        assert "no C++ compiler" in cloud.launch("--install", python=False).stderr
    assert f"--digest={digest('tensorflow')}" in " ".join(cloud.calls()[-2])
    tree = cloud.hosts[0] / "tpuinput-job/.tpuinput/source"
    sources = [
        path
        for kind in ("*.cc", "*.h", "*.py", "*.txt")
        for path in (ROOT / "tpuinput").rglob(kind)
    ]
    for path in [*(ROOT / name for name in PROJECT_FILES), *sources]:
        assert (tree / path.relative_to(ROOT)).read_bytes() == path.read_bytes()


@pytest.mark.large
def test_a_copy_installed_from_git(tmp_path):
    environment = Environment(tmp_path)
    environment.install(GIT_URL)
    assert_works(environment)


@pytest.mark.large
def test_a_copy_that_pip_installed_from_the_sdist(tmp_path):
    run(*UV, "build", "--sdist", "--python", sys.executable, "--out-dir", tmp_path, ROOT)
    environment = Environment(tmp_path)
    environment.run("python", "-m", "ensurepip")
    environment.run("python", "-m", "pip", "install", *tmp_path.glob("*.tar.gz"))
    assert_works(environment)


@pytest.mark.large
def test_the_wheel_builds_again_from_its_own_files(wheel, tmp_path):
    archive, tree = zipfile.ZipFile(wheel), tmp_path / "tree"
    sources = [name for name in archive.namelist() if not name.endswith(".so")]
    archive.extractall(tree, [name for name in sources if name.startswith("tpuinput/")])
    for name in PROJECT_FILES:
        shutil.copy(tree / "tpuinput/_launch/project" / name, tree)
    again = build_wheel(tree, tmp_path / "dist")
    assert sorted(zipfile.ZipFile(again).namelist()) == sorted(archive.namelist())
    environment = Environment(tmp_path)
    environment.install(again)
    assert_works(environment)


@pytest.mark.large
def test_the_demo_makes_its_own_environment_and_data(tmp_path):
    output = run(ROOT / "scripts/demo", cwd=tmp_path)
    assert "synthetic" in output and "1,000,000 rows" in output and "typo.tsv, line 742" in output
    shown = output[output.index("1. The first rows") :].splitlines()
    assert len(shown) <= 24 and max(map(len, shown)) <= 80


def test_the_test_extra_holds_no_pin_that_users_need():
    for_users = [line for name, lines in EXTRAS.items() if name != "test" for line in lines]
    names = {Requirement(line).name for line in PYPROJECT["project"]["dependencies"] + for_users}
    assert names & {Requirement(line).name for line in EXTRAS["test"]} == {"tpuinput"}


def write_empty_wheel(folder, name, version, *metadata):
    stem = f"{name.replace('-', '_')}-{version}"
    header = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as archive:
        archive.writestr(f"{stem}.dist-info/METADATA", "\n".join([*header, *metadata]))
        archive.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0")


def test_the_compile_extra_fails_at_once_without_libtpu(wheel, tmp_path):
    """pip resolves from a folder of empty packages. As on PyPI, an old JAX needs no libtpu."""
    others = lower_bounds(PYPROJECT["project"]["dependencies"] + EXTRAS["jax"])
    oldest_jax = others.pop("jax")
    for name, version in others.items():
        write_empty_wheel(tmp_path, name, version)
    write_empty_wheel(tmp_path, "jax", "0.2.15")
    for version in (oldest_jax, "0.12.1"):
        needs = ["Provides-Extra: tpu", 'Requires-Dist: libtpu; extra == "tpu"']
        write_empty_wheel(tmp_path, "jax", version, *needs)
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--dry-run"]
    command += ["--ignore-installed", "--no-index", "--find-links", tmp_path, f"{wheel}[compile]"]

    done = attempt(*command)
    assert done.returncode and "libtpu" in done.stderr
    assert f"jax-{oldest_jax}" not in done.stdout and "jax-0.2.15" not in done.stdout

    write_empty_wheel(tmp_path, "libtpu", "0.0.53")
    assert {"jax-0.12.1", "libtpu-0.0.53"} <= set(run(*command).splitlines()[-1].split())
