"""Runs the examples in the README and the manual, and follows the links."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.processes import FORKED, FRESH, run_example

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/").removesuffix(".md")


def runs_whole(page):
    """Their commands and their Python depend on each other."""
    return page.parent.name == "tutorials" or page.stem in ("README", "daily", "serving")


def blocks(page, kinds="python|sh"):
    """Those fenced as `py`, `bash` or `console` need a TPU, a cloud account or an install."""
    return re.findall(rf"^```({kinds})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def save_modules(page, folder):
    """Writes the blocks that start with a file's name."""
    for _, text in blocks(page, "py"):
        if name := re.match(r"# (\w+\.py)\n", text):
            (folder / name[1]).write_text(text)


def follow(steps, folder):
    """Runs the Python blocks as one program, with the commands between them."""
    shutil.copytree(ROOT / "configs", folder / "configs")
    shell = "__import__('subprocess').run(['bash', '-ec', {!r}], check=True)"
    program = [shell.format(text) if kind == "sh" else text for kind, text in steps]
    (folder / "example.py").write_text("\n".join(program))
    environment = {key: value for key, value in os.environ.items() if key != "TF_USE_LEGACY_KERAS"}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    uses_tensorflow = re.search(r"(?m)^import (tensorflow|tpuinput\.tf)", "\n".join(program))
    child = (FORKED if uses_tensorflow else FRESH).Process(
        target=run_example, args=(folder, environment)
    )
    child.start()
    child.join(900)
    child.kill()
    assert child.exitcode == 0, (folder / "output.txt").read_text()[-4000:]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name_of)
def test_page(page, tmp_path, request):
    if page.stem in ("ranking", "sequences", "serving"):
        for file in request.getfixturevalue("data_dir").glob("movielens/*.csv"):
            shutil.copy(file, tmp_path)
    follow(blocks(page, "python|sh" if runs_whole(page) else "python"), tmp_path)


@pytest.mark.large
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh") and not runs_whole(page)],
    ids=name_of,
)
def test_commands(page, data_dir, tmp_path):
    header, *rows = (data_dir / "movielens/ratings.csv").read_text().splitlines(keepends=True)
    (tmp_path / "ratings.csv").write_text("".join([header, *rows[:80_000]]))
    (tmp_path / "later.csv").write_text("".join([header, *rows[80_000:]]))
    save_modules(page, tmp_path)
    follow(blocks(page), tmp_path)


def test_the_keras_guide_learns_movielens_and_scores_alike_with_no_emulator(data_dir, tmp_path):
    save_modules(ROOT / "docs/guides/keras.md", tmp_path)
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(data_dir / "movielens/ratings.csv", tmp_path)

    def run(program):
        environment = os.environ | {"TF_USE_LEGACY_KERAS": "0"}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, program], **options)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    assert float(re.findall(r"val_rmse: ([\d.]+)", run("train.py"))[-1]) < 0.92
    run("score.py")
    run("export.py")


@pytest.mark.large
def test_the_guide_to_buckets(gcs, data_dir, tmp_path):
    gcs.put({"job.toml": (ROOT / "configs/movielens_vocabulary.toml").read_bytes()})
    gcs.put({"raw/ratings.csv": (data_dir / "movielens/ratings.csv").read_bytes()})
    found = blocks(ROOT / "docs/guides/buckets.md", "bash|py")
    kinds = {"bash": "sh", "py": "python"}
    follow([(kinds[kind], text.replace("BUCKET", gcs.name)) for kind, text in found], tmp_path)
    assert "export.json" in gcs.objects("model/")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```text\n$ " in page.read_text()], ids=name_of
)
def test_shown_output(page, data_dir, tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    shutil.copy(data_dir / "movielens/ratings.csv", tmp_path)
    for _, text in blocks(page, "text"):
        if text.startswith("$ tpuinput"):
            command, shown = text.removeprefix("$ ").split("\n", 1)
            done = subprocess.run(
                [sys.executable, "-m", *command.split()],
                cwd=tmp_path,
                capture_output=True,
                text=True,
            )
            assert " ".join(shown.split()) in " ".join(done.stdout.split()), (
                done.stdout + done.stderr
            )


def test_the_index_and_the_site_have_every_page():
    pages = {f"{name_of(page)}.md" for page in ROOT.glob("docs/**/*.md")} - {"index.md"}
    for listing in ("docs/index.md", "mkdocs.yml"):
        assert set(re.findall(r"[\w/-]+\.md", (ROOT / listing).read_text())) - {"index.md"} == pages


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.large
def test_the_site_builds_strictly(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
