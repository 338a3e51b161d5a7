"""What `tpuinput launch --jobset` prints, and what it refuses."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest
import yaml

from tests.install.environments import run
from tests.launch.gke.printed import (
    ENDINGS,
    FLAGS,
    ODD,
    ROWS,
    WORDS_CONFIG,
    Printed,
    launch,
    printed_by,
)
from tests.libtpu_envs import UV
from tests.train.jobs import CONFIG, parsed
from tpuinput import Topology
from tpuinput._cli.main import main
from tpuinput._launch.gke import nodes
from tpuinput._launch.gke.options import JobSetOptions
from tpuinput._spec.grids import chip_grids

ACCELERATOR, TOPOLOGY = (f"cloud.google.com/gke-tpu-{name}" for name in ("accelerator", "topology"))
EVERY_FLAG = ["--name=clicks", "--namespace=team", "--service_account=trainer", "--secret=aws"]
EVERY_FLAG += ["--reservation=ours", "--label=kueue.x-k8s.io/queue-name=q", "--node_selector=y=1e3"]
EVERY_FLAG += ["--max_restarts=0", "--stop_timeout=900", "--env=A=1", "--topology=4x4x16"]
EVERY_FLAG += ["--tpu=tpu7x-512", "--global_batch_size=1024", "--volume=shared:/again"]


@pytest.fixture
def config(job_files):
    return job_files[0]


@pytest.fixture
def words_config(tmp_path):
    (tmp_path / "users.txt").write_text("a\nb\n")
    (tmp_path / "job.toml").write_text(WORDS_CONFIG)
    return tmp_path / "job.toml"


@pytest.fixture(scope="module")
def validator():
    """Refuses unknown fields and nulls, and words that a field's description does not list."""
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet  # Slow to import.

    schema = JobsetV1alpha2JobSet.model_json_schema()
    for kind in schema["$defs"].values():
        if "oneOf" in kind.get("properties", {}) or "actual_instance" in kind.get("properties", {}):
            kind.clear()  # A quantity, which the models wrap in a class.
            kind["type"] = ["string", "number"]
    for kind in [schema, *schema["$defs"].values()]:
        kind["additionalProperties"] = False
        for field in kind.get("properties", {}).values():
            field["not"] = {"type": "null"}
            about = field.get("description", "")
            listed = re.findall(r'- `"(\w+)"`', about.partition("Possible enum values")[2])
            if found := re.search(r"Valid values are (FailJobSet[\w, ]+)", about):
                listed = found[1].split(", ")
            if listed:
                field["enum"] = listed
    return jsonschema.Draft202012Validator(schema)


@pytest.mark.parametrize("flags", [[], ["--tpu=v6e-16", "--spot"], EVERY_FLAG], ids=len)
def test_the_jobset_fits_the_schema(capfd, config, validator, flags):
    printed = printed_by(capfd, config, ROWS, *flags)
    validator.validate(printed.jobset)
    for right, wrong in [
        ("terminationGracePeriodSeconds", "terminationGracePeriod"),
        ("restartPolicy: Never", "restartPolicy: Seldom"),
        ("action: FailJobSet", "action: Fail"),
        ("backoffLimit: 0", 'backoffLimit: "0"'),
    ]:
        assert not validator.is_valid(Printed(printed.text.replace(right, wrong)).jobset)


def test_each_flag_reaches_its_field(capfd, config):
    printed = printed_by(capfd, config, ROWS, *EVERY_FLAG)
    metadata = printed.jobset["metadata"]
    assert (metadata["name"], metadata["namespace"]) == ("clicks", "team")
    assert metadata["labels"]["kueue.x-k8s.io/queue-name"] == "q"
    assert printed.jobset["spec"]["failurePolicy"]["maxRestarts"] == 0
    assert printed.pod["nodeSelector"] == {
        ACCELERATOR: "tpu7x",
        TOPOLOGY: "4x4x16",
        "cloud.google.com/reservation-name": "ours",
        "y": "1e3",
    }
    assert '"y": "1e3"' in printed.text
    assert printed.pod["serviceAccountName"] == "trainer"
    assert printed.pod["terminationGracePeriodSeconds"] == 900
    assert printed.container["envFrom"] == [{"secretRef": {"name": "aws"}}]
    assert [one.get("persistentVolumeClaim") for one in printed.pod["volumes"]] == [
        {"claimName": "shared"},
        None,
    ]
    assert printed.variables(63) == {
        "A": "1",
        "JAX_COORDINATOR_ADDRESS": f"{printed.host_name(0)}:8482",
        "JAX_NUM_PROCESSES": "64",
        "JAX_PROCESS_ID": "63",
        "TPUINPUT_POD_IP": "127.0.0.1",
        "TPUINPUT_START_TIMEOUT": "600",
    }


# As in XPK. Google's guides to GKE also have 2x4 as one node of 8 chips.
@pytest.mark.parametrize(
    ("tpu", "accelerator", "topology", "hosts", "chips"),
    [
        ("v4-16", "tpu-v4-podslice", "2x2x2", 2, 4),
        ("v5e-4", "tpu-v5-lite-podslice", "2x2", 1, 4),
        ("v5p-8", "tpu-v5p-slice", "2x2x1", 1, 4),
        ("v6e-1", "tpu-v6e-slice", "1x1", 1, 1),
        ("v6e-8", "tpu-v6e-slice", "2x4", 1, 8),
        ("v6e-8", "tpu-v6e-slice", "2x4", 2, 4),
        ("v6e-32", "tpu-v6e-slice", "4x8", 8, 4),
        ("tpu7x-2", "tpu7x", "1x1x1", 1, 1),
        ("tpu7x-8", "tpu7x", "2x2x1", 1, 4),
    ],
)
def test_the_slice(capfd, words_config, tpu, accelerator, topology, hosts, chips):
    top = f'"{tpu}"' + "\nnum_hosts = 2" * ((tpu, hosts) == ("v6e-8", 2))
    words_config.write_text(WORDS_CONFIG.replace('"v5p-8"', top))
    printed = printed_by(capfd, words_config, ROWS, "--global_batch_size=128")
    assert printed.pod["nodeSelector"] == {ACCELERATOR: accelerator, TOPOLOGY: topology}
    assert printed.job["parallelism"] == printed.job["completions"] == hosts
    assert printed.container["resources"] == {"limits": {"google.com/tpu": str(chips)}}
    assert bool(printed.variables()) == ("annotations" in printed.jobset["metadata"]) == (hosts > 1)


@pytest.mark.large
def test_every_slice_that_xpk_lists(tmp_path, monkeypatch, capsys):
    # Its pins clash with ours, and its list needs none of them.
    run(*UV, "pip", "install", "--no-deps", "--target", tmp_path, "xpk==1.16.0")
    monkeypatch.syspath_prepend(tmp_path)
    from xpk.core.system_characteristics import UserFacingNameToSystemCharacteristics as listed

    slices = {name: one for name, one in listed.items() if re.match(r"(v\d\w*|tpu7x)-", name)}
    rows = [one for name, one in slices.items() if name == one.device_type]
    known = {(one.device_type, one.topology) for one in slices.values()}
    options = JobSetOptions("i", *[None] * 3, [], False, None, None, [], [], [], 0, [], True, 1, 1)
    assert len(rows) > 250
    for row in rows:
        tpu, hosts = row.device_type, row.vms_per_slice
        selector, chips = nodes.node_selector(tpu, hosts, options), row.chips_per_vm
        assert selector[ACCELERATOR] == row.gke_accelerator
        assert nodes.chips_per_host(tpu, hosts) == chips
        assert Topology.from_name(tpu).num_hosts == hosts or selector[TOPOLOGY] == "2x4"
        assert (tpu, selector[TOPOLOGY]) in known and row.topology in chip_grids(tpu)
        # For the other sizes XPK has no default of its own choosing, and takes the first it lists.
        if hosts * chips <= (256 if tpu.startswith("v4") else 6144) and tpu != "v4-768":
            assert selector[TOPOLOGY] == row.topology, tpu
        assert ("workload policy" in capsys.readouterr().err) == row.requires_workload_policy


def test_only_a_crash_uses_up_restarts(capfd, config):
    printed = printed_by(capfd, config, ROWS)
    for status, conditions, action in ENDINGS:
        assert printed.action(*printed.job_failure(status, conditions)) == action


def test_names_and_paths_stay_text(capfd, tmp_path):
    config = tmp_path / "$(HOME) 'a': #b\n.toml"
    config.write_text(CONFIG + "# é $(HOME)\r\n")
    files = [f"/mnt/shared/{word}" for word in ODD]
    variables = {f"V{index}": word for index, word in enumerate(ODD)}
    flags = [f"--env={name}={word}" for name, word in (variables | {"HOME": "/h"}).items()]
    printed = printed_by(capfd, *flags, f"--model_dir={files[12]}", "--", config, *files)
    assert printed.text.isascii() and printed.variables() == variables | {"HOME": "/h"}
    program, arguments = printed.command()[:3], printed.command()[3:]
    options, config_there, files_there = parsed(*arguments)
    assert program == ["tpuinput", "launch", "--in_pod"]
    assert (options.model_dir, files_there) == (files[12], files)
    carried = printed.files(printed.pod["volumes"][-1])
    assert carried == {config_there.removeprefix("/etc/tpuinput/"): config.read_bytes()}
    # kubectl reads more bare words as numbers and truth values than PyYAML does.
    scalars = [event for event in yaml.parse(printed.text) if isinstance(event, yaml.ScalarEvent)]
    assert not [one.value for one in scalars if one.value in ODD and not one.style]


def test_small_files_of_this_machine_go_along(capfd, words_config, tmp_path):
    files = {
        "config/job.toml": WORDS_CONFIG.replace("users.txt", "words/users.txt").encode(),
        "config/words/users.txt": "a\né\n".encode("utf-16"),
        "model/models/dlrm.py": b"from sizes import DLRM\n",
        "model/sizes.py": b"DLRM = 1\n",
    }
    for name, content in (files | {"config/words/other.txt": b"", "model/other.py": b""}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    arguments = [tmp_path / "config/job.toml", ROWS, f"--model={tmp_path}/model/models.dlrm:DLRM"]
    printed = printed_by(capfd, *arguments)
    assert printed.files(printed.pod["volumes"][-1]) == files
    assert "--model=/etc/tpuinput/model/models.dlrm:DLRM" in printed.command()

    assert printed_by(capfd, *arguments).text == printed.text
    (tmp_path / "model/sizes.py").write_text("DLRM = 2\n")
    changed = printed_by(capfd, *arguments)
    assert changed.config_maps[0]["metadata"] != printed.config_maps[0]["metadata"]
    assert changed.jobset["metadata"] == printed.jobset["metadata"]


def test_side_tables_and_statistics_go_along(capfd, tmp_path):
    job = WORDS_CONFIG.replace("[data]", '[data]\nstatistics = "s.json"')
    job += (
        'x = { table = "users2", column = "films.year", quantiles = 2 }\n[tables.users2]\ndim = 8\n'
    )
    job += '[joins.films]\nfiles = "films/*.csv"\nkey = "user"\n'
    figures = {"format_version": 1, "missing": [], "dense": {}}
    figures["quantiles"] = {"films.year": {"2": [1, 2, 3]}}
    files = {"job.toml": job, "users.txt": "a\n", "s.json": json.dumps(figures)}
    files |= {"films/a.csv": "user,year\na,1\n", "films/b.csv": "user,year\nb,3\n"}
    (tmp_path / "real/films").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    for name, text in (files | {"films/notes.txt": "Not for the pods."}).items():
        (tmp_path / "real" / name).write_text(text)
    printed = printed_by(capfd, tmp_path / "link/job.toml", ROWS)
    expected = {f"config/{name}": text.encode() for name, text in files.items()}
    assert printed.files(printed.pod["volumes"][-1]) == expected


@pytest.mark.parametrize("word", ["w" * 40, "<" * 10], ids=["long", "escaped"])
def test_a_large_vocabulary_must_go_to_a_bucket(capfd, words_config, gcs, word):
    words_config.with_name("users.txt").write_text("".join(f"{word}{n}\n" for n in range(7000)))
    status, text, told = launch(capfd, words_config, ROWS)
    assert (status, text) == (1, "") and "users.txt" in told and "to a bucket" in told

    gcs.upload(words_config.parent)
    printed = printed_by(capfd, gcs.uri("job.toml"), ROWS)
    assert not printed.config_maps and printed.command()[-2:] == [gcs.uri("job.toml"), ROWS]


def test_files_on_a_volume_stay_there(capfd, words_config, tmp_path):
    (tmp_path / "dlrm.py").write_text("DLRM = 1")
    model = f"--model={tmp_path}/dlrm:DLRM"
    printed = printed_by(capfd, words_config, ROWS, model, f"--volume=home:{tmp_path}")
    assert not printed.config_maps and {model, str(words_config)} < set(printed.command())


def test_a_vocabulary_that_the_pods_cannot_see_is_refused(capfd, words_config, tmp_path):
    (tmp_path / "below").mkdir()
    (config := tmp_path / "below/job.toml").write_text(WORDS_CONFIG.replace("users.", "../users."))
    assert '"../users.txt" is not. Move it.' in launch(capfd, config, ROWS)[2]
    told = launch(capfd, config, ROWS, f"--volume=home:{config.parent}")[2]
    assert f'cannot see "{tmp_path}/users.txt"' in told


@pytest.mark.parametrize("folder", ["Run_1/", "é", "a-" * 100, "9"])
def test_the_default_name_leaves_room_for_the_pods(capfd, config, folder):
    flags = [f"--model_dir=/mnt/shared/{folder}", "--tpu=tpu7x-16384", "--global_batch_size=32768"]
    host = printed_by(capfd, config, ROWS, *flags).host_name(2047).partition(".")[0]
    assert re.fullmatch("[a-z][a-z0-9-]{0,61}[a-z0-9]", f"{host}-abcde")


def test_the_longest_name(capfd, config):
    host = printed_by(capfd, config, ROWS, f"--name={'a' * 47}").host_name(0)
    assert len(f"{host.partition('.')[0]}-abcde") == 63


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--global_batch_size=40"], 1, "nearest sizes that do are 32 and 48"),
        (["--framework=tensorflow"], 2, "--jobset trains with JAX"),
        (["--tpu=v3-8"], 1, "Launch v3-8 on a TPU VM"),
        (["--topology=2x2"], 1, "Give --topology=2x2x1"),
        ([f"--node_selector={TOPOLOGY}=2x2x2"], 1, "Leave it out of --node_selector"),
        (["--image="], 2, "needs --image"),
        (["--image=a b"], 2, "--image must"),
        (["--name=My_Job"], 2, "--name must"),
        ([f"--name={'a' * 48}"], 2, "--name may have 47 characters"),
        (["--namespace=a.b"], 2, "--namespace may"),
        (["--service_account=me@p.iam.gserviceaccount.com"], 2, "Kubernetes service account"),
        (["--label=a"], 2, "KEY=VALUE"),
        (["--volume=/mnt"], 2, "CLAIM:/FOLDER"),
        (["--volume=other:/etc"], 2, "another folder"),
        (["--volume=other:/mnt/shared/"], 2, "another folder"),
        (["--spot", "--reservation=r"], 2, "not both"),
        (["--local=2"], 2, "not both"),
        (["--install"], 2, "--install is for a TPU VM"),
        (["--zone=z"], 2, "--zone is for a TPU VM"),
        (["--rehearse"], 2, "Give it to `tpuinput train`"),
        (["--export=/mnt/shared/x"], 2, "run on one machine"),
        (["--model_dir="], 2, "needs a --model_dir"),
        (["--model_dir=run"], 1, "would not outlive a pod"),
        (["--model_dir=file:///tmp/run"], 1, "would not outlive a pod"),
        (["--model_dir=/mnt/shared/../run"], 1, "would not outlive a pod"),
        (["--model_dir=/mnt/shared2"], 1, "would not outlive a pod"),
        (["more.csv"], 1, 'cannot see "more.csv"'),
        (["--eval_files=/test.csv"], 1, 'cannot see "/test.csv"'),
        (["--warm_start=old"], 1, 'cannot see "old"'),
        (["/mnt/shared/\udcff"], 1, "only UTF-8"),
        (["s3://me:hush@b/x"], 1, "credential in the URI of s3://b/x"),
        (["--model_dir=s3://me:a/hush@b/x"], 1, "credential"),
        (["--eval_files=gs://b/x?access_token=hush"], 1, "credential"),
        (["--env=https_proxy=http://me:hush@proxy:1"], 1, "credential"),
        (["--env=AWS_SECRET_ACCESS_KEY=hush"], 1, "name it with --secret"),
        (["--env=PGPASSWORD=hush"], 1, "name it with --secret"),
        (["--env=DB_PASS=hush"], 1, "name it with --secret"),
        (["--env=AUTHTOKEN=hush"], 1, "name it with --secret"),
        (["--env=JAX_PROCESS_ID=3"], 2, "for each pod"),
        (["--model_dir=gs://b//run"], 1, "doubled slash. Write gs://b/run"),
        (["--model_dir=gss://b/run"], 1, "in no storage"),
        (["gs:///rows"], 1, "names no bucket"),
        (["--model=gs://b/model.py:Model"], 2, "never run from a URI"),
        (["--image=me:hush@images.invalid/trainer"], 2, "no user name or password"),
    ],
)
def test_an_unfit_job_prints_nothing(capfd, config, arguments, status, message):
    found, text, told = launch(capfd, config, ROWS, *arguments)
    assert (found, text) == (status, "") and message in told and "hush" not in told


def test_a_credential_in_a_carried_file_is_refused(capfd, words_config):
    words_config.write_text(f'{WORDS_CONFIG}# vocabulary = "s3://me:hush@b/users.txt"')
    status, text, told = launch(capfd, words_config, ROWS)
    assert (status, text) == (1, "") and "job.toml" in told and "hush" not in told


def test_what_only_looks_like_a_credential_passes(capfd, config):
    files = ["s3://b/x:y@z?region=eu-west-1", "gs://anonymous@b/x"]
    variables = ["--env=TOKENIZERS_PARALLELISM=1", "--env=GOOGLE_APPLICATION_CREDENTIALS=/key.json"]
    assert printed_by(capfd, config, *files, *variables).command()[-2:] == files


def test_a_config_of_hosts_that_gke_lacks_is_refused(capfd, words_config):
    words_config.write_text(WORDS_CONFIG.replace('"v5p-8"', '"v6e-8"\nnum_hosts = 4'))
    assert main(["launch", *FLAGS, str(words_config), ROWS]) == 1
    assert "no v6e-8 of 4 hosts" in capfd.readouterr().err


@pytest.mark.large
def test_the_job_is_traced_and_only_yaml_is_printed(config, tmp_path):
    (tmp_path / "loud.py").write_text(
        "import os\nfrom flax import nnx\n"
        "print('from Python')\nos.write(1, b'from C')\n"
        "class Model(nnx.Module):\n"
        "    def __call__(self, inputs, training):\n"
        "        return inputs['embeddings']['user'][:, :1] + inputs['dense']\n"
    )
    command = [sys.executable, "-m", "tpuinput", "launch", *FLAGS, "--noskip_rehearsal"]
    command += [config, ROWS, "--model=loud:Model"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(text in done.stderr for text in ("ok: JAX lowers", "from Python", "from C"))
    assert done.stdout.startswith("apiVersion") and Printed(done.stdout).jobset["kind"] == "JobSet"
