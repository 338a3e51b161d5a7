"""A --model_dir in a bucket, with the real clients of Arrow, TensorStore and TensorFlow."""

import json
import re
import shutil
import sys
from collections import Counter
from urllib.parse import quote

import pytest

from tests.buckets.service import KEY, SECRET
from tests.samples import written
from tests.train.jobs import SCRIPTS, loaded_job
from tests.train.runs import ONE_FEATURE, near
from tpuinput import SpecError

RELEASED = SCRIPTS.parent / "tests/released"
large = pytest.mark.large
ARRAYS = {"jax": r"state/[\d.]+/c", "tensorflow": r"\.data-"}


class SmallRun:
    """Three steps an epoch. `folder` has a run of two epochs on a disk, and `metrics` its end."""

    def __init__(self, train, home, framework):
        rows = "".join(f"{row * 7 % 50},{row % 5 / 2}\n" for row in range(48))
        files = written(home, ONE_FEATURE, "job.toml"), written(home, f"row,label\n{rows}", "r.csv")
        self._train, self.framework, self.files = train, framework, files
        self.folder, self.arrays = home / "run", ARRAYS[framework]
        self.metrics = self(self.folder, 2)

    def __call__(self, model_dir, epochs, *flags):
        flags = f"--framework={self.framework}", "--hidden_units=2", "--noeval_each_epoch", *flags
        return self._train(*self.files, f"--model_dir={model_dir}", f"--epochs={epochs}", *flags)

    def name(self, step):
        return f"{'jax' if self.framework == 'jax' else 'ckpt'}-{step}"


@pytest.fixture(scope="module")
def jax_run(train, tmp_path_factory):
    return SmallRun(train, tmp_path_factory.mktemp("jax"), "jax")


@pytest.fixture(scope="module")
def tf_run(train, tmp_path_factory):
    return SmallRun(train, tmp_path_factory.mktemp("tf"), "tensorflow")


@pytest.fixture(params=["jax_run", pytest.param("tf_run", marks=large)])
def run(request):
    return request.getfixturevalue(request.param)


def steps_in(bucket):
    found = (re.match(r"(jax|ckpt)-(\d+)", name) for name in bucket.objects("run/"))
    return sorted({int(one[2]) for one in found if one})


def assert_no_secret(bucket, *texts):
    for text in (*texts, *map(repr, bucket.objects().values())):
        assert not any(one in text for one in (KEY, SECRET, quote(SECRET, safe=""), "endpoint_ov"))


@pytest.mark.parametrize(
    ("run", "bucket"),
    [
        ("jax_run", "gcs"),
        ("tf_run", "gcs"),
        pytest.param("jax_run", "s3", marks=large),
        pytest.param("tf_run", "s3", marks=large),
    ],
    indirect=True,
)
def test_a_run_saves_and_resumes_with_rights_to_objects_only(
    run, bucket, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    run(bucket.uri("run"), 1)
    assert run(bucket.uri("run/"), 2) == run.metrics
    said = capsys.readouterr().err
    assert f"restored {bucket.shown('run/' + run.name(3))}: the end of epoch 1" in said
    assert steps_in(bucket) == [3, 6] and not list(tmp_path.iterdir())
    assert (
        sum(data.count(b"train/loss") for data in bucket.objects("run/tensorboard/").values()) == 2
    )
    assert not [one.line for one in bucket.requests() if one.status == 403]
    assert "gcsfs" not in sys.modules  # It is no dependency of ours.
    assert_no_secret(bucket, said)


def test_a_save_that_was_cut_short_is_neither_refused_nor_kept(jax_run, gcs, capsys):
    gcs.upload(jax_run.folder, "run/")
    whole = gcs.objects("run/jax-6/")
    gcs.put({f"run/jax-7/{name}": whole[name] for name in whole if name != "commit_success.txt"})
    gcs.put({"run/jax-8/state/0/c.0": b"1", "run/jax-9/state/stale": b"1"})
    assert jax_run(gcs.uri("run"), 3)["step"] == 9
    said = capsys.readouterr().err
    assert f"restored {gcs.shown('run/jax-6')}" in said and "damaged" not in said
    assert steps_in(gcs) == [3, 6, 9] and gcs.objects("run/jax-9/").keys() == whole.keys()


@large
@pytest.mark.parametrize("where", ["jax-3/state/[0-9]", "jax-3/about", "jax-3/commit_success"])
def test_a_first_save_that_fails_leaves_nothing_to_refuse(jax_run, gcs, impatient, where):
    gcs.fail(503, f"^(POST|PUT).*{where}")
    with pytest.raises(SpecError, match=f"(?s){gcs.shown('run/jax-3')} cannot be written.*503"):
        jax_run(gcs.uri("run"), 2)
    gcs.mend()
    assert jax_run(gcs.uri("run"), 2) == jax_run.metrics


@large
@pytest.mark.parametrize("after", [0, 1, 4])
def test_a_removal_that_is_cut_short_is_harmless(run, gcs, impatient, capsys, after):
    gcs.upload(run.folder, "run/")
    after = min(after, 1) if run.framework != "jax" else after
    gcs.fail(403, rf"^DELETE.*{run.name(3)}\b", after=after)
    run(gcs.uri("run"), 4)
    assert "keeps its old checkpoints for now" in capsys.readouterr().err
    gcs.mend()
    assert run(gcs.uri("run"), 5)["step"] == 15 and steps_in(gcs) == [9, 12, 15]
    assert "damaged" not in capsys.readouterr().err


@large
@pytest.mark.parametrize("how", [429, 503, "drop", "lose", "cut"])
def test_a_passing_fault_ends_nothing(run, gcs, capsys, how):
    run(gcs.uri("run"), 1)
    for method in ("GET", "(POST|PUT)"):
        for name in (run.arrays, "about/|commit_success|index|tpuinput.json", "run/checkpoint"):
            gcs.fail(how, f"^{method}.*({name})", times=1)
    gcs.fail(how, "prefix=run/", times=1)
    assert run(gcs.uri("run"), 2) == run.metrics
    said = capsys.readouterr().err
    assert f"restored {gcs.shown('run/' + run.name(3))}" in said and "damaged" not in said
    assert run(gcs.uri("run"), 2, "--eval_only") == run.metrics


@pytest.mark.parametrize(
    ("how", "where"),
    [
        (503, "-6(/state/[0-9]|.data)"),
        (403, "prefix=run/"),
        pytest.param(503, "prefix=run/", marks=large),
        pytest.param(403, "-6(/state/[0-9]|.data)", marks=large),
        pytest.param(403, "-6(/state/[0-9]|.data).*alt=media", marks=large),
        pytest.param("drop", "-6(/state/[0-9]|.data)", marks=large),
        pytest.param("cut", "-6(/state/[0-9]|.data).*alt=media", marks=large),
        pytest.param(403, "-6(/commit|.index)", marks=large),
        pytest.param(503, "-6/about|run/checkpoint", marks=large),
        pytest.param(429, "-6(/state/tpuinput|.index)", marks=large),
    ],
)
def test_a_store_that_fails_is_not_taken_for_damage(run, gcs, impatient, capsys, how, where):
    if run.framework != "jax" and how != 403 and "-6(" in where:
        how = 400  # TensorFlow's own client would try for minutes.
    gcs.upload(run.folder, "run/")
    before = gcs.objects()
    gcs.fail(how, where)
    with pytest.raises(SpecError, match=f"^{gcs.shown('run')}.* cannot be (read|copied)") as caught:
        run(gcs.uri("run"), 3)
    assert "damaged" not in capsys.readouterr().err + str(caught.value)
    assert isinstance(how, str) or f"answers {how}" in str(caught.value)
    assert gcs.objects() == before


@large
@pytest.mark.parametrize("content", [None, b"", b"x" * 5000])
def test_damage_in_a_bucket_gives_way_to_the_checkpoint_before(run, bucket, capsys, content):
    bucket.upload(run.folder, "run/")
    name = min(one for one in bucket.objects() if re.search(f"-6/?{run.arrays}", one))
    bucket.put({name: content})
    assert run(bucket.uri("run"), 2) == run.metrics
    said = capsys.readouterr().err
    assert f'"{bucket.shown("run/" + run.name(6))}" is damaged' in said
    assert_no_secret(bucket, said)


def test_a_folder_that_cannot_be_written_is_refused_before_training(
    jax_run, gcs, impatient, capsys
):
    gcs.fail(403, "^(POST|PUT|DELETE)")
    with pytest.raises(SpecError, match=f"^{gcs.shown('run')} cannot be written.*rights"):
        jax_run(gcs.uri("run"), 2)
    assert "training a" not in capsys.readouterr().err


@large
def test_a_finished_run_is_evaluated_with_rights_to_read_only(run, gcs):
    gcs.upload(run.folder, "run/")
    gcs.fail(403, "^(POST|PUT|DELETE)")
    assert run(gcs.uri("run"), 2) == run(gcs.uri("run"), 2, "--eval_only") == run.metrics


@large
def test_a_warm_start_from_one_store_into_another(run, gcs, s3, tmp_path):
    s3.upload(run.folder, "old/")
    expected = run(tmp_path, 1, f"--warm_start={run.folder}")
    assert run(gcs.uri(), 1, f"--warm_start={s3.uri('old')}") == expected
    assert run(s3.uri("new 100%"), 1, f"--warm_start={gcs.uri()}")["step"] == 3


@large
@pytest.mark.parametrize("folder", ["a b/100%41#é", "run[1]", "run?retry_limit_seconds=9"])
def test_odd_names_and_options_lead_all_clients_to_one_place(run, gcs, folder):
    run(gcs.uri(folder), 1)
    assert run(gcs.uri(folder), 2) == run.metrics
    assert all(name.startswith(folder.partition("?")[0] + "/") for name in gcs.objects())


@large
@pytest.mark.parametrize("name", ["checkpoint_jax_v2", "checkpoint_jax_v5"])
def test_a_released_checkpoint_opens_in_a_bucket(train, bucket, name):
    bucket.upload(folder := RELEASED / name, "run/")
    files = folder / "job.toml", folder / "rows.csv"
    found = train(*files, f"--model_dir={bucket.uri('run')}", "--eval_only")
    assert found == near(json.loads((folder / "metrics.json").read_text()))


def test_tensorflow_resumes_in_a_folder_whose_name_it_takes_for_a_pattern(tf_run, tmp_path):
    tf_run(tmp_path / "run[1]", 1)
    assert tf_run(tmp_path / "run[1]", 2) == tf_run.metrics


def test_a_folder_of_someone_elses_is_not_taken_for_an_unfinished_save(jax_run, tmp_path):
    (tmp_path / "jax-1").mkdir()
    shutil.copy(jax_run.files[1], tmp_path / "jax-1")
    with pytest.raises(SpecError, match="is not a checkpoint of ours"):
        jax_run(tmp_path, 1)


@large
def test_a_linked_checkpoint_is_left_whole_when_it_gets_old(jax_run, tmp_path):
    other = shutil.copytree(jax_run.folder, tmp_path / "other")
    before = sorted(other.rglob("*"))
    (tmp_path / "run").mkdir()
    (tmp_path / "run/jax-6").symlink_to(other / "jax-6")
    jax_run(tmp_path / "run", 5)
    assert not (tmp_path / "run/jax-6").exists() and sorted(other.rglob("*")) == before


@large
def test_the_requests_of_one_save(run, gcs):
    gcs.upload(run.folder, "run/")
    counts = []
    for epochs, flags in ((3, []), (4, []), (5, ["--checkpoint_every=1"])):
        gcs.requests()
        run(gcs.uri("run"), epochs, *flags)
        counts.append(Counter(one.line.split()[0] for one in gcs.requests()))
    files = len(gcs.objects(f"run/{run.name(15)}"))
    requests = (counts[2] - counts[1]).total() / 2
    print(f"{run.framework}: {requests} requests for {files} files", counts)
    assert requests <= 2 * files + 35


def test_a_tensorflow_pod_is_refused_a_folder_that_its_hosts_cannot_reach(
    job_files, tmp_path, monkeypatch
):
    flags = job_files[0], "rows.tfrecord", "--strategy=tpu", "--tpu=v5p-16", "--tpu_name=pod"
    loaded_job(*flags, "--model_dir=gs://b/run")
    with pytest.raises(SpecError, match=r'cannot reach "s3://b/run"\. Use a gs://'):
        loaded_job(*flags, "--model_dir=s3://key:secret@b/run?region=x")
    for folder in ("run[1]", "a\\b"):
        with pytest.raises(SpecError, match="cannot reach"):
            loaded_job(*flags, f"--model_dir=gs://b/{folder}")
    (here := tmp_path / "launched[here]").mkdir()
    monkeypatch.chdir(here)
    loaded_job(*flags, "--model_dir=run")
