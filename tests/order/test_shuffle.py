import gzip
import json
import warnings
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from tests.samples import example, ids_in, numbered, on_hosts, one_feature, tfrecord, written
from tpuinput import SpecError, read
from tpuinput._order import shuffle
from tpuinput._storage import files as storage

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")


@pytest.fixture
def config(tmp_path):
    return one_feature(tmp_path, size=10**7)


def counting(folder, kind, rows):
    """Writes one file whose rows count up from 0."""
    path, table = folder / kind, pa.table({"x": np.arange(rows, dtype=np.int32)})
    text = "\ufefftitle\r\nx,y\r\n" + "".join(
        f'{i},"a\nb"\r\n' for i in range(rows * (kind in ("text", "gzip")))
    )
    if kind == "parquet":
        parquet.write_table(table, path, row_group_size=rows // 160)
    elif kind == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    elif kind == "tfrecord":
        path.write_bytes(tfrecord(example(x=[i]) for i in range(rows)))
    else:
        path.write_bytes(gzip.compress(text.encode()) if kind == "gzip" else text.encode())
    return path


def values_in(batches):
    return [batch["features"]["x"].values for batch in batches]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=32))
def test_lanes_give_every_row_in_order(lengths):
    shares = np.array([shuffle.taken(lengths, rows) for rows in range(sum(lengths) + 1)])
    assert (np.diff(shares, axis=0) >= 0).all() and shares[-1].tolist() == lengths
    assert shares.sum(axis=1).tolist() == list(range(len(shares)))


@pytest.mark.parametrize("rows", [5, 3000, pytest.param(50_000, marks=pytest.mark.large)])
def test_a_window_is_permuted_evenly(rows):
    orders = np.array(
        [shuffle.mixed(rows, shuffle.bits_for(rows), number, 7) for number in range(200)]
    )
    assert (np.sort(orders) == np.arange(rows)).all()
    # Neighbours in a uniform permutation lie a third of its length apart, both ways round.
    for order in (orders, np.argsort(orders)):
        assert np.abs(np.diff(order)).mean() == pytest.approx((rows + 1) / 3, rel=0.05)
    assert orders[:, 0].mean() == pytest.approx((rows - 1) / 2, rel=0.15)


@pytest.mark.parametrize("lengths", [[61], [3, 50, 0, 9], [0, 0, 30, 1, 18], [2], [25]], ids=str)
@pytest.mark.parametrize(("hosts", "window"), [(1, 0), (2, 4), (3, 10), (6, 0)])
def test_hosts_read_each_row_once_in_equal_steps(
    tmp_path, config, small_blocks, lengths, hosts, window
):
    files, rows = numbered(tmp_path, lengths), sum(lengths)
    options = {
        "per_host_batch_size": 4,
        "num_hosts": hosts,
        "shuffle": True,
        "shuffle_buffer_size": window,
    }
    padded = [list(read(config, files, host_index=host, **options)) for host in range(hosts)]
    assert {len(batches) for batches in padded} == {-(-rows // (4 * hosts))}
    assert all(batch["mask"].all() for batches in padded for batch in batches[:-1])
    assert sorted(one for batches in padded for one in ids_in(batches)) == list(range(rows))
    if steps := rows // (4 * hosts):
        options["remainder"] = "drop"
        kept = [ids_in(read(config, files, host_index=host, **options)) for host in range(hosts)]
        assert {len(ids) for ids in kept} == {4 * steps}
        assert len(set().union(*kept)) == 4 * steps * hosts


def test_eight_million_sorted_rows_give_mixed_batches(tmp_path, config):
    path, half = counting(tmp_path, "parquet", 8_000_000), 4_000_000
    options = {"per_host_batch_size": 8192, "num_hosts": 2, "shuffle": True}
    batches = [
        ids for h in (0, 1) for ids in values_in(read(config, path, host_index=h, **options))
    ]
    shares = np.array([(ids >= half).mean() for ids in batches])
    assert ((shares >= 0.2) & (shares <= 0.8)).mean() >= 0.95
    assert np.median([len(np.unique(ids // 50_000)) for ids in batches[::20]]) >= 32
    assert (np.bincount(np.concatenate(batches), minlength=2 * half) == 1).all()


@pytest.mark.parametrize("kind", ["text", "tfrecord", "arrow", "parquet"])
def test_each_seed_deals_one_file_to_the_hosts_anew(tmp_path, config, kind):
    path = counting(tmp_path, kind, 16_000)
    options = {
        "per_host_batch_size": 500,
        "num_hosts": 2,
        "shuffle": True,
        "shuffle_buffer_size": 500,
    }
    with warnings.catch_warnings(action="error"):
        one, other, rest = (
            values_in(read(config, path, seed=seed, host_index=host, **options))
            for seed, host in [(1, 0), (2, 0), (2, 1)]
        )
    assert 0.3 < np.isin(one, other).mean() < 0.7
    assert np.sort(other + rest, axis=None).tolist() == list(range(16_000))
    assert all((np.diff(np.sort(ids)) > 1).sum() >= 28 for ids in one)


def test_hosts_that_share_the_counting_read_the_same(tmp_path, config, small_blocks):
    files = numbered(tmp_path, [40, 30, 20, 10, 25])

    def host(index, agree):
        options = {"per_host_batch_size": 4, "num_hosts": 3, "shuffle": True, "agree": agree}
        return ids_in(read(config, files, host_index=index, **options))

    assert [run.result() for run in on_hosts(3, host)] == [host(h, None) for h in range(3)]


def test_a_state_resumes_at_the_same_row_on_any_threads(tmp_path, config, small_blocks):
    files = numbered(tmp_path, [22, 27, 18, 8])
    options = {"per_host_batch_size": 4, "num_hosts": 2, "shuffle": True, "shuffle_buffer_size": 12}
    whole = [ids_in([batch]) for batch in read(config, files, host_index=1, **options)]
    for step in range(len(whole) + 1):
        resumed = read(config, files, host_index=1, num_threads=1 + step % 5, **options)
        resumed.set_state(json.loads(json.dumps(read(config, files, **options).get_state(step))))
        assert [ids_in([batch]) for batch in resumed] == whole[step:]


@pytest.mark.parametrize("kind", ["text", "tfrecord"])
def test_resuming_late_reads_little(tmp_path, config, kind, monkeypatch):
    path, sizes, pieces = counting(tmp_path, kind, 40_000), [], storage.File.pieces
    reader = read(config, path, per_host_batch_size=500, shuffle=True, shuffle_buffer_size=1000)
    next(reader)
    reader.set_state(reader.get_state(78))

    def counted(*arguments):
        return (sizes.append(len(piece)) or piece for piece in pieces(*arguments))

    monkeypatch.setattr(storage.File, "pieces", counted)
    assert len(ids_in(reader)) == 1000 and 0 < sum(sizes) < path.stat().st_size / 5


def test_a_file_that_cannot_seek_is_named_once_with_a_way_out(tmp_path, config):
    path = counting(tmp_path, "gzip", 4000)
    options = {"per_host_batch_size": 100, "shuffle": True, "shuffle_buffer_size": 200}
    with pytest.warns(
        UserWarning, match="only about 1 of 32 .*gzip has 4000 rows.* at most 125"
    ) as said:
        for seed in range(2):
            assert sorted(ids_in(read(config, path, seed=seed, **options))) == list(range(4000))
    assert len(said) == 1
    parts = [written(tmp_path, gzip.compress(b"x\n" + b"1\n" * 125), str(n)) for n in range(32)]
    with warnings.catch_warnings(action="error"):
        assert len(list(read(config, parts, **options))) == 40


STATE_V2 = {
    "version": 2,
    "shuffle": True,
    "step": 9000,
    "file_index": 0,
    "rows_before_file": 0,
    "per_host_batch_size": 4,
    "num_hosts": 2,
    "remainder": "pad",
    "shuffle_buffer_size": 65536,
    "seed": 3,
    "files": "ae3cadfd7fc5c9a14a11a03c1987507c",
}


def test_a_version_2_state_resumes_in_its_order(tmp_path, config):
    path = written(tmp_path, "x\n" + "".join(f"{i}\n" for i in range(100_000)))
    options = {"per_host_batch_size": 4, "num_hosts": 2, "seed": 3}
    reader = read(config, path, shuffle=True, host_index=1, **options)
    reader.set_state(STATE_V2)
    assert ids_in(islice(reader, 2)) == [62104, 48238, 14286, 68375, 16905, 52328, 91198, 71940]
    with pytest.raises(SpecError, match="saved with shuffle=True"):
        read(config, path, **options).set_state(STATE_V2)
    with pytest.raises(SpecError, match="saved with shuffle=False"):
        reader.set_state(read(config, path, shuffle_buffer_size=2**16, **options).get_state())


@given(st.integers(1, 70_000), st.integers(0, 2), st.integers(0, 2**40), st.integers(0, 2**32 - 1))
def test_the_native_order_is_the_one_that_tensorflow_shares(rows, spare_bits, number, salt):
    arguments = rows, shuffle.bits_for(rows) + spare_bits, number, salt
    np.testing.assert_array_equal(shuffle.natively_mixed(*arguments), shuffle.mixed(*arguments))
