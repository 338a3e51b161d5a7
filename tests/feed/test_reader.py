import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, product

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.samples import (
    ids_in,
    in_a_fork,
    numbered,
    on_hosts,
    one_feature,
    real_rows,
    written,
)
from tpuinput import BatchError, ShapeError, SpecError, read
from tpuinput._order import corpus
from tpuinput._sources import blocks

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.fixture
def config(tmp_path):
    return one_feature(tmp_path)


@pytest.mark.parametrize(
    ("lengths", "hosts"),
    [
        *product([[2], [24], [25]], [1, 6]),  # Under one step, whole steps, and one row more.
        *product([[3, 50, 0, 9], [0, 0, 30, 1, 18]], [1, 2, 3]),
        ([61], 2),
        ([3, 50, 0, 9], 6),
    ],
    ids=str,
)
@pytest.mark.parametrize("shuffle", [0, 10])
def test_hosts_read_each_row_once_in_equal_steps(tmp_path, config, lengths, hosts, shuffle):
    files, rows = numbered(tmp_path, lengths), sum(lengths)
    options = {"per_host_batch_size": 4, "num_hosts": hosts, "shuffle_buffer_size": shuffle}
    padded = [list(read(config, files, host_index=host, **options)) for host in range(hosts)]
    assert {len(batches) for batches in padded} == {-(-rows // (4 * hosts))}
    assert all(batch["mask"].all() for batches in padded for batch in batches[:-1])
    assert all(len(batches[-1]["features"]["x"]) == 4 for batches in padded)
    seen = [one for batches in padded for one in ids_in(batches)]
    assert (sorted(seen) if shuffle else seen) == list(range(rows))

    if steps := rows // (4 * hosts):
        readers = [
            read(config, files, host_index=h, remainder="drop", **options) for h in range(hosts)
        ]
        kept = [ids_in(reader) for reader in readers]
        assert {len(ids) for ids in kept} == {4 * steps}
        assert len(set().union(*kept)) == 4 * steps * hosts
        assert readers[0].num_steps == steps


def test_a_remainder_is_refused_where_asked_or_where_nothing_is_left(tmp_path, config):
    files = numbered(tmp_path, [10])
    with pytest.raises(ShapeError, match=r"10, which does not divide.* 8 and 12"):
        read(config, files, per_host_batch_size=2, num_hosts=2, remainder="error")
    assert len(list(read(config, files, per_host_batch_size=5, remainder="error"))) == 2
    with pytest.raises(ShapeError, match="leaves nothing"):
        next(read(config, files, per_host_batch_size=16, remainder="drop"))


def test_a_host_parses_only_its_own_rows(tmp_path, config):
    files = [written(tmp_path, "x\n1\n2\n", "a"), written(tmp_path, "x\nbad\ncells\n", "b")]
    assert ids_in(read(config, files, per_host_batch_size=2, num_hosts=2)) == [1, 2]


def test_with_agree_each_file_is_counted_by_one_host(tmp_path, config, monkeypatch):
    files, counted, count = numbered(tmp_path, [5, 9, 2]), [], corpus._index

    def host(index, agree):
        options = {"per_host_batch_size": 4, "num_hosts": 2, "agree": agree}
        return ids_in(read(config, files, host_index=index, **options))

    monkeypatch.setattr(corpus, "_index", lambda *key: counted.append(key) or count(*key))
    assert [run.result() for run in on_hosts(2, host)] == [list(range(8)), list(range(8, 16))]
    assert len(counted) == 3
    files[1].write_bytes(files[1].read_bytes()[:-9])
    errors = [str(run.exception()) for run in on_hosts(2, host)]
    assert "Host 1 could not read" in errors[0] and all("truncated" in one for one in errors)


def test_a_shuffle_follows_its_seed_and_keeps_rows_whole(tmp_path):
    config = one_feature(tmp_path, "separator=' '\nweights='x'", "label='y'")
    path = written(tmp_path, "x,y\n" + "".join(f"{f'{i} ' * (i % 3)},{i}\n" for i in range(40)))

    def order(seed):
        batches = list(read(config, path, per_host_batch_size=8, shuffle_buffer_size=99, seed=seed))
        assert all((b["features"]["x"].weights == b["features"]["x"].values).all() for b in batches)
        rows = real_rows(batches)
        assert all(row["x"] == [row["label"]] * int(row["label"] % 3) for row in rows)
        return [row["label"] for row in rows]

    assert order(1) == order(1) != order(2) != sorted(order(2))


@pytest.mark.parametrize(("hosts", "shuffle"), [(1, 0), (1, 12), (3, 0), (3, 12)])
def test_a_state_resumes_at_the_same_row_on_every_host(tmp_path, config, hosts, shuffle):
    files = numbered(tmp_path, [12, 17, 0, 8, 5, 0, 7])
    options = {"per_host_batch_size": 4, "num_hosts": hosts, "shuffle_buffer_size": shuffle}
    whole = [ids_in([b]) for b in read(config, files, host_index=hosts - 1, **options)]
    chief, idle = read(config, files, **options), read(config, files, **options)
    for step in range(len(whole) + 1):
        for state in (chief.get_state(), idle.get_state(step)):
            assert len(json.dumps(state)) < 400
            resumed = read(config, files, host_index=hosts - 1, **options)
            resumed.set_state(json.loads(json.dumps(state)))
            assert [ids_in([batch]) for batch in resumed] == whole[step:]
            assert resumed.get_state()["step"] == len(whole)
        next(chief, None)


def test_one_host_resumes_without_reading_earlier_files(tmp_path, config, monkeypatch):
    files = numbered(tmp_path, [8, 8, 8])
    reader, opened, open_source = read(config, files, per_host_batch_size=4), [], corpus.open_source
    list(islice(reader, 5))
    monkeypatch.setattr(corpus, "open_source", lambda f, c: opened.append(f) or open_source(f, c))
    resumed = read(config, files, per_host_batch_size=4)
    resumed.set_state(reader.get_state())
    assert ids_in(resumed) == [20, 21, 22, 23]
    assert [file.path for file in opened] == [str(files[2])]


STATE_V1 = {
    "version": 1,
    "step": 1,
    "file_index": 0,
    "rows_before_file": 0,
    "per_host_batch_size": 2,
    "num_hosts": 1,
    "remainder": "pad",
    "shuffle_buffer_size": 6,
    "seed": 3,
    "files": "a636c249e35dcf791bca784b52400347",
}
TEXT_V1 = "x\n0\n1\n2\n3\n4\n5\n"


def resumed_v1(config, files, state=STATE_V1, **changes):
    options = {"per_host_batch_size": 2, "shuffle_buffer_size": 6, "seed": 3} | changes
    reader = read(config, files, **options)
    reader.set_state(state)
    return ids_in(reader)


def test_a_version_1_state_resumes_on_a_copy_of_the_files(tmp_path, config):
    (tmp_path / "copy").mkdir()
    assert resumed_v1(config, shutil.copy(written(tmp_path, TEXT_V1), tmp_path / "copy")) == [
        1,
        5,
        3,
        2,
    ]  # The saved run had read [0, 4].


@pytest.mark.parametrize("text", [TEXT_V1 + "6\n", TEXT_V1.replace("3", "9")])
def test_a_state_is_refused_if_the_files_have_changed(tmp_path, config, text):
    with pytest.raises(SpecError, match="files have changed"):
        resumed_v1(config, written(tmp_path, text))


@pytest.mark.parametrize(
    ("state", "changes", "message"),
    [
        (STATE_V1, {"shuffle_buffer_size": 0}, "shuffle_buffer_size=6"),
        (STATE_V1 | {"version": 3}, {}, "damaged"),
        (STATE_V1, {"seed": 4}, "seed=3"),
        (STATE_V1 | {"version": 5}, {}, "Upgrade"),
        (STATE_V1 | {"step": -1}, {}, "step must be at least 0"),
        (json.dumps(STATE_V1), {}, "must be the dict"),
    ],
)
def test_a_state_for_another_reader_is_refused(tmp_path, config, state, changes, message):
    with pytest.raises(SpecError, match=message):
        resumed_v1(config, written(tmp_path, TEXT_V1), state, **changes)


def test_an_error_comes_after_the_rows_before_it_and_again_on_a_retry(tmp_path, config):
    files = [*numbered(tmp_path, [8]), written(tmp_path, "y\n1\n")]
    reader = read(config, files, per_host_batch_size=4)
    assert ids_in(islice(reader, 2)) == list(range(8))
    for _ in range(2):
        with pytest.raises(BatchError, match='no column "x"'):
            next(reader)


def test_a_file_that_shrinks_after_it_was_counted_is_an_error(tmp_path):
    config, path = (
        one_feature(tmp_path, data="empty_lines='skip'"),
        written(tmp_path, "x\n" + "1\n" * 8),
    )
    reader = read(config, path, per_host_batch_size=2, num_hosts=2, host_index=1)
    assert reader.num_rows == 8
    path.write_text("x\n" + "1\n" * 6 + "\t\t\t\n")
    with pytest.raises(BatchError, match="has changed since it was listed"):
        list(reader)


def test_reading_stays_a_few_blocks_ahead(tmp_path, config, monkeypatch):
    monkeypatch.setattr(blocks, "PIECE_BYTES", 1000)
    path = written(tmp_path, "x\n" + "123\n" * 50_000)
    reader = read(config, path, per_host_batch_size=100, num_threads=2)
    for step, _ in enumerate(reader, 1):
        assert reader._epoch.corpus.files[0].bytes_read <= 400 * step + 7000


@pytest.mark.parametrize(
    "options",
    [{"host_index": 1}, {"remainder": "keep"}, {"per_host_batch_size": 2**40}, {"seed": -1}],
)
def test_wrong_arguments_are_refused(tmp_path, config, options):
    with pytest.raises(SpecError, match=next(iter(options))):
        read(config, numbered(tmp_path, [1]), **{"per_host_batch_size": 1} | options)


def test_threads_that_share_a_reader_get_each_batch_once(tmp_path, config):
    reader = read(config, numbered(tmp_path, [300]), per_host_batch_size=2)
    with ThreadPoolExecutor(3) as pool:
        shares = list(pool.map(ids_in, [reader] * 3))
    assert sorted(one for share in shares for one in share) == list(range(300))


@pytest.mark.filterwarnings("ignore:shuffle=True can draw")
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_started_reader_goes_on_after_a_fork(tmp_path, config, shuffle):
    options = {"per_host_batch_size": 4, "shuffle": shuffle, "shuffle_buffer_size": 8 * shuffle}
    reader = read(config, numbered(tmp_path, [40, 40, 20]), **options)
    first, rest = ids_in([next(reader)]), in_a_fork(lambda: ids_in(reader))
    assert rest == ids_in(reader) and sorted(first + rest) == list(range(100))


@pytest.mark.parametrize("stored", ["int32", "uint8", "int64"])
@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle_buffer_size": 4}], ids=str)
def test_ids_come_as_int64(tmp_path, config, stored, options):
    parquet.write_table(pa.table({"x": pa.array([1, 2, 3], stored)}), tmp_path / "p")
    batches = list(read(config, tmp_path / "p", per_host_batch_size=2, **options))
    assert {batch["features"]["x"].values.dtype.name for batch in batches} == {"int64"}


def test_of_two_faults_in_a_step_the_first_is_named(tmp_path, config):
    with pytest.raises(BatchError, match="line 3: 3 cells"):
        next(read(config, written(tmp_path, 'x,y\n1,2\n1,2,3\n4,"5\n'), per_host_batch_size=8))
