"""Stores that fail, and objects that change, through Arrow's own clients."""

import gzip
import pickle

import pyarrow as pa
import pytest

from tests.samples import ids_in, in_a_fork
from tests.storage.test_pins import changing, ids_until_refused
from tests.storage.versions import FIRST, OTHER, content
from tpuinput import BatchError, SpecError, prepare, read
from tpuinput._storage.listing import list_files

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")
ROWS = 16_000
IDS = list(range(FIRST, FIRST + ROWS))
DOWNLOADS = r"alt=media|^GET /bucket-\d+/rows"


def reader(config, bucket, **options):
    return read(config, bucket.uri("rows"), per_host_batch_size=1000, num_threads=1, **options)


def ids_of(batches):
    return [x for batch in batches for x in batch["features"]["x"].values.tolist()]


@pytest.mark.parametrize(
    ("format", "how"),
    [
        *((format, "replaced") for format in ("arrow", "parquet", "npz", "csv", "csv gzip")),
        ("arrow stream", "replaced"),
        ("parquet", "replaced in a retry"),
        ("csv", "smaller"),
        ("csv", "deleted"),
    ],
)
def test_an_object_that_changes_in_mid_read(bucket, config, small_ranges, impatient, format, how):
    bucket.put({"rows": content(format, FIRST, ROWS)})
    new = content(format, OTHER, ROWS // 4 if how == "smaller" else ROWS)
    in_second_half = r"bytes=([6-9]\d{4}|1[01]\d{4})-"
    if "retry" in how:
        bucket.fail(400, in_second_half, times=1)
    bucket.fail({"rows": None if how == "deleted" else new}, in_second_half, times=1)
    ids = ids_until_refused(reader(config, bucket))
    assert ids == IDS[: len(ids)]


def test_an_object_that_is_replaced_before_its_first_read(gcs, config):
    gcs.put({"rows": "x\n1\n"})
    batches = reader(config, gcs)
    gcs.put({"rows": "x\n2\n"})
    assert ids_until_refused(batches) == []


def test_an_edit_of_an_objects_metadata_is_no_change(bucket, config, small_ranges, monkeypatch):
    monkeypatch.setattr("tpuinput._storage.remote.connections._MOST_OPEN", 0)
    bucket.put({"rows": content("csv", FIRST, ROWS)})
    assert ids_of(changing(reader(config, bucket), lambda: bucket.describe("rows"))) == IDS


def test_a_new_reader_of_an_object_does_not_get_the_old_counts(bucket, config):
    for text, rows in [(b"x\n1\n2\n", 2), (b"x\n123\n", 1)]:
        bucket.put({"rows": text})
        assert reader(config, bucket).num_rows == rows


@pytest.mark.parametrize("format", ["arrow", "parquet"])
def test_a_damaged_shard_fails_its_checksums(gcs, config, tmp_path, small_ranges, format):
    prepare(config, pa.table({"x": IDS}), tmp_path, tpu="v5e-4", format=format, shards=1)
    stored = bytearray(next((tmp_path / "data").iterdir()).read_bytes())
    stored[len(stored) // 2] ^= 1
    gcs.put({"rows": bytes(stored)})
    with pytest.raises(BatchError, match=r"rows is truncated or damaged: .* fail their checksum"):
        list(reader(tmp_path / "config.toml", gcs))


@pytest.mark.parametrize(
    "fault", [403, pytest.param(429, marks=pytest.mark.large), 503, "drop", "cut"]
)
@pytest.mark.parametrize("after", [0, 3])
def test_a_download_that_fails_is_retried(bucket, config, small_ranges, impatient, fault, after):
    bucket.put({"rows": content("csv", FIRST, ROWS // 4)})
    bucket.fail(fault, DOWNLOADS, after=after, times=1 if bucket.kind == "s3" else 2)
    assert ids_of(reader(config, bucket)) == IDS[: ROWS // 4]


@pytest.mark.parametrize("format", ["parquet", "npz", "csv gzip"])
def test_a_download_that_is_refused_is_named(bucket, config, impatient, format):
    bucket.put({"rows": content(format, FIRST, 16)})
    bucket.fail(403, DOWNLOADS)
    with pytest.raises(
        SpecError, match=f"^{bucket.shown('rows')} cannot be opened: .*(403|DENIED).*rights"
    ):
        list(reader(config, bucket))
    assert [one.status for one in bucket.requests()].count(403) >= 3


def test_a_download_that_stays_unavailable_is_named(gcs, config, impatient, monkeypatch):
    monkeypatch.setattr("tpuinput._storage.retries.WAITS", (0,))
    gcs.put({"rows": "x\n1\n"})
    gcs.fail(503, DOWNLOADS)
    with pytest.raises(BatchError, match=rf"^{gcs.shown('rows')} could not be read.*503.*2 tries"):
        list(reader(config, gcs))


def test_an_outage_is_named_once_and_a_retry_goes_on_after_it(gcs, config, small_ranges, impatient):
    gcs.put({"rows": content("arrow", FIRST, ROWS)})
    expected = ids_of(reader(config, gcs, shuffle=True))
    batches = reader(config, gcs, shuffle=True)
    assert batches.num_rows == ROWS and gcs.requests()
    gcs.fail(400, DOWNLOADS)  # The client itself would wait a second after each 503.
    message = rf"^{gcs.shown('rows')} could not be read at byte \d+: .*400.*try again"
    with pytest.raises(BatchError, match=message):
        list(batches)
    assert len(gcs.requests()) < 4 * 32 * 3  # The lanes did not each spend their five tries.
    gcs.mend()
    assert ids_of(batches) == expected


def test_files_of_gcs_are_opened_with_the_gil_released(gcs, config):
    """With it held, no two of the requests that start a file's download could overlap."""
    gcs.put({f"d/{number}": content("parquet", number, 4) for number in range(16)})
    gcs.delay(0.1)
    assert read(config, gcs.uri("d"), per_host_batch_size=4).num_rows == 64
    assert gcs.most_at_once("alt=media$") > 1
    (stream := pa.BufferReader(b"1")).close()
    with pytest.raises(ValueError, match="closed file"):  # Other files are checked as before.
        stream.read()


def test_an_object_that_gcs_would_unpack_is_refused(gcs, config):
    gcs.put({"rows": gzip.compress(b"x\n1\n")})
    gcs.describe("rows", contentEncoding="gzip")
    with pytest.raises(BatchError, match="rows is stored with Content-Encoding: gzip"):
        list(reader(config, gcs))
    gcs.describe("rows", contentEncoding="")
    assert ids_in(reader(config, gcs)) == [1]


def test_a_forked_child_and_its_parent_both_read_on(gcs, config, small_ranges):
    gcs.put({"rows": content("parquet", FIRST, ROWS)})
    next(batches := reader(config, gcs))
    assert in_a_fork(lambda: ids_of(batches) == IDS[1000:])
    assert ids_of(batches) == IDS[1000:]


def test_a_file_that_was_read_can_go_to_a_worker(bucket):
    bucket.put({"rows": "x\n1\n"})
    (file,) = list_files(bucket.uri("rows"), None, None)
    assert file.sample(3) == b"x\n1"
    sent = pickle.dumps(file)
    assert pickle.loads(sent).sample(3) == b"x\n1"
    bucket.put({"rows": "x\n2\n"})
    with pytest.raises(BatchError, match="has changed"):
        pickle.loads(sent).sample(3)
