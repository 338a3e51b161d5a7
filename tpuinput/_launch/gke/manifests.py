"""The Kubernetes objects of a job, as plain data.

Each host is one pod, which takes all of its node's chips, and the pods of a slice share a node
pool. When one pod ends early, JobSet deletes them all and starts them again.

With several hosts, every pod gets these variables, so that JAX asks no metadata server for its
cluster. GKE sets libtpu's, such as TPU_WORKER_ID and TPU_WORKER_HOSTNAMES.

- JAX_COORDINATOR_ADDRESS: NAME-hosts-0-0.NAME:8482, the first pod. JAX has no password for that
  port, so any pod that the cluster's NetworkPolicies allow can reach it.
- JAX_NUM_PROCESSES and JAX_PROCESS_ID: the number of pods, and this one's index.
- TPUINPUT_POD_IP: this pod's IP, the only address on which the first pod's coordinator listens.
- TPUINPUT_START_TIMEOUT: --start_timeout.
"""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from tpuinput._console import UsageError
from tpuinput._launch.gke import nodes
from tpuinput._launch.gke.files import CARRIED_FOLDER, MOST_CARRIED_BYTES, PodFiles
from tpuinput._launch.gke.options import JobSetOptions, pairs
from tpuinput._launch.gke.pod import BAD_INPUT, POD_IP, START_TIMEOUT
from tpuinput._launch.host import variables
from tpuinput._launch.host.watch import STOPPED
from tpuinput._storage.places import Place
from tpuinput._train.job.job import Job

Manifest = dict[str, Any]
_JOB, _CONTAINER = "hosts", "trainer"
_CHIPS = "google.com/tpu"
_PORT = 8482  # JAX's own choice on TPUs.
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_ONE_POOL = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "cloud.google.com/gke-nodepool"}
_LONGEST_NAME = 63


def manifests(
    job: Job, options: JobSetOptions, files: PodFiles, arguments: Sequence[str]
) -> list[Manifest]:
    """Returns a ConfigMap, if any file is carried, and the JobSet."""
    hosts = job.plan.topology.num_hosts
    name = _name(options.name, job.options.model_dir or "", hosts)
    metadata: Manifest = {"name": name, "namespace": options.namespace}
    metadata["labels"] = pairs(options.label) | {"tpuinput/job": name}
    carriers: list[Manifest] = []
    claims = {claim: f"claim-{index}" for index, claim in enumerate(files.claims.values())}
    volumes: list[Manifest] = [
        {"name": volume, "persistentVolumeClaim": {"claimName": claim}}
        for claim, volume in claims.items()
    ]
    mounts = [{"name": claims[claim], "mountPath": path} for path, claim in files.claims.items()]
    if files.carried:
        config_map, source = _config_map(metadata, files)
        carriers.append(config_map)
        volumes.append({"name": "files", "configMap": source})
        mounts.append({"name": "files", "mountPath": CARRIED_FOLDER})

    selector = nodes.node_selector(job.tpu, hosts, options)
    taints = [_CHIPS, *selector.keys() & {nodes.SPOT}]
    container = {
        "name": _CONTAINER,
        "image": options.image,
        "command": ["tpuinput", "launch", "--in_pod"],
        "args": list(map(_unexpanded, arguments)),
        "env": _variables(name, hosts, options),
        "envFrom": [{"secretRef": {"name": secret}} for secret in options.secret],
        "resources": {"limits": {_CHIPS: str(nodes.chips_per_host(job.tpu, hosts))}},
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod = {
        "restartPolicy": "Never",  # JAX cannot readmit one host, so all start again.
        "terminationGracePeriodSeconds": options.stop_timeout,
        # Then ours is not process 1, which would drop a SIGTERM that comes before its handler.
        "shareProcessNamespace": True,
        "serviceAccountName": options.service_account,
        "nodeSelector": selector,
        "tolerations": [{"key": key, "operator": "Exists"} for key in taints],
        "containers": [_without_empty(container)],
        "volumes": volumes,
    }
    pod_rules, set_rules = _failure_rules()
    batch_job = {
        "completionMode": "Indexed",
        "parallelism": hosts,
        "completions": hosts,
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": pod_rules},
        "template": {"metadata": {"labels": metadata["labels"]}, "spec": _without_empty(pod)},
    }
    jobset = {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": _without_empty(metadata | {"annotations": _ONE_POOL if hosts > 1 else None}),
        "spec": {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "failurePolicy": {
                "maxRestarts": options.max_restarts,
                "restartStrategy": "BlockingRecreate",  # No pod starts while an old one saves.
                "rules": set_rules,
            },
            "replicatedJobs": [{"name": _JOB, "replicas": 1, "template": {"spec": batch_job}}],
        },
    }
    return [*carriers, jobset]


def _name(given: str | None, model_dir: str, hosts: int) -> str:
    """By default it follows from the folder, so that two jobs do not write there at once."""
    room = _LONGEST_NAME - len(f"-{_JOB}-0-{hosts - 1}-abcde")  # As JobSet names the last pod.
    if given:
        if len(given) > room:
            raise UsageError(
                f"--name may have {room} characters, since each pod's name adds to it."
            )
        return given
    folder = Place.of(model_dir).rest.rstrip("/")
    words = "-".join(["train", *re.findall("[a-z0-9]+", folder.rpartition("/")[2].lower())])
    return f"{words[:36].rstrip('-')}-{_digest(folder)}"


def _failure_rules() -> tuple[list[Manifest], list[Manifest]]:
    """Returns the Job's rules and the JobSet's. Any other failure is a restart that counts."""
    disrupted = {"onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    codes = {"containerName": _CONTAINER, "operator": "In", "values": [BAD_INPUT, STOPPED]}
    of_pods = [{"action": "FailJob", **rule} for rule in (disrupted, {"onExitCodes": codes})]
    # Only the Job's message tells JobSet which of those rules matched.
    outcomes = {
        "preempted": ("RestartJobSetAndIgnoreMaxRestarts", "has condition DisruptionTarget "),
        "stopped": ("RestartJobSetAndIgnoreMaxRestarts", f"exit code {STOPPED} "),
        "badInput": ("FailJobSet", f"exit code {BAD_INPUT} "),
    }
    of_jobs = [
        {
            "name": name,
            "action": action,
            "onJobFailureReasons": ["PodFailurePolicy"],
            "onJobFailureMessagePatterns": [pattern],
        }
        for name, (action, pattern) in outcomes.items()
    ]
    return of_pods, of_jobs


def _variables(name: str, hosts: int, options: JobSetOptions) -> list[Manifest]:
    """Tells JAX all, since it would otherwise ask the metadata server. GKE adds libtpu's."""
    ours: dict[str, Manifest] = {}
    if hosts > 1:
        values = variables.of_jax_process(f"{name}-{_JOB}-0-0.{name}:{_PORT}", hosts, 0)
        values[START_TIMEOUT] = str(options.start_timeout)
        ours = {key: {"value": value} for key, value in values.items()}
        ours["JAX_PROCESS_ID"] = {"valueFrom": {"fieldRef": {"fieldPath": _INDEX}}}
        ours[POD_IP] = {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    given = {key: {"value": _unexpanded(value)} for key, value in pairs(options.env).items()}
    for key in sorted(given.keys() & {"JAX_NUM_PROCESSES", "JAX_PROCESS_ID"}):
        raise UsageError(f"The JobSet sets {key} for each pod. Leave --env={key} out.")
    return [{"name": key, **value} for key, value in (ours | given).items()]


def _config_map(metadata: Manifest, files: PodFiles) -> tuple[Manifest, Manifest]:
    """Returns the object, and what a volume says of it."""
    texts, others, items = {}, {}, []
    for index, (path, file) in enumerate(files.carried.items()):
        key = f"{index}-" + re.sub(r"[^\w.-]", "_", file.name, flags=re.ASCII)[-100:]
        items.append({"key": key, "path": path})
        content = file.read_bytes()
        try:
            texts[key] = content.decode()
        except UnicodeDecodeError:
            others[key] = base64.b64encode(content).decode()
    contents = _without_empty({"data": texts, "binaryData": others})
    # Named after its contents, so that a later launch cannot change what a restart reads.
    name = f"{metadata['name']}-{_digest(json.dumps(contents))}"
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": _without_empty(metadata | {"name": name}),
        "immutable": True,
        **contents,
    }
    as_json = json.dumps(config_map)
    escaped = sum(map(as_json.count, "<>&"))  # kubectl writes each as six characters.
    if len(as_json) + 5 * escaped > MOST_CARRIED_BYTES:
        raise files.too_large()
    return config_map, {"name": name, "items": items}


def _unexpanded(text: str) -> str:
    """Kubernetes reads $(NAME) as a variable, and $$ as one $."""
    return text.replace("$", "$$")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def _without_empty(fields: Manifest) -> Manifest:
    return {key: value for key, value in fields.items() if value}
