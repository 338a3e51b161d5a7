"""`tpuinput launch --install`: the pinned list, and what an install leaves on a host."""

import os
import re
import shutil
import signal
import subprocess
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import ROOT
from tests.install.environments import Environment, build_checkout
from tests.launch.cloud import Cloud, find_python, wait_until
from tests.libtpu_envs import offline
from tpuinput._launch.host.install import REQUIREMENTS

# It notes its calls, and makes an "environment" whose Python is the stand-in. Files in the cloud's
# folder make its last step fail or wait.
UV = """
echo "$@" >> "$STAND_IN_CLOUD/uv-calls"
case "$*" in
  *" venv "*) mkdir -p env/bin && cp "$STAND_IN_CLOUD/bin/new python" env/bin/python ;;
  *--no-build-isolation*)
    while test -e "$STAND_IN_CLOUD/slow"; do touch "$STAND_IN_CLOUD/waiting"; sleep 0.1; done
    test ! -e "$STAND_IN_CLOUD/fail" ;;
esac
"""
# Runs the hosts' code. The install needs the network, but its trial import gets none.
IMPORT_OFFLINE = """
import os, runpy, sys
_, offline, *sys.argv = sys.argv
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
from host import install
def child(command, real=install.child, **options):
    if command[1] == "-c":
        open(os.environ["STAND_IN_CLOUD"] + "/imported-offline", "w").close()
        command = [*offline.split(), *command]
    return real(command, **options)
install.child = child
runpy.run_path(sys.argv[0], run_name="__main__")
"""
IN_THE_ENVIRONMENT = """
from importlib import metadata
import tensorflow as tf, tpuinput as t, tpuinput.tf
from tpuinput.keras import TPUEmbedding
plan = t.Plan(t.FeatureSpec(t.TableSpec("t", 9, 8)), t.Topology(1, 1, 2), global_batch_size=2)
pack = tpuinput.tf.pack(t.fit_limits(plan, [[4, 7]]))
csr = next(iter(tf.data.Dataset.from_tensors([4, 7]).apply(pack)))["t"][0]
owners = set(metadata.packages_distributions()["tensorflow"])
print(*owners, tf.__version__, int(csr.sorted_token_ids[0]))
"""


def requirements(text):
    lines = filter(None, (line.partition("#")[0].strip() for line in text.splitlines()))
    return list(map(Requirement, lines))


def pins(text):
    return {canonicalize_name(one.name): str(one.specifier) for one in requirements(text)}


LIST = REQUIREMENTS["tensorflow"]
PINS = pins(LIST.read_text())


def test_the_list_pins_one_tensorflow_and_all_that_the_project_needs():
    assert all(pin.startswith("==") and "*" not in pin for pin in PINS.values())
    family = {name for name in PINS if name.startswith(("tensorflow", "tf-"))}
    assert family == {"tensorflow-tpu", "tensorflow-recommenders", "tf-keras"}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    wanted += [*project["project"]["optional-dependencies"]["tf"]]
    wanted.append(LIST.with_suffix(".in").read_text())
    for one in requirements("\n".join(wanted)):
        name = "tensorflow-tpu" if one.name == "tensorflow" else canonicalize_name(one.name)
        assert PINS[name].removeprefix("==") in one.specifier, one


def test_the_list_for_jax_pins_all_that_it_needs_and_no_tensorflow():
    pinned = pins(REQUIREMENTS["jax"].read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["jax"], "libtpu"]
    wanted.append(REQUIREMENTS["jax"].with_suffix(".in").read_text())
    for one in requirements("\n".join(wanted)):
        assert pinned[canonicalize_name(one.name)].removeprefix("==") in one.specifier, one
    assert not [name for name in pinned if "tensorflow" in name]


def wheel_of(folder, name, file, text):
    """Writes a wheel with the pinned version and one file, in whose path {} is the release."""
    version = PINS[name].removeprefix("==")
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    entry = zipfile.ZipInfo(file.format(f"{name}-{version}"))
    entry.external_attr = 0o100755 << 16
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(entry, text)
        wheel.writestr(f"{info}/RECORD", "")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
    return path


@pytest.fixture
def cloud(tmp_path):
    with Cloud(tmp_path, 1) as cloud:
        wheel_of(tmp_path, "uv", "{}.data/scripts/uv", f"#!/bin/sh{UV}")
        cloud.environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
        cloud.program("c++", "")
        cloud.program("python3.12", "exit 1")
        broken = 'test ! -e "$STAND_IN_CLOUD/broken"; exit'
        cloud.program(
            "new python",
            f'case "$2" in "import tpuinput."*) {broken} ;; esac; exec "{cloud.python}" "$@"',
        )
        yield cloud


def state_of(cloud):
    return cloud.hosts[0] / "tpuinput-job/.tpuinput"


def test_later_launches_use_the_installed_environment(cloud, job_files):
    assert cloud.launch("--install", "--dry_run", python=False).stdout.count("\n") == 4
    assert not cloud.calls()
    result = cloud.launch("--install", *job_files, python=False)
    assert result.returncode == 0 and "has changed since" not in result.stderr, result.stderr
    venv, packages, ours = (cloud.folder / "uv-calls").read_text().splitlines()
    assert "--python 3.12 --managed-python" in venv
    assert "--no-deps" in packages and "--no-deps" in ours
    assert not list(state_of(cloud).glob("source/**/*.so"))

    (cloud.hosts[0] / "train.json").unlink()
    (state_of(cloud) / "env/checkout.sha256").write_text("of another checkout")
    later = cloud.launch(*job_files, python=False)
    assert later.returncode == 1 and "has changed since --install" in later.stderr
    assert not (cloud.hosts[0] / "train.json").exists()
    anyway = re.search(r"pass (--python=\S+)\.", later.stderr)[1]
    assert cloud.launch(*job_files, anyway, python=False).returncode == 0
    assert cloud.seen("train")["files"] == job_files[1:]
    assert 'Cannot train with "absent"' in cloud.launch(*job_files, "--python=absent").stderr


@pytest.mark.large
def test_only_a_whole_environment_replaces_the_one_in_use(cloud, job_files):
    link, builds = state_of(cloud) / "env", state_of(cloud) / "builds"
    (cloud.folder / "fail").touch()
    result = cloud.launch("--install", *job_files, python=False)
    assert result.returncode == 1 and "Compiling tpuinput failed" in result.stderr
    assert not link.exists() and not list(builds.iterdir())
    assert not (cloud.hosts[0] / "train.json").exists()
    (cloud.folder / "fail").unlink()
    assert cloud.launch("--install", python=False).returncode == 0
    first = link.resolve()

    (cloud.folder / "broken").touch()
    assert "Importing tpuinput" in cloud.launch("--install", python=False).stderr.split("error:")[1]
    (cloud.folder / "broken").rename(cloud.folder / "slow")
    launcher = cloud.start("--install", python=False)
    wait_until((cloud.folder / "waiting").exists)
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait(60) == 130
    assert link.resolve() == first and list(builds.iterdir()) == [first.parent]

    (cloud.folder / "slow").unlink()
    assert cloud.launch("--install", python=False).returncode == 0
    assert link.resolve() != first and list(builds.iterdir()) == [link.resolve().parent]


def test_jax_gets_its_own_list(cloud):
    assert cloud.launch("--install", "--framework=jax", python=False).returncode == 0
    assert "requirements-jax.txt" in (cloud.folder / "uv-calls").read_text()


def test_a_host_with_no_compiler_says_what_to_install(cloud):
    cloud.environment["CXX"] = "absent"
    result = cloud.launch("--install", python=False)
    assert result.returncode == 1 and "apt-get install -y g++" in result.stderr


@pytest.fixture
def empty_libtpu(tmp_path):
    """uv's setting that puts an empty wheel in libtpu's place, so that nothing can load it."""
    path = wheel_of(tmp_path, "libtpu", "libtpu/__init__.py", "")
    (tmp_path / "overrides.txt").write_text(f"libtpu @ {path.as_uri()}\n")
    return {"UV_OVERRIDE": str(tmp_path / "overrides.txt")}


@pytest.mark.large
def test_the_list_resolves_to_itself(empty_libtpu):
    uv = shutil.which("uv") or pytest.skip("needs uv")
    command = [uv, "pip", "compile", LIST, "--excludes", "-", "--python-version", "3.12"]
    command += ["--python-platform", "x86_64-manylinux_2_31"]
    done = subprocess.run(
        command, input="tensorflow", env=os.environ | empty_libtpu, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert pins(done.stdout) == PINS | {"libtpu": ""}


@pytest.mark.large
@pytest.mark.parametrize("launcher", ["checkout", "wheel"])
def test_a_real_install_from_python_3_10(tmp_path, empty_libtpu, launcher):
    with Cloud(tmp_path, 1) as cloud:
        if launcher == "wheel":
            laptop = Environment(tmp_path)
            laptop.install(build_checkout(tmp_path / "dist"))
            cloud.launcher = [laptop.python.with_name("tpuinput"), "launch"]
        cloud.alias("python3", find_python("3.10"), "-E", "-c", IMPORT_OFFLINE, " ".join(offline()))
        cloud.alias("python3.12", find_python("3.12"))
        cloud.environment |= empty_libtpu
        result = cloud.launch("--install", python=False, timeout=3000)
    assert result.returncode == 0, result.stderr[-4000:]
    assert (tmp_path / "imported-offline").exists()

    environment = state_of(cloud) / "env"
    uv = environment / "bin/uv"
    check = subprocess.run([uv, "pip", "check", "-p", environment], capture_output=True, text=True)
    faults = [line for line in check.stderr.splitlines() if " requires " in line]
    assert len(faults) == 2 and all("requires `tensorflow>" in line for line in faults), faults
    settings = {"TPU_SKIP_MDS_QUERY": "1", "TPU_LOAD_LIBRARY": "0", "TF_USE_LEGACY_KERAS": "1"}
    done = subprocess.run(
        [*offline(), environment / "bin/python", "-c", IN_THE_ENVIRONMENT],
        cwd=tmp_path,
        env=settings,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == ["tensorflow_tpu", "2.19.1", "2"], done.stderr[-4000:]
