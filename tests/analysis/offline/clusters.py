"""Ways to spoil and to watch the jobs of Beam's own `FnApiRunner`."""

import shlex
import subprocess

import apache_beam as beam
import pytest
from apache_beam.transforms.environments import SubprocessSDKEnvironment

PROCESSES = ["--direct_running_mode=multi_processing"]
_environment_of = SubprocessSDKEnvironment.from_command_string


def on_beam(*flags):
    return {"runner": "FnApiRunner", "beam_flags": list(map(str, flags))}


def with_mounts(monkeypatch, *commands):
    """Starts each worker process in a mount namespace of its own, after these commands."""
    alone = ["unshare", "--map-root-user", "--mount"]
    try:
        subprocess.run([*alone, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs user and mount namespaces")

    def environment(command_string):
        script = " && ".join([*commands, f"exec {command_string}"])
        return _environment_of(shlex.join([*alone, "sh", "-c", script]))

    monkeypatch.setattr(SubprocessSDKEnvironment, "from_command_string", environment)


def hide(folder):
    """The worker finds an empty folder, in which it may write."""
    return f"mount -t tmpfs none {shlex.quote(str(folder))}"


def read_only(folder):
    path = shlex.quote(str(folder))
    return f"mount --bind {path} {path} && mount -o remount,bind,ro {path}"


def copy_of(folder):
    """The worker finds what the folder holds, but what it writes stays with it."""
    return f"cd {shlex.quote(str(folder))} && {hide(folder)} && cp -a . {shlex.quote(str(folder))}"


def watch_jobs(monkeypatch, after=lambda number, result: None):
    """Returns a list that gets each job, serialized."""
    jobs, run = [], beam.Pipeline.run

    def watched(pipeline, *arguments):
        jobs.append(pipeline.to_runner_api().SerializeToString())
        after(len(jobs), result := run(pipeline, *arguments))
        return result

    monkeypatch.setattr(beam.Pipeline, "run", watched)
    return jobs


def before_the_shuffle(monkeypatch, step):
    """Puts a step ahead of our GroupByKey. Beam's own transforms import theirs from elsewhere."""
    group = beam.GroupByKey
    monkeypatch.setattr(beam, "GroupByKey", lambda: "Spoil" >> step | group())
