"""What `import tpuinput` costs, and that the package works away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT

SMOKE_TEST = """
import tpuinput as t
plan = t.Plan(t.FeatureSpec(t.TableSpec("t", 9, 8)), t.Topology(1, 1, 2), global_batch_size=2)
print(t.pack(t.fit_limits(plan, [[4, 7]]), [4, 7]).buffers["t"].embedding_ids[0, 0], t.__file__)
"""


@pytest.fixture(autouse=True)
def no_other_copy(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    return done.stdout


def test_the_import_loads_no_framework():
    loaded = run(sys.executable, "-c", "import sys, tpuinput; print(*sys.modules)").split()
    heavy = {"tensorflow", "keras", "jax", "pyarrow", "matplotlib", "rich", "absl"}
    assert "tpuinput._pack._kernel" in loaded and not heavy.intersection(loaded)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(
        sys.executable, "-m", "build", "--outdir", folder, ROOT
    )  # The wheel is built from the sdist.
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }


@pytest.mark.large
def test_the_wheel_is_typed_and_holds_no_cpp(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    assert "tpuinput/py.typed" in names
    assert not [name for name in names if name.endswith((".cc", ".h"))]


@pytest.mark.large
@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installed_copy(sources, kind, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "env")
    programs = tmp_path / "env/bin"
    run(programs / "pip", "install", sources[kind])
    first_row, location = run(programs / "python", "-c", SMOKE_TEST, cwd=tmp_path).split(maxsplit=1)
    assert first_row == "2" and location.startswith(str(tmp_path))
    (tmp_path / "rows.tsv").write_text("\t".join(["1"] * 40) + "\n")
    command = ["profile", ROOT / "configs/criteo.toml", "rows.tsv", "--json"]
    assert json.loads(run(programs / "tpuinput", *command, cwd=tmp_path))["rows"] == 1


# `compile` adds only libtpu to `jax`, and the tests of the compile check install it.
USES = {
    "tf": "import tpuinput.keras; tpuinput.keras.TPUEmbedding(plan.features, 'sgd')([4, 7])",
    "jax": "import tpuinput.jax; tpuinput.jax.emulate('v5p-8'); tpuinput.jax.install()",
    "beam": "import tpuinput._analysis.runners.beam",
}


@pytest.mark.large
@pytest.mark.parametrize("kind", ["wheel", "git"])
@pytest.mark.parametrize("extra", USES)
def test_an_extra_brings_all_that_it_needs(sources, kind, extra, tmp_path):
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "env/bin/python"
    run(*uv, "venv", "--python", sys.executable, tmp_path / "env")
    source = sources[kind] if kind == "git" else sources[kind].as_uri()
    run(*uv, "pip", "install", "--python", python, f"tpuinput[{extra}] @ {source}")
    environment = os.environ | {"TF_USE_LEGACY_KERAS": "1"}
    output = run(python, "-c", SMOKE_TEST + USES[extra], cwd=tmp_path, env=environment)
    assert output.startswith(f"2 {tmp_path}")


@pytest.mark.large
def test_the_demo_makes_its_own_environment_and_data(tmp_path):
    output = run(ROOT / "scripts/demo", cwd=tmp_path)
    assert "synthetic" in output and "host 3" in output and "Packed 100,000 rows" in output
