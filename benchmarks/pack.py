"""Times `tpuinput.pack` beside jax-tpu-embedding. See docs/reference/performance.md."""

import json
import os
import platform
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import workloads
from absl import app, flags
from timing import interleaved, peak_bytes
from workloads import Workload

import tpuinput
from tpuinput._pack.kernel_caller import KernelCaller
from tpuinput._pack.machine import usable_cpus

SECTIONS = ("main", "detail", "varied", "scaling", "tensorflow")
_SECTIONS = flags.DEFINE_list("sections", list(SECTIONS), f"Which of {', '.join(SECTIONS)} to run.")
_SECONDS = flags.DEFINE_float("seconds", 4, "The least time to spend on each line.")
flags.register_validator("sections", set(SECTIONS).issuperset, f"Choose among {SECTIONS}.")

Makers = Mapping[str, Callable[[], Workload]]

ROOT = Path(__file__).parent.parent
THREADS = usable_cpus()
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["SPARSECORE_INPUT_PREPROCESSING_THREADS"] = str(THREADS)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


def row(*cells: object) -> None:
    shown = (f"{c:{'.3g' if c < 100 else '.0f'}}" if isinstance(c, float) else c for c in cells)
    print("|", " | ".join(map(str, shown)), "|", flush=True)


def header(*names: str) -> None:
    print()
    row(*names)
    row(*["---"] * len(names))


def packing(workload: Workload, threads: int = THREADS) -> Callable[[], object]:
    return partial(tpuinput.pack, workload.plan, workload.batch, num_threads=threads)


def against_peer(makers: Makers, outside_mean: Makers) -> None:
    from peers import packer  # Loads JAX, which must find the settings above.

    from tpuinput.jax import to_input

    header(
        "Workload", "Ids", "Peer ms", "`pack` ms", "Times as fast", "Drop-in ms", "Times as fast"
    )

    def compare(name: str, workload: Workload) -> tuple[float, float]:
        ours, (peer, drop_in) = packing(workload), packer.calls(workload)
        expected, _ = peer()
        for found in (to_input(ours(), has_leading_dimension=True), drop_in()[0]):
            packer.check_equal(workload.plan, found, expected)
        # Each of ours follows a call of the peer, so neither finds the cache warmed by the other.
        calls = {"peer": peer, "pack": ours, "peer again": peer, "drop-in": drop_in}
        ms = interleaved(calls, _SECONDS.value)
        ratio, drop_in_ratio = ms["peer"] / ms["pack"], ms["peer again"] / ms["drop-in"]
        ids = f"{workload.num_ids:,}"
        row(name, ids, ms["peer"], ms["pack"], ratio, ms["drop-in"], drop_in_ratio)
        return ratio, drop_in_ratio

    ratios = [compare(name, make()) for name, make in makers.items()]
    means = [statistics.geometric_mean(column) for column in zip(*ratios, strict=True)]
    row("geometric mean", "", "", "", means[0], "", means[1])
    for name, make in outside_mean.items():
        compare(name, make())


def floor(workload: Workload) -> Callable[[], object]:
    """Reads the input and writes the buffers, once each, on one thread."""
    buffers = tpuinput.pack(workload.plan, workload.batch).buffers.values()
    output = np.ones(sum(array.size for own in buffers for array in own), np.int32)
    return lambda: ([array.max() for array in workload.arrays()], output.fill(1))


def on_path(path: Any, workload: Workload, threads: int) -> Callable[[], object]:
    call = packing(workload, threads)

    def run() -> object:
        KernelCaller.path = path
        return call()

    return run


def detail() -> None:
    widest = KernelCaller.path
    paths = [path for path in type(widest) if path.value <= widest.value]
    header(
        "Workload",
        "Floor ms",
        "`np.sort` ms",
        *(f"{path.name} ms" for path in paths),
        f"{THREADS} threads ms",
        "Peak MB",
        "Of input + output",
    )
    makers = workloads.MAIN | workloads.BESIDE_MAIN | {"one task": workloads.one_task}
    makers["ragged sequences"] = partial(workloads.sequences, full=False)
    for name, make in makers.items():
        workload = make()
        ids = np.concatenate([getattr(x, "values", x).ravel() for x in workload.batch.values()])
        calls = {"floor": floor(workload), "sort": partial(np.sort, ids)}
        calls |= {path.name: on_path(path, workload, 1) for path in paths}
        calls["threads"] = on_path(widest, workload, THREADS)
        ms = interleaved(calls, _SECONDS.value)
        peak, data = peak_bytes(workload, THREADS)
        row(name, *ms.values(), peak / 1e6, peak / data)


def scaling() -> None:
    sizes, widths, dense = workloads.MLPERF_ROWS, workloads.MLPERF_WIDTHS, workloads.dense
    jobs = {
        "multihot": dense(),
        "10 times the batch": dense(rows=163840),
        "10 times the features": dense(sizes * 10, widths * 10),
    }
    ms = interleaved({name: packing(job) for name, job in jobs.items()}, _SECONDS.value)
    header("Job", "ns an id", "Growth", "Peak MB", "Of input + output")
    each = {name: 1e6 * ms[name] / job.num_ids for name, job in jobs.items()}
    for name, job in jobs.items():
        peak, data = peak_bytes(job, THREADS)
        row(name, each[name], each[name] / each["multihot"], round(peak / 1e6), peak / data)
    del jobs

    header("SparseCores", "`Plan` ms", "`pack` ms", "Buffers MB", "ms a MB")
    for hosts in (8, 32, 128, 512):
        job = dense(rows=4096, topology=tpuinput.Topology(hosts, 4, 4))
        plan = job.plan
        planning = partial(
            tpuinput.Plan,
            plan.features,
            plan.topology,
            global_batch_size=plan.global_batch_size,
            limits=plan.limits,
        )
        ms = interleaved({"plan": planning, "pack": packing(job)}, _SECONDS.value / 2)
        buffers = tpuinput.pack(plan, job.batch).buffers.values()
        size = sum(array.nbytes for own in buffers for array in own) / 1e6
        row(16 * hosts, ms["plan"], ms["pack"], size, ms["pack"] / size)


def tensorflow() -> None:
    """TensorFlow's kernels need a process of their own, with libtpu and with no network."""
    python = ROOT / ".venvs/tensorflow-tpu/bin/python"
    if not python.exists():
        print("\nTensorFlow's own kernels are not installed; `scripts/test --all` installs them.")
        return
    sys.path.append(str(ROOT))
    from tests.libtpu_envs import run_offline

    with tempfile.TemporaryDirectory() as folder:
        done = run_offline("tensorflow-tpu", Path(folder), "benchmarks/tf_kernels.py")
    if done.returncode:
        sys.exit(done.stderr)
    ways = {"distribute": "`distribute`", "with views": "With views", "tf.pack": "`tf.pack`"}
    header(
        "Workload",
        "TensorFlow ms",
        *(x for w in ways.values() for x in (f"{w} ms", "Times as fast")),
    )
    ratios = []
    for ms in map(json.loads, done.stdout.splitlines()):
        ratios.append([ms["tensorflow"] / ms[way] for way in ways])
        pairs = zip((ms[way] for way in ways), ratios[-1], strict=True)
        row(ms["workload"], ms["tensorflow"], *(x for pair in pairs for x in pair))
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    row("geometric mean", "", *(x for mean in means for x in ("", mean)))


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError("This command takes flags only.")
    print(
        f"jax-tpu-embedding {version('jax-tpu-embedding')}, Python {platform.python_version()}, "
        f"{THREADS} threads, {KernelCaller.path.name} path"
    )
    run = {
        "main": partial(against_peer, workloads.MAIN, workloads.BESIDE_MAIN),
        "detail": detail,
        "varied": partial(against_peer, workloads.VARIED, {}),
        "scaling": scaling,
        "tensorflow": tensorflow,
    }
    for section in _SECTIONS.value:
        run[section]()


if __name__ == "__main__":
    app.run(main)
