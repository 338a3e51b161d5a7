"""The C++ tests of the kernel and the op: with sanitizers, a fuzzer, other CPUs and Bazel."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tpuinput._pack import _kernel

KERNEL, TESTS = ROOT / "tpuinput/_pack/kernel", ROOT / "tests/pack/kernel"
OP = ROOT / "tpuinput/tf/_sparsecore/op"
SIMDE = ["-DTPUINPUT_SIMDE", "-mavx2", "-Wno-psabi"]
FUZZ_SECONDS = int(os.environ.get("TPUINPUT_FUZZ_SECONDS", 60))
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The quickest to compile. Under the address randomisation of newer kernels, older runtimes of
# AddressSanitizer cannot start a position-independent program.
QUICK_SANITIZE = [*SANITIZE, "-O0", "-no-pie"]


def tool(name, package):
    return shutil.which(name) or pytest.skip(f"needs {name} (Debian: {package})")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", **options)
    assert done.returncode == 0, (done.stdout + done.stderr)[-8000:]
    return done.stdout + done.stderr


def build(folder, compiler, *flags, main="pack_test.cc", simde=False):
    """With `simde`, the AVX-512 path runs on any CPU that has AVX2."""
    sources = [
        *KERNEL.glob("*.cc"),
        *KERNEL.glob("vector/*.cc"),
        OP / "pack_op.cc",
        OP / "refusals.cc",
        TESTS / main,
    ]
    sources += [
        TESTS / f"{name}.cc" for name in ("random_case", "simple_packer", "fake_tensorflow")
    ]
    common = ["-std=c++17", "-O2", "-g1", "-pthread", "-fno-strict-aliasing", "-ffp-contract=off"]
    common += ["-Wall", "-Wextra", "-Werror", f"-I{KERNEL}", f"-I{OP}", *flags]

    def compiled(source):
        stand_in = SIMDE if simde and source.stem == "avx512" else []
        run(compiler, *common, *stand_in, "-c", source, "-o", folder / f"{source.stem}.o")
        return folder / f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        run(compiler, "-pthread", *flags, *pool.map(compiled, sources), "-o", folder / "program")
    return folder / "program"


def needs_simde():
    """Tells whether this CPU can run the AVX-512 path only through SIMDe."""
    if _kernel.widest_path() != _kernel.Path.AVX2:
        return False
    if not Path("/usr/include/simde").exists():
        pytest.skip("needs AVX-512, or SIMDe (Debian: libsimde-dev)")
    return True


def widest():
    return "portable" if _kernel.widest_path() == _kernel.Path.PORTABLE else "AVX-512"


def test_a_few_cases_under_gccs_sanitizers(tmp_path):
    assert "200 cases" in run(build(tmp_path, "g++", *QUICK_SANITIZE), "200")


@pytest.mark.large
def test_every_path_as_gcc_compiles_it(tmp_path):
    program = build(tmp_path, tool("g++", "g++"), "-O3", simde=needs_simde())
    assert f"5000 cases up to the {widest()} path" in run(program, "5000")


@pytest.mark.large
def test_address_and_undefined_behaviour_sanitizers(tmp_path):
    program = build(tmp_path, tool("clang++", "clang"), *SANITIZE, simde=needs_simde())
    assert f"2000 cases up to the {widest()} path" in run(program)


@pytest.mark.large
def test_thread_sanitizer(tmp_path):
    program = build(tmp_path, tool("clang++", "clang"), "-fsanitize=thread", simde=needs_simde())
    # Older runtimes cannot start under the address randomisation of newer kernels.
    assert "1000 cases" in run(tool("setarch", "util-linux"), "-R", program, "1000")


@pytest.mark.large
def test_fuzzer(tmp_path):
    flags = [*SANITIZE, "-fsanitize=fuzzer"]
    program = build(
        tmp_path, tool("clang++", "clang"), *flags, main="pack_fuzz.cc", simde=needs_simde()
    )
    # A child starts with its parent's peak memory, which libFuzzer would count towards its limit.
    # `timeout` is a small parent.
    command = ["timeout", str(FUZZ_SECONDS + 300), program, f"-max_total_time={FUZZ_SECONDS}"]
    report = run(*command, "-seed=1", "-max_len=512", cwd=tmp_path)
    print(report[-300:])
    assert "DONE" in report


@pytest.mark.large
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 compiler")
def test_the_oldest_x86_64(tmp_path):
    emulator = tool("qemu-x86_64", "qemu-user")
    program = build(tmp_path, tool("g++", "g++"), "-static")
    assert "portable path" in run(emulator, "-cpu", "Opteron_G1", program, "300")


@pytest.mark.large
def test_arm(tmp_path):
    emulator = tool("qemu-aarch64", "qemu-user")
    program = build(tmp_path, tool("aarch64-linux-gnu-g++", "g++-aarch64-linux-gnu"), "-static")
    assert "portable path" in run(emulator, program, "300")


@pytest.mark.large
def test_bazel():
    bazel, environment = shutil.which("bazel"), dict(os.environ)
    if not bazel:
        prefix, release = ROOT / ".venvs/bazel", (ROOT / ".bazelversion").read_text().strip()
        bazel = prefix / "bin/bazel"
        if not bazel.exists():
            micromamba = shutil.which("micromamba") or pytest.skip("needs bazel or micromamba")
            run(micromamba, "create", "-y", "-p", prefix, "-c", "conda-forge", f"bazel={release}")
        environment["JAVA_HOME"] = str(prefix / "lib/jvm")
    # With no network, local folders stand in for the rule sets that Bazel would download.
    rules = Path(os.environ.get("TPUINPUT_BAZEL_RULES", ROOT.parent / "shared/bazel-offline"))
    offline = [
        f"--override_repository={path.parent.name}={path.parent}"
        for path in rules.glob("*/WORKSPACE")
    ]
    if offline:
        offline.append("--experimental_repository_disable_download")
    command = [bazel, "--batch", "test", "//...", "--experimental_convenience_symlinks=ignore"]
    assert "PASSED" in run(*command, *offline, cwd=ROOT, env=environment)
