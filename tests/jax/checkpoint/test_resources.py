"""What a save or a restore reads and holds, measured in real processes."""

import json
import os
import shutil
import subprocess
import sys

import orbax.checkpoint as ocp
import portpicker
import pytest

from tests.conftest import ROOT
from tests.jax.checkpoint import trees
from tests.jax.checkpoint.child import BYTES, SIZES
from tpuinput.jax import Restore, Save


def results_of(*calls):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    command = [sys.executable, "-m", "tests.jax.checkpoint.child"]
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([*command, *map(str, call)], **options) for call in calls]
    try:
        outputs = [child.communicate(timeout=600)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    assert [child.returncode for child in children] == [0] * len(calls)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.large
def test_each_host_reads_only_its_own_rows_and_all_hear_of_damage(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, tpu in enumerate(["v6e-1", "v5e-4", "v5p-8", "v5p-128", "v5p-16"]):
            plan = trees.plan_for(tpu, SIZES)
            manager.save(step, args=Save(trees.tree_of(plan), plan))
    (tmp_path / "4/default/0.0/c.0.0.0.0").unlink()
    tpus = ["v5p-16", "v6e-8", "v5e-8"]
    for count, saved_for in ((2, "v6e-8"), (4, "v5e-8")):
        port = portpicker.pick_unused_port()
        calls = [("host", n, count, port, tmp_path, saved_for, *tpus) for n in range(count)]
        hosts = results_of(*calls)
        whole = [case for case in hosts[0] if not case.startswith("4 ")]
        print({case: round(max(h[case] for h in hosts) * count / BYTES, 2) for case in whole})
        assert sum("gives the cause" in host["4 v5p-16"] for host in hosts) == count - 1
        for host in hosts:
            assert len(host) == len(tpus) * (4 + count // 2)  # The four hosts read the two's too.
            for case, read in host.items():
                if case.startswith("4 "):
                    assert "is damaged" in read
                else:  # With no SparseCores on one side, tables this small have shared chunks.
                    most = 2 if "v5e" in case or case.split()[0] == "1" else 1.1
                    most += case == "3 v5e-8"  # Each SparseCore saved only a few chunks.
                    assert 0.85 < read / (BYTES / count) < most, case
    plan = trees.plan_for("v5p-8", SIZES)
    found = ocp.CheckpointManager(tmp_path).restore(
        14, args=Restore(trees.tree_of(plan, False), plan)
    )
    trees.assert_ids_keep_their_vectors(found, plan)


@pytest.mark.large
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_is_the_tables_and_one_array_more(tmp_path):
    calls = [["save", "v5p-8"], ["abstract", "v5p-8"], ["abstract", "v5p-16"]]
    calls += [["donated", "v5p-8"], ["donated", "v6e-8", 5000], ["abstract", "v6e-1"]]
    try:
        peaks = [results_of(["memory", tmp_path, *call])[0] for call in calls]
    finally:
        shutil.rmtree(tmp_path)
    print(peaks)
    assert all(-0.1 < peak <= 1 for peak in peaks[:-1]), peaks
    assert peaks[-1] < 1.4  # One device converts a whole array, and the buffers come on top.


@pytest.mark.large
def test_orbax_is_loaded_only_when_it_is_needed():
    check = (
        "import sys, tpuinput.jax; assert not {'orbax.checkpoint', 'tensorstore'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
