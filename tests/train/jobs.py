"""The small job that the tests of the trainer and the launcher share."""

import numpy as np
import pytest

from tests.conftest import ROOT
from tpuinput._cli.main import command_of
from tpuinput._cli.train import train_options
from tpuinput._train.job.loading import load_job

SCRIPTS = ROOT / "scripts"
ROWS = 1009  # A prime, so that no batch, replica count or worker count divides it.
RUN = ["--holdout=0.25", "--epochs=2", "--seed=3", "--noeval_each_epoch"]
CONFIG = """
global_batch_size = 32
tpu = "v5p-8"

[data]
label = "label"
dense = ["age"]

[tables]
users = { vocabulary_size = 40, dim = 4 }
items = { vocabulary_size = 60, dim = 3 }

[features]
user = { table = "users" }
tags = { table = "items", separator = "|", weights = "tag_weights", padding_id = 0 }
seen = { table = "items", separator = "|", sequence = true, max_length = 3 }
"""


@pytest.fixture(scope="session")
def job_files(tmp_path_factory):
    """A config and a CSV file, whose label follows from the user and the age."""
    folder = tmp_path_factory.mktemp("job")
    random = np.random.default_rng(0)
    lines = ["user,tags,tag_weights,seen,age,label"]
    for _ in range(ROWS):
        user, age = random.integers(40), random.random()
        tags, seen = (random.integers(60, size=random.integers(4)) for _ in range(2))
        cells = ("|".join(map(str, cell)) for cell in (tags, 1 + tags % 3, seen))
        lines.append(f"{user},{','.join(cells)},{age:.3f},{user % 4 + age:.3f}")
    (folder / "job.toml").write_text(CONFIG)
    (folder / "rows.csv").write_text("\n".join(lines) + "\n")
    return [str(folder / "job.toml"), str(folder / "rows.csv")]


def parsed(*arguments):
    """Returns the options, the config and the files of a command line of `tpuinput train`."""
    _, flags = command_of("train")
    config, *files = flags(["train", *map(str, arguments)])[1:]
    return train_options(flags), config, files


def loaded_job(*arguments):
    return load_job(*parsed(*arguments))
