"""Workers that do not see what the driver sees, and a temporary folder in a bucket."""

import tempfile

import apache_beam as beam
import psutil
import pytest
from apache_beam.internal import pickler
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from pyarrow import fs

import tpuinput
from tests.analysis.offline.clusters import (
    PROCESSES,
    copy_of,
    hide,
    on_beam,
    read_only,
    watch_jobs,
    with_mounts,
)
from tests.analysis.offline.logs import shop_rows, write_shop
from tests.analysis.prepared.test_prepare import NO_LIMITS, contents
from tests.buckets.service import KEY, SECRET
from tpuinput._analysis.runners import beam as beam_module
from tpuinput._cli.main import main


@pytest.fixture
def job(tmp_path):
    """A config and its files, with good vocabularies."""
    job = write_shop(tmp_path / "shop", shop_rows(300), files=3)
    tpuinput.build_vocabularies(*job)
    return job


@pytest.fixture
def temp(tmp_path, monkeypatch):
    """The driver's own temporary folder."""
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_workers_with_their_own_disks_leave_good_vocabularies_alone(job, temp, monkeypatch, capsys):
    before, jobs = contents(job[0].parent), watch_jobs(monkeypatch)
    with_mounts(monkeypatch, hide(temp))
    command = ["vocabulary", *map(str, job), "--overwrite", "--runner=FnApiRunner", "--"]
    assert main([*command, *PROCESSES])
    said = " ".join(capsys.readouterr().err.split())
    assert "A worker cannot use" in said
    assert "--temp_location=" in said
    assert len(jobs) == 1
    assert contents(job[0].parent) == before
    assert not list(temp.iterdir())


@pytest.mark.large
@pytest.mark.parametrize(
    ("mount", "name", "message"),
    [
        (read_only, "temp", r"cannot use .*temp.*Read-only file system.*--temp_location"),
        (copy_of, "temp", r"16 of the workers' 16 results did not arrive.*--temp_location"),
        (hide, "shop/log", r"cannot read .*0\.csv: it is not there"),
        (hide, "outs", r"cannot write in .*outs.*: it is not there"),
        (read_only, "outs", r"cannot write in .*outs.*Read-only file system"),
        (copy_of, "outs", r"What workers write in .*outs.* does not reach this machine"),
    ],
    ids=["temp-read-only", "temp-copy", "input", "out-hidden", "out-read-only", "out-copy"],
)
def test_the_probe_refuses_before_any_work(job, temp, tmp_path, monkeypatch, mount, name, message):
    (outs := tmp_path / "outs").mkdir()
    jobs = watch_jobs(monkeypatch)
    with_mounts(monkeypatch, mount(tmp_path / name))
    with pytest.raises(tpuinput.Error, match=message):
        tpuinput.prepare(*job, outs / "ready", **on_beam(*PROCESSES))
    assert len(jobs) == 1
    assert not [*outs.iterdir(), *temp.iterdir()]


@pytest.mark.large
@pytest.mark.parametrize("spoil", ["rm 2.csv", "truncate -s 500 2.csv"], ids=["gone", "short"])
def test_a_worker_with_part_of_the_files_is_refused(job, monkeypatch, spoil):
    with_mounts(monkeypatch, copy_of(job[1]), f"cd {job[1]}", spoil)
    with pytest.raises(tpuinput.SpecError, match=r"A worker cannot read .*2\.csv: it (is|finds)"):
        tpuinput.build_vocabularies(*job, overwrite=True, **on_beam(*PROCESSES))


@pytest.mark.large
def test_a_folder_that_all_mount_is_enough(job, temp, tmp_path, monkeypatch):
    before = contents(job[0].parent)
    with_mounts(monkeypatch, hide(temp), "cd /")
    monkeypatch.chdir(tmp_path)
    tpuinput.build_vocabularies(*job, overwrite=True, **on_beam(*PROCESSES, "--temp_location=nfs"))
    assert contents(job[0].parent) == before
    assert not list((tmp_path / "nfs").iterdir())


@pytest.mark.large
def test_with_a_bucket_the_workers_need_nothing_of_this_disk(job, gcs, temp, tmp_path, monkeypatch):
    """The config and the vocabularies stay where only the driver sees them."""
    config, log = job
    tpuinput.prepare(*job, tmp_path / "local", shards=3, tpu=NO_LIMITS)
    gcs.upload(log, "log/")
    tpuinput.build_vocabularies(config, gcs.uri("log"), overwrite=True)  # Counts name their files.
    before = contents(config.parent)
    with_mounts(monkeypatch, hide(temp), hide(config.parent))
    runner = on_beam(*PROCESSES, "--direct_num_workers=2", f"--temp_location={gcs.uri('tmp')}")
    tpuinput.build_vocabularies(config, gcs.uri("log"), overwrite=True, **runner)
    tpuinput.prepare(config, gcs.uri("log"), gcs.uri("ready"), shards=3, tpu=NO_LIMITS, **runner)
    assert contents(config.parent) == before
    assert gcs.objects("ready/") == {str(k): v for k, v in contents(tmp_path / "local").items()}
    assert not gcs.objects("tmp/")


def test_a_temporary_folder_in_a_bucket_is_emptied_after_an_error(gcs, tmp_path):
    rows = shop_rows(50)
    job = write_shop(tmp_path, [*rows, rows[0] | {"seen": "[[1], [2]]"}])
    with pytest.raises(tpuinput.Error, match=r"0\.csv, line 52"):
        tpuinput.build_vocabularies(*job, **on_beam(f"--temp_location={gcs.uri('tmp')}"))
    assert any("/done/0" in one.line for one in gcs.requests())
    assert not gcs.objects()


@pytest.mark.parametrize(
    ("where", "message", "started"),
    [
        ("POST.*function", r"gs://.*/tmp/tpuinput-\w+, the temporary folder, cannot be written", 0),
        ("POST.*/done/", r'A worker cannot use gs://.*"done/\d+" cannot be written.*403', 1),
    ],
    ids=["driver", "worker"],
)
def test_a_bucket_that_refuses_is_named(job, gcs, impatient, monkeypatch, where, message, started):
    gcs.fail(403, where)
    jobs = watch_jobs(monkeypatch)
    with pytest.raises(tpuinput.SpecError, match=message):
        tpuinput.build_vocabularies(
            *job, overwrite=True, **on_beam(f"--temp_location={gcs.uri('tmp')}")
        )
    assert len(jobs) == started
    assert not gcs.objects()


def test_a_bucket_that_workers_may_not_read_is_named(job, gcs, impatient, monkeypatch):
    def withdraw_the_rights(*arguments):
        gcs.fail(403, "GET")
        return probe(*arguments)

    gcs.upload(job[1], "log/")
    jobs, probe = watch_jobs(monkeypatch), beam_module.probe
    monkeypatch.setattr(beam_module, "probe", withdraw_the_rights)
    with pytest.raises(tpuinput.SpecError, match=r"A worker cannot read gs://.*0\.csv: .*403"):
        tpuinput.build_vocabularies(job[0], gcs.uri("log"), overwrite=True, **on_beam())
    assert len(jobs) == 1


@pytest.mark.large
def test_no_job_holds_credentials(job, s3, monkeypatch):
    s3.upload(job[1], "log/")
    jobs, payloads, dumps = watch_jobs(monkeypatch), [], pickler.dumps

    def noted(value, *rest, **named):
        """A job holds its functions compressed, where no search would find a secret."""
        payloads.append(cloudpickle.dumps(value))
        return dumps(value, *rest, **named)

    monkeypatch.setattr(pickler, "dumps", noted)
    assert tpuinput.prepare(job[0], s3.uri("log"), s3.uri("ready"), **on_beam())["rows"] == 300
    everything = b"".join(jobs + payloads)
    assert b"tpuinput-" in b"".join(payloads)
    assert KEY.encode() not in everything
    assert SECRET.encode() not in everything


@pytest.fixture
def no_beam(monkeypatch):
    """Neither Dataflow's runner nor a pipeline is made, since they would call Google."""
    monkeypatch.setattr(beam.runners, "create_runner", lambda name: None)
    monkeypatch.setattr(beam, "Pipeline", lambda **_: pytest.fail("A job was started."))


@pytest.mark.parametrize("runner", ["DataflowRunner", "dataflow"])
def test_dataflow_is_refused_a_local_path_at_once(job, gcs, tmp_path, no_beam, runner):
    def refusal(files, out, *flags):
        with pytest.raises(tpuinput.SpecError, match=r"do not share (its|this machine's)") as error:
            tpuinput.prepare(job[0], files, out, runner=runner, beam_flags=flags)
        return str(error.value)

    gcs.upload(job[1], "log/")
    log, out, shared = gcs.uri("log"), gcs.uri("ready"), f"--temp_location={gcs.uri('tmp')}"
    assert "--temp_location=gs://" in refusal(log, out)
    assert "--temp_location=gs://" in refusal(log, out, f"--temp_location={tmp_path}")
    assert "0.csv is on this machine" in refusal(job[1], out, shared)
    assert "The output folder is on this machine" in refusal(log, tmp_path / "ready", shared)
    assert gcs.objects().keys() == {"log/0.csv", "log/1.csv", "log/2.csv"}


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--streaming", "Leave --streaming out"),
        ("--template_location=later", "Leave --template_location out"),
        ("--temp_location=s3://KEY:hush@b/tmp", "--temp_location=s3://b/tmp takes no credentials"),
        ("--temp_location=abfs://b/tmp?sv=1&sig=hush", "abfs://b/tmp takes no credentials"),
    ],
)
def test_flags_that_cannot_work_are_refused(job, no_beam, flag, message):
    with pytest.raises(tpuinput.SpecError, match=message) as error:
        tpuinput.build_vocabularies(*job, overwrite=True, **on_beam(flag))
    assert "hush" not in str(error.value)


def test_a_file_system_that_does_not_pickle_is_refused(job, no_beam):
    class Local(fs.LocalFileSystem):
        def __reduce__(self):
            raise TypeError("cannot pickle a connection")

    with pytest.raises(tpuinput.SpecError, match="cannot be sent this work: cannot pickle"):
        tpuinput.build_vocabularies(*job, overwrite=True, filesystem=Local(), **on_beam())


@pytest.mark.large
def test_the_servers_for_local_workers_listen_only_on_loopback(job, monkeypatch):
    def listening():
        return {one.laddr for one in psutil.Process().net_connections() if one.status == "LISTEN"}

    before, found, close = listening(), set(), worker_handlers.GrpcWorkerHandler.close

    def closing(handler):
        found.update(listening() - before)
        close(handler)

    monkeypatch.setattr(worker_handlers.GrpcWorkerHandler, "close", closing)
    config = tpuinput.load_config(job[0])
    tpuinput.profile(config, job[1], config.plan(), **on_beam(*PROCESSES))
    assert len({one.port for one in found}) >= 5
    assert {one.ip.removeprefix("::ffff:") for one in found} <= {"127.0.0.1", "::1"}
