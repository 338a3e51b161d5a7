"""The offline commands with everything in a bucket, against the same on a disk."""

import pickle
import shlex
import signal
import subprocess
import sys

import pytest

import tpuinput
from tests.analysis.offline.logs import SHOP, one_table, shop_rows, write_shop
from tests.buckets.service import KEY
from tests.samples import one_feature, written

pytestmark = pytest.mark.usefixtures("impatient")


def whole_job(cli, at):
    job = at("config.toml"), at("log")
    runs = [
        cli("vocabulary", *job),
        cli("vocabulary", *job, "--extend"),
        cli("plan", job[0]),
        cli("profile", *job, "--out", at("limits.json"), "--report", at("report.html")),
        cli("check", job[0], "--limits", at("limits.json")),
        cli("prepare", *job, "--out", at("ready"), "--shards=3"),
        cli("check", at("ready/config.toml"), "--limits", at("ready/limits.json")),
        cli("prepare", at("ready/config.toml"), at("ready/data"), "--out", at("again")),
    ]
    assert [run.err for run in runs if run.code] == []
    return runs


def test_a_bucket_gets_the_files_that_a_disk_gets(cli, bucket, tmp_path):
    write_shop(tmp_path, shop_rows(600), files=2)
    bucket.upload(tmp_path, "job/")
    whole_job(cli, lambda name: tmp_path / name)
    runs = whole_job(cli, lambda name: bucket.uri(f"job/{name}"))

    files = (file for file in tmp_path.rglob("*") if file.is_file())
    expected = {str(file.relative_to(tmp_path)): file.read_bytes() for file in files}
    stored = bucket.objects("job/")
    report = stored.pop("report.html").decode()
    assert expected.pop("report.html") and bucket.shown("job/config.toml") in report
    assert stored == expected
    said = "".join(run.out + run.err for run in runs) + report
    assert KEY not in said and "endpoint_override" not in said
    assert all(one.status != 403 for one in bucket.requests())
    assert shlex.split(runs[5].out.splitlines()[-1]) == [
        bucket.shown("job/ready/config.toml"),
        bucket.shown("job/ready/data"),
        f"--limits={bucket.shown('job/ready/limits.json')}",
    ]


def test_no_error_shows_a_uris_credentials_or_options(cli, s3, tmp_path):
    write_shop(tmp_path, shop_rows(100))
    s3.upload(tmp_path)
    s3.put({"bad.toml": "[", "nameless.toml": SHOP.replace('tpu = "v5p-8"', ""), "bad.json": "{"})
    job = s3.uri("config.toml"), s3.uri("log")

    def refused(name, *args):
        run = cli(*args)
        assert run.code == 1 and s3.shown(name) in run.err, run.err
        assert KEY not in run.out + run.err and "endpoint_override" not in run.out + run.err

    refused("none.toml", "plan", s3.uri("none.toml"))
    refused("bad.toml", "plan", s3.uri("bad.toml"))
    refused("items.txt", "plan", job[0])
    assert cli("vocabulary", *job).code == 0
    refused("items.txt", "vocabulary", *job)
    refused("nameless.toml", "plan", s3.uri("nameless.toml"))
    refused("bad.json", "check", job[0], "--limits", s3.uri("bad.json"))
    refused("log/0.csv", "profile", *job, "--out", s3.uri("log/0.csv"))
    refused("bad.toml", "profile", *job, "--out", s3.uri("bad.toml"))
    refused("none", "profile", job[0], s3.uri("none"))
    refused("log", "prepare", *job, "--out", job[1])
    assert KEY not in repr(tpuinput.load_config(job[0]).vocabularies)
    for content in (b"a\na\n", b"a\n\nb\n", b"\x1f\x8b\0\0", b'["a",\n"b"]\n'):
        s3.put({"items.txt": content})
        refused("items.txt", "plan", job[0])


def test_an_output_that_cannot_be_written_is_refused_before_any_row_is_read(cli, gcs, tmp_path):
    config, _ = write_shop(tmp_path, shop_rows(100))
    assert cli("vocabulary", config, tmp_path / "log").code == 0
    (tmp_path / "log/0.csv").write_text((tmp_path / "log/0.csv").read_text() + "a,bad,row\n")
    gcs.upload(tmp_path)
    gcs.fail(403, "^POST")
    job = gcs.uri("config.toml"), gcs.uri("log")
    for command, flag in (
        ("vocabulary", "--overwrite"),
        ("profile", f"--out={gcs.uri('limits.json')}"),
        ("prepare", f"--out={gcs.uri('ready')}"),
    ):
        assert "cannot be written: PERMISSION_DENIED" in cli(command, *job, flag).err


def test_a_local_config_may_name_a_vocabulary_in_a_bucket_which_may_grow(bucket, tmp_path):
    bucket.put({"words.txt": "b\na\n"})
    path = one_table(tmp_path)
    path.write_text(path.read_text().replace("t.txt", bucket.uri("words.txt")))

    def ids(config):
        return tpuinput.parse(config)({"x": ["a", "b", "c"]})["features"]["x"].values.tolist()

    first = tpuinput.load_config(path)
    bucket.put({"words.txt": "b\na\nc\n"})
    assert ids(tpuinput.load_config(path)) == [2, 1, 3]
    assert ids(pickle.loads(pickle.dumps(first))) == [2, 1, 0]
    assert first.vocabularies["t"].name == bucket.shown("words.txt")


@pytest.mark.parametrize(
    "before", [[], ["train", "job.toml", "--epochs"], ["train", "job.toml", "x", "--model"]]
)
def test_a_uri_in_the_wrong_place_is_not_shown_with_its_secret(cli, s3, before, tmp_path):
    config = str(one_table(tmp_path))
    run = cli(*(word.replace("job.toml", config) for word in before), s3.uri("x"))
    assert run.code and KEY not in run.err and "secret" not in run.err


def test_a_slip_in_a_uri_is_named_with_no_retry(cli, bucket):
    assert f"slash. Write {bucket.shown('a/b')}." in cli("plan", bucket.uri("/a//b")).err
    assert "it is a bucket, not a file" in cli("plan", bucket.uri()).err
    assert not bucket.requests()


def test_ctrl_c_ends_the_retries_of_every_thread(gcs, tmp_path):
    gcs.put({"log/0.csv": "x\n1\n"})
    gcs.fail(503, "^GET .*alt=media")
    one_feature(tmp_path)
    arguments = "prepare", tmp_path / "config.toml", gcs.uri("log?retry_limit_seconds=0.01")
    command = [sys.executable, "-m", "tpuinput", *arguments, f"--out={tmp_path}/out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "Trying again" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(100) == 130
            assert process.stderr.read().count("Trying again") < 2
        finally:
            process.kill()


def test_a_prepared_config_on_raw_files_says_which_config_to_use(cli, tmp_path):
    one_feature(tmp_path)
    job = tmp_path / "config.toml", written(tmp_path, "x\n1\n")
    assert cli("prepare", *job, f"--out={tmp_path}/ready").code == 0
    assert "with the raw config" in cli("profile", tmp_path / "ready/config.toml", job[1]).err
