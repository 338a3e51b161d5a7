"""A printed JobSet, read as Kubernetes and the JobSet controller would read it."""

import base64
import re

import yaml

from tpuinput._cli.main import main

WORDS_CONFIG = """
global_batch_size = 32
tpu = "v5p-8"
[data]
label = "label"
[tables]
users = { vocabulary = "users.txt", dim = 8 }
[features]
user = { table = "users" }
"""
# Nothing opens the data or the checkpoints before a pod runs.
FLAGS = ["--jobset", "--image=images.invalid/trainer:1", "--volume=shared:/mnt/shared"]
FLAGS += ["--model_dir=/mnt/shared/run", "--skip_rehearsal"]
ROWS = "/mnt/shared/rows.csv"
# Words that YAML, kubectl, the kubelet or a shell would take for something else.
ODD = [
    *("no", "y", "On", "null", "~", "1e3", "0o7", "0x1F", "1_000", "12:30", ".inf", "2001-01-01"),
    *("$(HOME)", "$$", "$$(JAX_NUM_PROCESSES)", "$(", "$HOME `id`", "a: b #c", "- x", "*a", "&a"),
    *(
        "{a}",
        "[a]",
        "!!int 1",
        "%x",
        "=",
        "<<",
        " a ",
        "'\"\\",
        "a\n---\nkind: Pod\n",
        "\n",
        " a\n",
    ),
    *("\x1b[2J\x85\u2028\ufeff", "é😀\n", "\tx\r\n"),
]


def launch(capfd, *arguments):
    """Returns the status, standard output and standard error."""
    status = main(["launch", *FLAGS, *map(str, arguments)])
    return status, *capfd.readouterr()


def printed_by(capfd, *arguments):
    status, text, told = launch(capfd, *arguments)
    assert status == 0, told
    return Printed(text)


def expanded(text, variables):
    """As the kubelet: $$ is one $, and $(NAME) is the variable, if there is one."""

    def replacement(found):
        return "$" if found[0] == "$$" else variables.get(found[1], found[0])

    return re.sub(r"\$\$|\$\(([^)]*)\)", replacement, text)


class Printed:
    def __init__(self, text):
        self.text = text
        *self.config_maps, self.jobset = yaml.safe_load_all(text)
        (self.replicated,) = self.jobset["spec"]["replicatedJobs"]
        self.job = self.replicated["template"]["spec"]
        self.pod = self.job["template"]["spec"]
        (self.container,) = self.pod["containers"]

    def host_name(self, index):
        name, network = self.jobset["metadata"]["name"], self.jobset["spec"]["network"]
        assert network["enableDNSHostnames"]
        return f"{name}-{self.replicated['name']}-0-{index}.{network.get('subdomain', name)}"

    def variables(self, index=0):
        assert self.job["completionMode"] == "Indexed"
        fields = {"metadata.annotations['batch.kubernetes.io/job-completion-index']": str(index)}
        fields["status.podIP"] = "127.0.0.1"
        found = {}
        for one in self.container.get("env", []):
            if "valueFrom" in one:
                found[one["name"]] = fields[one["valueFrom"]["fieldRef"]["fieldPath"]]
            else:
                found[one["name"]] = expanded(one["value"], found)
        return found

    def command(self, index=0):
        words = self.container["command"] + self.container["args"]
        return [expanded(word, self.variables(index)) for word in words]

    def files(self, volume):
        """Returns {path: bytes} of a volume that comes from a ConfigMap."""
        source = volume["configMap"]
        (found,) = (one for one in self.config_maps if one["metadata"]["name"] == source["name"])
        assert found["metadata"].get("namespace") == self.jobset["metadata"].get("namespace")
        contents = {key: text.encode() for key, text in found.get("data", {}).items()}
        contents |= {
            key: base64.b64decode(text) for key, text in found.get("binaryData", {}).items()
        }
        return {item["path"]: contents[item["key"]] for item in source["items"]}

    def job_failure(self, status, conditions=()):
        """Returns the Job's reason and message when a pod fails so."""
        assert (self.job["backoffLimit"], self.pod["restartPolicy"]) == (0, "Never")
        for index, rule in enumerate(self.job["podFailurePolicy"]["rules"]):
            end = f"matching {rule['action']} rule at index {index}"
            for condition in rule.get("onPodConditions", []):
                if condition["type"] in conditions:
                    return "PodFailurePolicy", f"Pod n/p has condition {condition['type']} {end}"
            codes = rule.get("onExitCodes")
            if codes and (status in codes["values"]) == (codes["operator"] == "In"):
                start = f"Container {codes['containerName']} for pod n/p"
                return "PodFailurePolicy", f"{start} failed with exit code {status} {end}"
        return "BackoffLimitExceeded", "Job has reached the specified backoff limit"

    def action(self, reason, message):
        """Returns what JobSet does when the Job has failed so."""
        for rule in self.jobset["spec"]["failurePolicy"]["rules"]:
            patterns = rule.get("onJobFailureMessagePatterns", [""])
            if reason in rule["onJobFailureReasons"] and any(
                re.search(p, message) for p in patterns
            ):
                return rule["action"]
        return "RestartJobSet"


FREE, COUNTED, FAIL = "RestartJobSetAndIgnoreMaxRestarts", "RestartJobSet", "FailJobSet"
# A pod's status and conditions, and what must follow.
ENDINGS = [
    (143, [], FREE),
    (143, ["DisruptionTarget"], FREE),
    (137, ["DisruptionTarget"], FREE),
    (2, ["DisruptionTarget"], FREE),
    (2, [], FAIL),
    (1, [], COUNTED),
    (75, [], COUNTED),
    (137, [], COUNTED),
]
