import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.samples import CONFIGS

CRITEO = CONFIGS / "criteo.toml"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([], "Give a command"),
        (["profle"], 'Did you mean "profile"'),
        (["plan"], "takes CONFIG"),
        (["plan", CRITEO, CRITEO], "takes CONFIG"),
        (["profile", CRITEO], "takes CONFIG FILE"),
        (["plan", CRITEO, "--jsn"], "Did you mean: json"),
        (["plan", CRITEO, "--compile"], "Unknown command line flag"),
        (["check", CRITEO, "--global_batch_size=many"], "global_batch_size"),
    ],
)
def test_a_wrong_call_exits_2(cli, args, message):
    run = cli(*args)
    assert (run.code, run.out) == (2, "")
    assert message in run.err


def test_flags_may_come_first_and_have_dashes(cli):
    assert cli("plan", "--global-batch-size", 64, "--json", CRITEO).json["global_batch_size"] == 64


def test_bad_input_exits_1_with_no_traceback():
    command = [sys.executable, "-m", "tpuinput", "plan", "no\x1b[2Jne.toml"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stdout) == (1, "")
    assert run.stderr.startswith("error: no\\x1b[2Jne.toml: ") and run.stderr.count("\n") == 1


def test_a_closed_standard_output_ends_quietly():
    command = f"'{sys.executable}' -m tpuinput plan configs/movielens.toml >&-"
    done = subprocess.run(command, shell=True, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
