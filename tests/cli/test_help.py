"""`--help` is the reference for flags, so it must describe them all, and its examples must run."""

import ast
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tpuinput._cli.main import command_of

QUICK = ["plan", "vocabulary", "statistics", "prepare", "profile", "check"]
COMMANDS = [*QUICK, "train", "launch"]
# A launch sets or refuses these flags of the trainer, and its help sends the reader there.
ONLY_FOR_TRAIN = {"strategy", "replicas", "rehearse", "predict", "predictions", "export"}


def large(*values):
    return [pytest.param(value, marks=pytest.mark.large) for value in values]


@pytest.fixture
def shell(tmp_path):
    """Runs lines of shell in a folder with the configs, the scripts and a small ratings.csv."""
    for folder in ("configs", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    rows = (f"{n % 610 + 1},{n * 7 % 900},{n % 5 + 1}.0,{10**9 + n}\n" for n in range(2048))
    (tmp_path / "ratings.csv").write_text("userId,movieId,rating,timestamp\n" + "".join(rows))
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

    def run(lines):
        done = subprocess.run(
            ["bash", "-ec", lines],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_has_a_summary_the_usage_and_the_exit_codes_in_100_columns(cli, command):
    run = cli(*command.split(), "--help")
    assert (run.code, run.err) == (0, "")
    assert re.match(r"[A-Z].{30,}\.\n\n", run.out)
    assert "Usage:" in run.out and "Exit codes:" in run.out
    assert max(map(len, run.out.splitlines())) <= 100
    assert not re.search(r"<\w+\||repeat this option|no help available|flagfile", run.out)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_described_once_with_its_default(cli, command):
    flags = command_of(command)[1]
    listing = cli(command, "--help").out.partition("Usage:")[2].partition("Example:")[0]
    found = re.findall(r"(?m)^  --(\w+) +(.*(?:\n {24}.*)*)", listing)
    expected = set(flags) - {"beam_flags"} - (ONLY_FOR_TRAIN if command == "launch" else set())
    assert sorted(name for name, _ in found) == sorted(expected)
    for name, text in found:
        flag, words = flags[name], " ".join(text.split())
        description, _, default = words.partition("Default: ")
        assert len(description.split()) >= 4, name
        assert default or flag.default is False or words.startswith("Required."), name
        if flag.default and not flag.boolean:
            assert str(flag.default_unparsed) in default, name
        assert all(choice in words for choice in getattr(flag.parser, "enum_values", ())), name


@pytest.mark.parametrize("command", [*QUICK, *large("", "train", "launch")])
def test_the_example_runs(cli, shell, command):
    example = cli(*command.split(), "--help").out.partition("\nExample:\n")[2]
    assert f"tpuinput {command}" in example
    shell(example)


@pytest.mark.parametrize("script", ["launch_tpu", *large("train.py", "launch_local")])
def test_a_scripts_example_runs(shell, script):
    docstring = ast.get_docstring(ast.parse((ROOT / "scripts" / script).read_text()))
    example = re.search("Example: `(.*)`", docstring)[1]
    assert example.startswith(f"scripts/{script} ")
    shell(example)
