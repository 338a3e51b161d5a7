"""`Save` and `Restore` in a bucket, through Orbax's own clients and TensorStore's."""

import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.jax.checkpoint import trees
from tpuinput import BatchError
from tpuinput.jax import Restore, Save
from tpuinput.jax._checkpoint.args import TablesHandler

# Orbax, epath and gcsfs ask for a bucket's kind by gRPC, which no setting sends to an emulator.
# Without that module they ask by HTTP, or take it for a plain bucket.
MANAGER = """
import sys
sys.modules["google.cloud.storage_control_v2"] = None
import orbax.checkpoint as ocp
from tests.jax.checkpoint import trees
from tpuinput.jax import Restore, Save

old, new = trees.plan_for("v5p-8"), trees.plan_for("v6e-4", stacking="auto")
with ocp.CheckpointManager(sys.argv[1], options=ocp.CheckpointManagerOptions(max_to_keep=2)) as run:
    if (step := run.latest_step()) is not None:
        found = run.restore(step, args=Restore(trees.tree_of(new, filled=False), new))
        trees.assert_ids_keep_their_vectors(found, new)
    for later in map(int, sys.argv[2:]):
        run.save(later, args=Save(trees.tree_of(old), old, background=later == 2))
print(step, "tensorflow" in sys.modules)
"""


@pytest.mark.large
@pytest.mark.parametrize("uses_tensorflow", [False, True])
def test_a_users_manager_saves_and_resumes(gcs, uses_tensorflow):
    def job(*steps):
        settings = {"EPATH_USE_TF": str(int(uses_tensorflow)), "FSSPEC_GCS": '{"token": "anon"}'}
        settings["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"
        command = [sys.executable, "-c", MANAGER, gcs.uri("run"), *map(str, steps)]
        done = subprocess.run(
            command,
            cwd=ROOT,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    if uses_tensorflow:  # To make a folder at the top, its client asks about the bucket itself.
        gcs.put({"run/notes.txt": ""})
    assert job(0, 1, 2) == ["None", str(uses_tensorflow)]
    assert {name[0] for name in gcs.objects("run/")} - {"n"} == {"1", "2"}
    gcs.put({"run/2/commit_success.txt": None})
    gcs.fail(503, r"^GET.*/c\.", times=1)
    assert job(3)[0] == "1"
    assert job()[0] == "3"


@pytest.mark.parametrize(
    ("how", "error"),
    [
        (403, PermissionError),
        (429, OSError),
        ("drop", OSError),
        ("cut", OSError),
        (404, BatchError),
    ],
)
def test_only_what_is_wrong_with_the_files_is_damage(gcs, impatient, how, error):
    plan, folder = trees.plan_for("v6e-1", {"users": (1024, 8)}), gcs.uri("100%41")
    tree, handler = trees.tree_of(plan), TablesHandler()
    gcs.fail("lose", "^POST", times=2)
    handler.save(folder, Save(tree, plan))
    assert "100%41/tpuinput.json" in gcs.objects()
    gcs.fail(how, r"/c\.")
    with pytest.raises(error, match=f"gs://{gcs.name}/100"):
        handler.restore(folder, Restore(tree, plan))
    gcs.mend()
    gcs.fail(503, times=2)
    found = handler.restore(folder, Restore(trees.tree_of(plan, filled=False), plan))
    trees.assert_ids_keep_their_vectors(found, plan)
