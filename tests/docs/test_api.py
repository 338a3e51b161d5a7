"""Runs the examples in the docstrings, and checks the API reference."""

import doctest
import importlib
import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.released import surface

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("tpuinput/**/*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    if name.startswith(("tpuinput.tf", "tpuinput.keras")):
        importlib.import_module("tests.tf_devices")
    examples = [one for one in doctest.DocTestFinder().find(importlib.import_module(name))]
    runner = doctest.DocTestRunner()
    for number, example in enumerate(one for one in examples if one.examples):
        shutil.copytree(ROOT / "configs", tmp_path / f"{number}/configs")
        monkeypatch.chdir(tmp_path / str(number))
        runner.run(example)
    assert runner.tries and not runner.failures


@pytest.mark.large
def test_the_reference_builds_strictly_and_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    anchors = set(
        re.findall(r'id="(tpuinput[\w.]*)"', (tmp_path / "reference/api/index.html").read_text())
    )
    for module in map(importlib.import_module, surface.MODULES):
        assert not {f"{module.__name__}.{name}" for name in module.__all__} - anchors
