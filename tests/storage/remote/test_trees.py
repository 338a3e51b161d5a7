"""A bucket is listed as a disk is, with no marker objects and with rights to objects only."""

import json

import pytest

from tests.samples import written, xs_of
from tpuinput import SpecError, read
from tpuinput._storage.listing import list_files

NAMES = [
    "d/a.csv",
    "d/day=1/a.csv",
    "d/day=1/deep/b.csv",
    "d/day=2/a.csv",
    "d/day=2.csv",
    "d/_unfinished-1/a.csv",
    "d/day=1/_SUCCESS",
    "d2/a.csv",
    "top.csv",
]
FOUND = {
    "": [0, 1, 2, 3, 4, 7, 8],
    "*.csv": [8],
    "d": [0, 1, 2, 3, 4],
    "d/": [0, 1, 2, 3, 4],
    "d/*.csv": [0, 4],
    "d/day=*": [1, 2, 3, 4],
    "d/day=?/*.csv": [1, 3],
    "*/**/a.csv": [0, 1, 3, 7],
    "d/_unfinished-1": [5],
    "d/day=1/a.csv": [1],
}


def test_folders_and_patterns(bucket, tmp_path):
    bucket.put(dict.fromkeys(NAMES, "x\n1\n"))
    for name in NAMES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        written(tmp_path, "x\n1\n", name)
    for pattern, numbers in FOUND.items():
        names = [file.name for file in list_files(bucket.uri(pattern), None, None)]
        assert names == [bucket.shown(NAMES[number]) for number in numbers], pattern
        local = [file.name for file in list_files(f"{tmp_path}/{pattern}", None, None)]
        assert local == [f"{tmp_path}/{NAMES[number]}" for number in numbers], pattern


def test_many_folders_take_a_few_requests(bucket):
    bucket.put(
        {f"log/day={day}/hour{hour}/a.csv": "x\n1\n" for day in range(20) for hour in (1, 2)}
    )
    for pattern in ("log", "log/day=*/*/a.csv"):
        assert len(list_files(bucket.uri(pattern), None, None)) == 40
        assert len(bucket.requests()) <= 4


def test_the_log_of_a_table_is_found_from_inside_it_too(bucket, config):
    log = [{"add": {"path": "day=1/a.csv"}}, {"remove": {"path": "day=1/a.csv"}}]
    bucket.put({f"t/_delta_log/{n:020}.json": json.dumps(one) for n, one in enumerate(log)})
    bucket.put({"t/day=1/a.csv": "x\n1\n"})
    for path in ("t", "t/day=1"):
        with pytest.raises(SpecError, match=f"^{bucket.shown('t')} is a Delta table"):
            xs_of(config, bucket.uri(path))


def test_a_listing_that_fails_is_retried_and_then_named(bucket, config, impatient):
    bucket.put({"d/a.csv": "x\n1\n"})
    bucket.fail(403, "prefix=", times=2)
    assert xs_of(config, bucket.uri("d")) == [[1]]
    bucket.fail(403, "prefix=")
    with pytest.raises(SpecError, match=f"^{bucket.shown('d')} cannot be opened: .*credentials"):
        xs_of(config, bucket.uri("d"))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("none.csv", "does not exist"),
        ("d/*.gz", "matches no file"),
        ("hidden", 'holds no data files.*"_a.csv"'),
        ("d/bad.csv", "line 2"),
        ("d/cut.csv.gz", "truncated"),
    ],
)
def test_an_error_leaves_out_the_user_part_and_the_options(s3, config, path, message):
    s3.put({"d/bad.csv": "x\nword\n", "hidden/_a.csv": "x\n1\n"})
    s3.put({"d/cut.csv.gz": b"\x1f\x8b" if "cut" in path else None})
    with pytest.raises(Exception, match=message) as caught:
        xs_of(config, s3.uri(path))
    assert str(caught.value).startswith(s3.shown(path))
    assert not any(word in str(caught.value) for word in ("MADEUP", "secret", "endpoint"))


def test_a_uri_beside_a_file_system_is_refused_without_its_secret(s3, config):
    with pytest.raises(SpecError, match=f"^{s3.shown('a.csv')} cannot be opened") as caught:
        xs_of(config, s3.uri("a.csv"), filesystem=s3.system())
    assert "secret" not in str(caught.value)


def test_one_host_in_order_opens_only_the_first_of_many_files(gcs, config):
    gcs.put({f"d/{number:04}.csv": "x\n" + f"{number}\n" * 8 for number in range(1200)})
    batch = next(read(config, gcs.uri("d"), per_host_batch_size=8, num_threads=1))
    assert batch["features"]["x"].tolist() == [[0]] * 8
    assert len(gcs.requests()) < 200
