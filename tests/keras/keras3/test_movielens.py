"""The first two programs of the Keras guide, on MovieLens."""

import os
import re
import shutil
import subprocess
import sys

from tests.conftest import ROOT
from tests.test_docs import save_modules


def test_the_guides_model_learns_and_scores_alike_with_no_emulator(data_dir, tmp_path):
    save_modules(ROOT / "docs/guides/keras.md", tmp_path)
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(data_dir / "movielens/ratings.csv", tmp_path)

    def run(program):
        environment = os.environ | {"TF_USE_LEGACY_KERAS": "0"}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, program], **options)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    held_out = re.findall(r"val_rmse: ([\d.]+)", run("train.py"))
    print(held_out)
    assert float(held_out[-1]) < 0.92
    run("score.py")
