"""A printed JobSet against Kubernetes' own kubectl, API server and Job controller, on loopback.

There is no node and no JobSet controller. The test makes the Job, and reports how its pods end.
"""

import contextlib
import json
import shutil
import subprocess

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.launch.cloud import free_ports, wait_until
from tests.launch.gke.printed import ENDINGS, ODD, ROWS, WORDS_CONFIG, launch, printed_by
from tests.launch.gke.test_jobset import EVERY_FLAG

pytestmark = pytest.mark.large
ANY_JOBSET = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: jobsets.jobset.x-k8s.io}
spec:
  group: jobset.x-k8s.io
  names: {kind: JobSet, plural: jobsets}
  scope: Namespaced
  versions:
  - {name: v1alpha2, served: true, storage: true,
     schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}
"""


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    for program in ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl"):
        if not shutil.which(program):
            pytest.skip(f"needs {program} on PATH")
    folder = tmp_path_factory.mktemp("cluster")
    store, peers, port = free_ports(3)
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    key = rsa.generate_private_key(65537, 2048).private_bytes(*pem, serialization.NoEncryption())
    (folder / "key").write_bytes(key)
    (folder / "tokens").write_text("made-up,tests,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    settings = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": "made-up"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
        "current-context": "c",
    }
    (folder / "config").write_text(json.dumps(settings))

    def run(*arguments, text=None, check=True):
        command = ["kubectl", "--kubeconfig=config", "--cache-dir=cache", *arguments]
        done = subprocess.run(command, input=text, cwd=folder, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def start(command):
        log = stack.enter_context((folder / f"{command.split()[0]}.log").open("w"))
        process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
        stack.enter_context(process)
        stack.callback(process.kill)

    with contextlib.ExitStack() as stack:
        store, peers = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peers}"
        start(
            f"etcd --listen-client-urls={store} --advertise-client-urls={store} "
            f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers} "
            f"--initial-cluster=default={peers}"
        )
        start(
            f"kube-apiserver --etcd-servers={store} --secure-port={port} --cert-dir=. "
            "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --token-auth-file=tokens "
            "--endpoint-reconciler-type=none --service-account-issuer=tests "
            "--service-account-key-file=key --service-account-signing-key-file=key "
            "--disable-admission-plugins=ServiceAccount"
        )
        wait_until(lambda: run("get", "--raw=/readyz", check=False) == "ok", 300)
        start(
            "kube-controller-manager --kubeconfig=config --controllers=job --secure-port=0 "
            "--leader-elect=false"
        )
        run("create", "namespace", "team")
        run("apply", "-f", "-", text=ANY_JOBSET)
        run("wait", "--for=condition=Established", "crd/jobsets.jobset.x-k8s.io")
        yield run


def create_job(kubectl, printed, name):
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": printed.job}
    kubectl("create", "--validate=strict", "--warnings-as-errors", "-f", "-", text=json.dumps(job))


def test_kubectl_reads_what_we_wrote(kubectl, capfd, tmp_path):
    (tmp_path / "users.txt").write_bytes("a\né\n".encode("utf-16"))
    (config := tmp_path / "my $(job).toml").write_text(f"{WORDS_CONFIG}# x\n\n\n")
    flags = [f"--env=V{index}={word}" for index, word in enumerate(ODD)]
    printed = printed_by(capfd, config, ROWS, *flags, *EVERY_FLAG)
    kubectl("apply", "--validate=strict", "-f", "-", text=printed.text)
    stored = json.loads(kubectl("get", "-o", "json", "-f", "-", text=printed.text))["items"]
    for ours, theirs in zip([*printed.config_maps, printed.jobset], stored, strict=True):
        assert ours | {"metadata": theirs["metadata"]} == theirs
    create_job(kubectl, printed, "every-flag")


def test_kubectl_takes_the_largest_files_that_we_carry(kubectl, capfd, tmp_path):
    (config := tmp_path / "job.toml").write_text(WORDS_CONFIG)
    for count in range(14_100, 0, -100):
        (tmp_path / "users.txt").write_text("".join(f"<{n:05}>\n" for n in range(count)))
        status, text, _ = launch(capfd, config, ROWS)
        if not status:
            break
    assert 10_000 < count < 14_100
    kubectl("apply", "-f", "-", text=text)


@pytest.mark.parametrize(("status", "conditions", "action"), ENDINGS)
def test_the_job_controllers_words_match_our_rules(
    kubectl, capfd, job_files, status, conditions, action
):
    printed = printed_by(capfd, job_files[0], ROWS, "--tpu=v5p-16", "--spot")
    create_job(kubectl, printed, name := f"ends-{status}-{len(conditions)}")

    def pods():
        return json.loads(kubectl("get", "pods", "-l", f"job-name={name}", "-o", "json"))["items"]

    def failures():
        found = json.loads(kubectl("get", "job", name, "-o", "json"))["status"].get(
            "conditions", []
        )
        return [(one["reason"], one["message"]) for one in found if one["type"] == "Failed"]

    wait_until(lambda: len(pods()) == 2)
    key = "batch.kubernetes.io/job-completion-index"
    assert sorted(pod["metadata"]["annotations"][key] for pod in pods()) == ["0", "1"]
    container = {"name": "trainer", "state": {"terminated": {"exitCode": status}}}
    ended = {"phase": "Failed", "containerStatuses": [container]}
    ended["conditions"] = [{"type": kind, "status": "True"} for kind in conditions]
    patch = ["--subresource=status", "--type=merge", "-p", json.dumps({"status": ended})]
    kubectl("patch", "pod", pod_name := pods()[0]["metadata"]["name"], *patch)
    wait_until(failures)
    ((reason, message),) = failures()
    assert printed.action(reason, message) == action
    shortened = message.replace(f"team/{pod_name}", "n/p")
    assert (reason, shortened) == printed.job_failure(status, conditions)
