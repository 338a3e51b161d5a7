"""The Dockerfile's steps, run with no Docker: each stage is a chroot of a minimal Debian."""

import json
import os
import re
import shutil
import signal
import ssl
import string
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.install.environments import run
from tests.launch.cloud import wait_until
from tests.libtpu_envs import offline
from tests.train.jobs import CONFIG

# It mounts in a namespace of its own, so nothing stays mounted.
ENTER = 'mount --rbind /dev "$0/dev" && mount --rbind /proc "$0/proc" && exec chroot "$0" "$@"'


def instructions():
    text = re.sub(r"(?m)^#.*|\\\n", "", (ROOT / "Dockerfile").read_text())
    return [line.split(maxsplit=1) for line in text.splitlines() if line]


def context_names():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    return [line[1:] for line in lines if line.startswith("!")]


def test_the_context_has_all_that_is_copied():
    copies = [text.split()[:-1] for verb, text in instructions() if verb == "COPY"]
    paths = [Path(path) for sources in copies if "--from" not in sources[0] for path in sources]
    assert all((ROOT / path).exists() for path in paths)
    assert {path.parts[0] for path in paths} == set(context_names())


class Stage:
    def __init__(self, base, root):
        run("cp", "-a", base, root)
        self.root, self.folder = root, "/"
        self.variables = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
        self.variables["PIP_CERT"] = "/etc/ssl/certs/ca-certificates.crt"

    def path(self, name):
        return self.root / os.path.join(self.folder, name).lstrip("/")

    def command(self, *words):
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        inside = ["env", "-i", "-C", self.folder, *variables, *words]
        return ["unshare", "--mount", "sh", "-c", ENTER, self.root, *inside]


def base_image(folder):
    """Stands in for the official one: that Debian, this Python, and what its modules link to."""
    release, debian = re.search(r"python:([\d.]+)-slim-(\w+)", instructions()[0][1]).groups()
    prefix = Path(sys.base_prefix)
    if os.geteuid() or not shutil.which("debootstrap"):
        pytest.skip("needs root and debootstrap")
    if not sys.version.startswith(f"{release}.") or prefix == Path("/usr"):
        pytest.skip(f"needs Python {release} in a folder of its own")
    libraries = "libssl3,libffi8,libsqlite3-0,libreadline8,libexpat1,tzdata"
    run("debootstrap", "--variant=minbase", f"--include={libraries}", debian, folder)
    ignored = shutil.ignore_patterns("site-packages", "test", "__pycache__")
    for part in ("include", "lib"):
        shutil.copytree(
            prefix / part, folder / "usr/local" / part, True, ignored, dirs_exist_ok=True
        )
    shutil.copy(prefix / f"bin/python{release}", folder / "usr/local/bin/python")
    (folder / "etc/ssl/certs").mkdir(parents=True, exist_ok=True)
    authorities = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
    shutil.copy(authorities, folder / "etc/ssl/certs/ca-certificates.crt")
    shutil.copy("/etc/hosts", folder / "etc")
    run("chroot", folder, "ldconfig")
    return folder


def build(folder):
    """Returns the last stage, and its entry point."""
    base, context, stages = base_image(folder / "base"), folder / "context", {}
    context.mkdir()
    for name in context_names():
        run("cp", "-a", ROOT / name, context)
    # Not every registry serves libtpu, and nothing here could use it.
    pins = context / "tpuinput/_launch/host/requirements-jax.txt"
    pins.write_text(re.sub(r"(?m)^libtpu==.*\n", "", pins.read_text()))
    for verb, text in instructions():
        words = text.split()
        if verb == "FROM":
            stage = stages[words[-1]] = Stage(base, folder / f"stage{len(stages)}")
        elif verb == "ENV":
            for name, _, value in (word.partition("=") for word in words):
                stage.variables[name] = string.Template(value).substitute(stage.variables)
        elif verb == "WORKDIR":
            stage.folder = text
            stage.path("").mkdir()
        elif verb == "COPY" and words[0].startswith("--from="):
            run("cp", "-a", stages[words[0][7:]].path(words[1]), stage.path(words[2]))
        elif verb == "COPY":
            run("cp", "-a", *(context / word for word in words[:-1]), stage.path(words[-1]))
        elif verb == "RUN":
            cut_off = [] if re.search("apt-get|pip install", text) else offline()
            run(*cut_off, *stage.command("sh", "-c", text))
        elif verb == "ENTRYPOINT":
            entry_point = json.loads(text)
        else:
            assert verb in ("ARG", "CMD")
    return stage, entry_point


@pytest.mark.large
def test_the_image_has_no_compiler_and_trains_saves_and_resumes(tmp_path, job_files):
    image, program = build(tmp_path)
    assert not run(*image.command("sh", "-c", "for p in c++ cc cmake; do command -v $p; done; :"))
    image.path("job.toml").write_text(CONFIG)
    shutil.copy(job_files[1], image.path("rows.csv"))
    image.variables |= {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    arguments = ["launch", "--in_pod", "job.toml", "rows.csv", "--rehearse", "--model_dir=/run/m"]
    log = tmp_path / "log"
    for epochs in (1000, 1001):
        command = [*offline(), *image.command(*program, *arguments, f"--epochs={epochs}")]
        with log.open("w") as output, subprocess.Popen(command, stderr=output) as pod:
            try:
                wait_until(lambda: "saved " in log.read_text() or pod.poll() is not None, 600)
            finally:
                pod.terminate()
        assert pod.returncode == 128 + signal.SIGTERM, log.read_text()
        assert "stopped by SIGTERM" in log.read_text().splitlines()[-1]
    assert "restored /run/m/jax-" in log.read_text()
