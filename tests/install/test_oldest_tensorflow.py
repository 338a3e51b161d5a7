"""The TensorFlow tests, on the release that `launch_tpu --install` puts on the hosts."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.libtpu_envs import copy_code, python_of


@pytest.mark.large
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="TensorFlow 2.19 ends at Python 3.12")
@pytest.mark.parametrize(
    "tests", ["tests/tf", "tests/keras", "tests/meaning", "tests/train/test_train.py"]
)
def test_on_tensorflow_2_19(tests):
    python = python_of("tensorflow-2.19")
    code = python.parents[1] / "code"
    shutil.rmtree(code, ignore_errors=True)
    copy_code(code)
    # Not PYTHONPATH, which some tests replace for the programs that they run.
    site = next(python.parents[1].glob("lib/python*/site-packages"))
    (site / "tpuinput.pth").write_text(str(code))
    done = subprocess.run(
        [python, "-m", "pytest", "--quiet", "--tb=short", tests],
        cwd=code,
        env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
