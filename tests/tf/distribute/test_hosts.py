"""Two real processes under MultiWorkerMirroredStrategy. `hosts.py` has the jobs that they run."""

import contextlib
import json
import socket
import time

import numpy as np
import pytest

from tests.processes import FORKED, FRESH, run_host


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"localhost:{one.getsockname()[1]}" for one in sockets]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, cluster = tmp_path_factory.mktemp("hosts"), {"worker": free_addresses(2)}
    with contextlib.ExitStack() as stack:
        workers = []
        for host, context in enumerate([FORKED, FRESH]):  # As real hosts, they hash differently.
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": host}})
            worker = context.Process(target=run_host, args=(folder, config, folder / f"log_{host}"))
            worker.start()
            workers.append(worker)
            stack.callback(worker.join)
            stack.callback(worker.kill)
        deadline = time.monotonic() + 400
        while None in (codes := [w.exitcode for w in workers]) and time.monotonic() < deadline:
            if any(codes):
                break
            time.sleep(0.2)
    logs = "\n".join((folder / f"log_{host}").read_text()[-3000:] for host in range(2))
    assert all((folder / f"host_{host}.json").exists() for host in range(2)), logs
    return folder


@pytest.fixture(scope="module")
def jobs(folder):
    """For each job, what each host saw."""
    first, second = (json.loads((folder / f"host_{host}.json").read_text()) for host in range(2))
    return {name: [first[name], second[name]] for name in first}


def joined(hosts):
    """Returns all rows of all hosts, having checked that the hosts took equally many steps."""
    assert len(hosts[0]) == len(hosts[1])
    return [row for step in zip(*hosts, strict=True) for share in step for row in share]


def test_topology(jobs):
    assert jobs["topology"] == [[2, 2, 0]] * 2


def test_a_finite_dataset_keeps_its_static_batch_size(jobs):
    assert [result[:2] for result in jobs["static_shapes"]] == [[2, 2]] * 2
    assert joined([result[2] for result in jobs["static_shapes"]]) == list(range(1, 17))


def test_a_seeded_shuffle_gives_each_row_once_in_every_epoch(jobs):
    first, second = map(joined, zip(*jobs["seeded_shuffle"], strict=True))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(1, 20))


@pytest.mark.parametrize("name", ["shard_of_one_shuffle", "shuffle_of_shard"])
def test_sound_ways_to_shuffle_a_hosts_share(jobs, name):
    assert sorted(joined(jobs[name])) == list(range(16))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("unseeded_shuffle", "different global batches at step 0"),
        ("different_lengths", "different global batches at step 1"),
        ("shard_of_unseeded_shuffle", "SpecError: The dataset is shuffled with no seed"),
        ("shard_of_different_shuffles", "shuffle with different seeds"),
        ("one_host_peeks", "different passes of read_dataset"),
        ("different_seeds", "gave it different seeds"),
        ("not_sharded", "Every host read the same first batch"),
        ("unequal_error", "Host 0 has no full batch for step 1, but host 1 has"),
        ("short_error", "host 1 at step 1 has 3 rows, not 4"),
        ("no_data_drop", "Host 1 has no full batch for step 0"),
    ],
)
def test_both_hosts_refuse(jobs, name, words):
    for result in jobs[name]:
        assert isinstance(result, str) and words in result


def test_each_pass_of_read_dataset_gives_each_row_once_in_known_steps(jobs):
    counts, *passes = zip(*jobs["passes"], strict=True)
    first, second = map(joined, passes)
    assert counts == (3, 3) and first != second
    assert sorted(first) == sorted(second) == [-1] * 3 + list(range(21))


def test_restored_hosts_go_on_with_the_same_passes(jobs):
    for unbroken, restored in jobs["restored_passes"]:
        assert restored == unbroken and len(unbroken) == 4


def test_hosts_of_unequal_steps_have_a_count_only_if_no_row_is_left_over(jobs):
    assert jobs["counted_shares"] == [[3, -2, -2, -2]] * 2


def test_a_host_that_runs_out_is_padded(jobs):
    assert jobs["unequal_pad"][0] == [[1, 2, 3], [], []]
    assert sorted(joined(jobs["unequal_pad"])) == [1, 2, 3, *range(101, 111)]


def test_dropping_ends_with_the_first_host_and_says_so(jobs, folder):
    assert joined(jobs["unequal_drop"]) == [1, 2, 3, 4, 101, 102, 103, 104]
    assert "host 0 has no full batch for step 1" in (folder / "log_1").read_text()


def test_fewer_files_than_hosts(jobs):
    assert jobs["fewer_files_than_hosts"] == [[list("abcd"), ["e"]], [[], []]]
    assert jobs["no_data_at_all"] == [[], []]


def test_steps_inside_tf_function(jobs):
    totals = [1 + 2 + 3 + sum(range(101, 105)), sum(range(105, 109)), 109 + 110]
    assert jobs["in_tf_function"] == [[totals, sum(totals)]] * 2


@pytest.mark.parametrize("way", ["checkpoint", "skip"])
def test_resuming(jobs, way):
    rows = joined([result[way] for result in jobs["resume"]])
    assert sorted(rows) == [*range(1, 7), *range(101, 116)]


def test_another_hosts_checkpoint_is_caught(jobs):
    for result in jobs["resume"]:
        assert "different steps, [1, 0]" in result["chiefs_checkpoint"]


def test_agree_gives_the_maximum_beside_other_collectives(jobs):
    for results, mismatch in jobs["agree"]:
        assert results == [[1, 0, 5], [], [2**31 - 1], [1, 2, 4]]
        assert "arrays of 1 and of 2 values" in mismatch


def test_hosts_that_need_different_splits_take_the_same(jobs):
    steps = list(zip(*jobs["split"], strict=True))
    for first, second in steps:
        assert first["together"] == second["together"] >= max(first["alone"], second["alone"])
        assert max(first["error"], second["error"]) < 1e-3
    assert steps[0][0]["together"] == 1
    assert 1 == steps[1][0]["alone"] < steps[1][1]["alone"]
    assert 1 < steps[2][1]["alone"] < steps[2][0]["alone"]


def test_each_host_packs_its_own_rows_in_the_same_minibatches(jobs):
    first, second = (np.array(results) for results in jobs["packed"])
    assert first.shape == (8, 2) and max(first[:, 0].max(), second[:, 0].max()) < 1e-4
    assert first[:, 1].tolist() == second[:, 1].tolist()
    assert (first[:, 1] > 1).tolist() == [True, True, False, False] * 2
