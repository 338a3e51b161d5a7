"""What the flags and the config ask for, checked before a framework loads."""

import dataclasses
import importlib.util
import json
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

import tpuinput
from trainer.calls import check_call, is_for_tpu, uses_jax
from trainer.holdout import Holdout
from trainer.options import FLAGS, say, wrong_call

DEFAULT_CPU_REPLICAS = 2
MAX_REHEARSED = 8  # Hosts that a rehearsal reads for one by one, and replicas that it trains on.
# Where libtpu is installed, these keep it from its chips and from a metadata server.
_WITHOUT_TPU = {"TPU_LOAD_LIBRARY": "0", "TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu"}
_PACKAGES = {"tensorflow": ("tf", "tensorflow_recommenders"), "jax": ("jax", "grain")}
JAX_CLUSTER = {
    "JAX_COORDINATOR_ADDRESS": "the first process's HOST:PORT",
    "JAX_NUM_PROCESSES": "their number",
    "JAX_PROCESS_ID": "this one's, from 0",
}
_COPIES = 3  # Of a table in a rehearsal: itself, Adagrad's state, and one while it is made.
_ANY_LIMITS = tpuinput.Limits(256, 256)
_OLD_BUFFER_SIZE = 262_144
_SAMPLED_ROWS = 1_000_000
_LABELS_SEEN = 4096  # By --task=auto.
# The launcher cannot open the hosts' files, so it goes by their names. `Pass` looks inside.
_NOT_TFRECORD = re.compile(
    r"\.(csv|tsv|txt|jsonl?|parquet|arrow|npz)(\.(gz|zst|bz2))?$", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class Job:
    """A job that has passed its checks. The plan is for the topology that the flags promise."""

    config: Any  # From tpuinput.load_config, less `split_by`, which only a holdout reads.
    plan: tpuinput.Plan
    files: list[str]
    holdout: Holdout
    names_split: bool = False  # Whether the config has `split_by`.
    tpu: str | None = None  # The slice that it runs on, or is rehearsed for.
    dense_widths: tuple[int, ...] | None = None  # Of `origin`'s columns, once a file has told.
    mixes_files: bool = True  # False for a run whose checkpoint is of format 1.
    hidden_units: tuple[int, ...] | None = None  # A checkpoint's, in place of the flag's default.

    @property
    def origin(self) -> Any:
        """The config that reads the raw rows, which gives the ids their meaning."""
        return self.config.prepared_from or self.config

    @property
    def config_with_split(self) -> Any:
        """The config whose batches have each row's place, unless the holdout goes by ids."""
        return with_data(self.config, split_by=self.holdout.columns)

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers in each of `origin`'s dense columns."""
        return self.dense_widths or self.origin.dense_widths or (1,) * len(self.origin.data.dense)

    @property
    def units(self) -> tuple[int, ...]:
        """The widths of the dense layers."""
        return (
            tuple(map(int, FLAGS.hidden_units)) if self.hidden_units is None else self.hidden_units
        )

    @property
    def packs(self) -> bool:
        """Whether the ids go to the model as SparseCore buffers."""
        return bool(self.plan.topology.sparsecores_per_core)

    @property
    def reading_hosts(self) -> int:
        """The shares that the rows are read in. A rehearsal of very many hosts reads as one."""
        hosts = self.plan.topology.num_hosts
        return 1 if FLAGS.rehearse and hosts > MAX_REHEARSED and not uses_jax() else hosts

    @property
    def drives_remote_hosts(self) -> bool:
        """Whether this process sends its input pipelines to other machines."""
        return self.tpu is not None and self.plan.topology.num_hosts > 1 and not uses_jax()

    @property
    def shuffling(self) -> dict[str, Any]:
        """The keywords of `tpuinput.read` that give training's order."""
        if FLAGS.shuffle_buffer_size is not None:
            return {"shuffle_buffer_size": FLAGS.shuffle_buffer_size}
        if self.mixes_files:
            return {"shuffle": True}
        return {"shuffle_buffer_size": 0 if self.drives_remote_hosts else _OLD_BUFFER_SIZE}


def with_data(config: Any, **changes: Any) -> Any:
    """Returns the config with other settings under `[data]`."""
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **changes))


def prepare_framework(*, with_tpu: bool, way_out: str = "") -> None:
    """Checks that the framework is installed, and sets what it reads when it loads."""
    extra, package = _PACKAGES[FLAGS.framework]
    if importlib.util.find_spec(package) is None:
        raise tpuinput.Error(
            f'--framework={FLAGS.framework} needs: pip install ".[{extra}]". {way_out}'.strip()
        )
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.update({} if with_tpu else _WITHOUT_TPU, TF_USE_LEGACY_KERAS="1")


def require_strategy(name: str) -> None:
    """Sets --strategy for a launcher, which serves only one."""
    if FLAGS["strategy"].present and FLAGS.strategy != name:
        wrong_call(f"This launcher always uses --strategy={name}.")
    FLAGS["strategy"].parse(name)


def load(arguments: list[str], num_workers: int | None = None) -> Job:
    """Loads `CONFIG FILE...` and runs the checks of `tpuinput check`. It opens no data file."""
    check_call(arguments)
    config = tpuinput.load_config(arguments[0])
    if config.data.label is None:
        raise tpuinput.SpecError(
            f'{arguments[0]} names no label to learn. Put label = "COLUMN" under [data].'
        )
    # Stacks are for SparseCores, which pad dims. Unpadded, the same tables may not stack.
    where: dict[str, Any] = {"global_batch_size": FLAGS.global_batch_size, "stacking": None}
    if is_for_tpu():
        where = {"global_batch_size": FLAGS.global_batch_size, "tpu": FLAGS.tpu}
    elif FLAGS.strategy == "multi_worker":
        where["topology"] = tpuinput.Topology(num_workers or _workers_in_cluster(), 1)
    else:
        where["topology"] = tpuinput.Topology(1, FLAGS.replicas or 1)
    plan = with_limits(config.plan(**where))
    job = Job(
        with_data(config, split_by=()),
        plan,
        arguments[1:],
        Holdout.of(config),
        bool(config.data.split_by),
    )
    if is_for_tpu():
        job = dataclasses.replace(job, tpu=(FLAGS.tpu or config.tpu).strip().lower())
        findings = tpuinput.check(job.plan, job.tpu, optimizer="adagrad")
        if failures := [finding.message for finding in findings if not finding.ok]:
            raise tpuinput.Error("\nerror: ".join(failures))
        _check_tpu(job)
        if hardware_of(job) == "UNSUPPORTED" and not uses_jax():
            job = _with_static_widths(job)
        for finding in findings:
            say(f"{'warning' if finding.warning else 'ok'}: {finding.message}")
    return job


def with_limits(plan: tpuinput.Plan) -> tpuinput.Plan:
    """Returns the plan with the limits of --limits, which must have been fitted for it."""
    return tpuinput.load_limits(plan, *FLAGS.limits) if FLAGS.limits else plan


def with_fitted_limits(job: Job) -> Job:
    """Returns the job with limits from a sample of its files, if it needs some and has none."""
    if job.plan.limits or not job.packs:
        return job
    files = job.files + FLAGS.eval_files
    found = tpuinput.profile(job.config, files, job.plan, sample=_SAMPLED_ROWS)
    rows, total = found.results["rows"], found.results["total_rows"]
    say(f"fitted the limits on {rows:,} of {total:,} rows")
    return dataclasses.replace(job, plan=found.plan)


def with_any_limits(job: Job) -> tpuinput.Plan:
    """Returns the plan to trace. A job that fits its limits when it starts has none yet."""
    if job.plan.limits or not job.packs:
        return job.plan
    return dataclasses.replace(job.plan, limits=dict.fromkeys(job.plan.stacks, _ANY_LIMITS))


def on_live_topology(job: Job, topology: tpuinput.Topology) -> Job:
    """Live devices outrank the flags: only they know the GPUs, and what the TPU really is."""
    if topology == job.plan.topology:
        return job
    if job.tpu:
        say(f"warning: the checks were for {job.plan.topology}, but this TPU is {topology}.")
    plan = dataclasses.replace(job.plan, topology=topology, limits=None)
    return dataclasses.replace(job, plan=with_limits(plan))


def fits_memory(job: Job, copies: int) -> bool:
    """Tells whether this machine can train so many whole copies of the tables."""
    tables = {spec.table for spec in leaves_of(job.plan.features)}
    size = sum(4 * table.vocabulary_size * table.dim for table in tables)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _COPIES * copies * size < 0.8 * memory


def hardware_of(job: Job) -> str:
    """Returns TensorFlow's name for the embedding hardware of the job's TPU."""
    return "V2" if job.packs else "UNSUPPORTED" if job.tpu.startswith(("v5e", "v5lite")) else "V1"


def map_features(change: Callable[[str, Any], Any], features: Any, prefix: str = "") -> Any:
    """Returns a config's nest of specs with `change(path, spec)` in the place of each."""
    if not isinstance(features, dict):
        return change(prefix.removesuffix("/"), features)
    return {key: map_features(change, one, f"{prefix}{key}/") for key, one in features.items()}


def leaves_of(features: Any) -> list[Any]:
    """Returns the leaves of a config's nest in the order of both frameworks: by sorted keys."""
    if not isinstance(features, dict):
        return [features]
    return [leaf for key in sorted(features) for leaf in leaves_of(features[key])]


def check_files(job: Job) -> str:
    """Reads the first rows of the files, and returns the task that the flags and labels imply."""
    if FLAGS.eval_files:
        next(tpuinput.read(job.config, FLAGS.eval_files, per_host_batch_size=1))
    config = job.config_with_split if FLAGS.holdout else job.config
    batch = next(tpuinput.read(config, job.files, per_host_batch_size=_LABELS_SEEN))
    ids = tpuinput.to_ids(job.plan.features, batch["features"])  # The plan's may be narrower.
    if not FLAGS.eval_only and _doubts_a_vocabulary(job, leaves_of(ids)):
        # It refuses one that knows no value, by rows from all over the files.
        one_core = {"topology": tpuinput.Topology(1, 1), "global_batch_size": _LABELS_SEEN}
        plan = job.config.plan(**one_core, stacking=None, replicate_below=0)
        tpuinput.profile(job.config, job.files, plan, sample=_SAMPLED_ROWS)
    if FLAGS.task != "auto":
        return FLAGS.task
    labels = batch["label"].reshape(_LABELS_SEEN, -1)
    kinds = ["binary" if own else "regression" for own in np.isin(labels, (0, 1)).all(axis=0)]
    return ",".join(kinds) if len(set(kinds)) > 1 else kinds[0]


def _doubts_a_vocabulary(job: Job, ids: list[tpuinput.IdBatch]) -> bool:
    """Tells whether some table has no known value among these, or starts as Keras's assets do."""
    known: dict[Any, bool] = {}
    for source, own in zip(job.origin.sources.values(), ids, strict=True):
        if words := source.vocabulary:
            known[words] = known.get(words, False) or (own.values >= words.oov_buckets).any()

    def starts_with_token(path: str) -> bool:
        with open(path, "rb") as file:
            return b"[UNK]" in file.read(8)

    paths = () if job.config.prepared_from else (words.path for words in known)
    return not all(known.values()) or any(map(starts_with_token, paths))


def with_dense_widths(job: Job) -> Job:
    """Returns the job with the widths of its dense columns, which only the files know."""
    if job.origin.dense_widths:
        return job
    return dataclasses.replace(job, dense_widths=widths_in(job.config, job.files))


def widths_in(config: Any, files: list[str]) -> tuple[int, ...]:
    """Returns the numbers that each dense column has in these files."""
    if config.dense_widths:
        return config.dense_widths

    def width(*names: str) -> int:
        own = with_data(config, dense=names)
        return next(tpuinput.read(own, files, per_host_batch_size=1))["dense"].shape[1]

    names = config.data.dense
    return (1,) * len(names) if width(*names) == len(names) else tuple(map(width, names))


def binary_labels(job: Job, task: str) -> tuple[bool, ...]:
    """Tells of each label whether it is binary. `task` has one kind for all, or one for each."""
    kinds = tuple(kind == "binary" for kind in task.split(","))
    return kinds if kinds[1:] else kinds * len(job.config.data.labels)


def _with_static_widths(job: Job) -> Job:
    """With no embedding hardware, ids enter the cores' program, whose shapes are static."""
    sources = job.config.sources

    def bounded(path: str, spec: tpuinput.FeatureSpec) -> tpuinput.FeatureSpec:
        if not spec.max_length and sources[path].is_multivalent:
            raise tpuinput.SpecError(
                f'feature "{path}" has rows of any length, and {job.tpu} takes one static width. '
                "Give it a max_length; `tpuinput profile` shows the longest row.",
                path=path,
            )
        return dataclasses.replace(spec, max_length=spec.max_length or 1)

    plan = dataclasses.replace(job.plan, features=map_features(bounded, job.plan.features))
    return dataclasses.replace(job, plan=plan)


def _workers_in_cluster() -> int:
    if uses_jax():
        count, index = (os.environ.get(name, "") for name in list(JAX_CLUSTER)[1:])
        if JAX_CLUSTER.keys() <= os.environ.keys() and count.isdecimal() and index.isdecimal():
            return int(count)
        raise tpuinput.SpecError(
            "--strategy=multi_worker needs the environment variables "
            f"{', '.join(f'{name} ({meaning})' for name, meaning in JAX_CLUSTER.items())}. "
            "On one machine, scripts/launch_local sets them."
        )
    try:
        cluster = json.loads(os.environ["TF_CONFIG"])["cluster"]
        return len(cluster["worker"]) + len(cluster.get("chief", ()))
    except (KeyError, TypeError, ValueError):
        raise tpuinput.SpecError(
            "--strategy=multi_worker needs a cluster of workers in the environment variable "
            "TF_CONFIG. On one machine, scripts/launch_local sets it."
        ) from None


def _check_tpu(job: Job) -> None:
    name, topology = job.tpu, job.plan.topology
    if name.startswith("tpu7x") and not uses_jax():
        raise tpuinput.SpecError(f"TensorFlow does not run on {name}. Use --framework=jax.")
    if job.drives_remote_hosts and not FLAGS.tpu_name and not FLAGS.rehearse:
        wrong_call(f"{name} has {topology.num_hosts} hosts. Name the TPU VM with --tpu_name.")
    texts = [file for file in job.files + FLAGS.eval_files if _NOT_TFRECORD.search(file)]
    texts += [source.vocabulary.name for source in job.config.sources.values() if source.vocabulary]
    if job.drives_remote_hosts and texts:
        raise tpuinput.SpecError(
            f"{name} has {topology.num_hosts} hosts, which read without Python and so cannot read "
            f'"{texts[0]}". Write the rows as TFRecord files whose ids are integers, with '
            "`tpuinput prepare CONFIG FILE... --format=tfrecord --out=DIR`."
        )
    if job.drives_remote_hosts and FLAGS.shuffle_buffer_size:
        raise tpuinput.SpecError(
            f"{name} has {topology.num_hosts} hosts, which read without Python and so cannot "
            "shuffle in windows. Leave out --shuffle_buffer_size, and they mix all the files."
        )
    if job.drives_remote_hosts and job.packs and job.plan.on_overflow == "split":
        raise tpuinput.SpecError(
            f"{name} has {topology.num_hosts} hosts, which pack without Python and so cannot agree "
            'on minibatches. In the config, set on_overflow = "error" or "drop".'
        )
