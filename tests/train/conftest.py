import io
import json
import os
from unittest import mock

import pytest

from tests.train.jobs import RUN, job_files, parsed  # noqa: F401
from tpuinput._train import main


@pytest.fixture(scope="session")
def train():
    """Runs `tpuinput train` in this process, which saves loading a framework again."""
    from tests import tf_devices  # noqa: F401

    def call(*arguments):
        results = io.BytesIO()
        with mock.patch.dict(os.environ):
            main.train(*parsed(*arguments), results)
        text = results.getvalue().decode()
        return json.loads(text) if text.startswith("{") else text

    return call


@pytest.fixture(scope="session")
def trained(train, job_files, tmp_path_factory):  # noqa: F811
    """The folder and the metrics of an unbroken run on one replica."""
    folder = tmp_path_factory.mktemp("one")
    return folder, train(*job_files, *RUN, f"--model_dir={folder}")


@pytest.fixture
def no_trace(monkeypatch):
    """Leaves out the first part of a rehearsal, for a job that another test has traced."""
    for module in ("jax.rehearsal", "tf.rehearsal.tracing"):
        monkeypatch.setattr(f"tpuinput._train.{module}.trace", lambda job: None)
