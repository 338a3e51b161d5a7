"""Makes a job from the flags and the config. It opens no data file, so the launcher can call it."""

import dataclasses
import json
import os
import re
from collections.abc import Sequence

from tpuinput import (
    Config,
    Error,
    FeatureSpec,
    SpecError,
    Topology,
    check,
    load_config,
    load_limits,
)
from tpuinput._config.columns import used_joins
from tpuinput._config.model import histories_of, vocabularies_of
from tpuinput._console import UsageError, tell
from tpuinput._model import user_model
from tpuinput._spec.checks import quoted
from tpuinput._storage.places import Place, shown
from tpuinput._train.holdout import Holdout
from tpuinput._train.job.frameworks import JAX_CLUSTER, direct_path, matches_itself
from tpuinput._train.job.job import Job, changed_features, with_data
from tpuinput._train.job.options import TrainOptions

# The launcher cannot open the hosts' files, so it goes by their names. The hosts look inside.
_NOT_TFRECORD = re.compile(
    r"\.(csv|tsv|txt|jsonl?|parquet|arrow|npz)(\.(gz|zst|bz2))?$", re.IGNORECASE
)


def load_job(
    options: TrainOptions, config_path: str, files: Sequence[str], num_workers: int | None = None
) -> Job:
    """Loads the config, and runs the checks of `tpuinput check`."""
    if options.eval_only and not files:
        files = options.eval_files
    options.check(has_files=bool(files))
    if options.model:
        user_model.locate(options.model)
    config = load_config(config_path)
    if config.data.label is None:
        raise SpecError(
            f'{shown(config_path)} names no label to learn. Put label = "COLUMN" under [data].'
        )
    if options.holdout and histories_of(config):
        _check_holds_out_users(config)
    size, tpu = options.global_batch_size, ""
    if options.strategy == "tpu" or options.rehearse:
        plan = config.plan(options.tpu, global_batch_size=size)
        tpu = (options.tpu or config.tpu or "").strip().lower()
    else:
        topology = Topology(1, options.replicas or 1)
        if options.strategy == "multi_worker":
            topology = Topology(num_workers or _workers_in_cluster(options), 1)
        # Stacks are for SparseCores, which pad dims. Unpadded, the same tables may not stack.
        plan = config.plan(topology=topology, global_batch_size=size, stacking=None)
    job = Job(
        options,
        with_data(config, split_by=()),
        load_limits(plan, *options.limits) if options.limits else plan,
        list(files),
        Holdout.of(config),
        task="binary" if options.task == "auto" else options.task,  # Until the labels are seen.
        hidden_units=() if options.model else tuple(map(int, options.hidden_units)),
        names_split=bool(config.data.split_by),
        tpu=tpu,
    )
    return _checked_for_tpu(job) if tpu else job


def _check_holds_out_users(config: Config) -> None:
    """A holdout by anything else would put held-out events into the histories of training rows."""
    if not Holdout.of(config).columns:
        each = (f"[histories.{one.name}] goes by {quoted(one.by)}" for one in histories_of(config))
        raise SpecError(
            "With histories, --holdout keeps whole users out, by a column of the log that every "
            f"history goes by. Here there is none: {', '.join(each)}. Hold out the latest period "
            "instead: run `tpuinput prepare --period=1d`, and pass --order_by=period "
            "--holdout_periods=1."
        )


def _checked_for_tpu(job: Job) -> Job:
    findings = check(job.plan, job.tpu, optimizer="adagrad")
    if failures := [finding.message for finding in findings if not finding.ok]:
        raise Error("\nerror: ".join(failures))
    if not job.options.uses_jax:
        if job.tpu.startswith("tpu7x"):
            raise SpecError(f"TensorFlow does not run on {job.tpu}. Use --framework=jax.")
        if job.drives_remote_hosts:
            _check_pod(job)
        if job.hardware == "UNSUPPORTED":
            job = _with_static_widths(job)
    for finding in findings:
        if finding.warning and not job.plan.limits:
            continue  # The trainer fits its own.
        tell(f"{'warning' if finding.warning else 'ok'}: {finding.message}")
    return job


def _check_pod(job: Job) -> None:
    options, pod = job.options, f"{job.tpu} has {job.plan.topology.num_hosts} hosts"
    if histories := histories_of(job.config):
        raise SpecError(
            f"{pod}, which read without Python and so cannot cut [histories.{histories[0].name}]. "
            "Use --framework=jax."
        )
    if not options.tpu_name and not options.rehearse:
        raise UsageError(f"{pod}. Name the TPU VM with --tpu_name.")
    texts = [file for file in job.files + options.eval_files if _NOT_TFRECORD.search(shown(file))]
    texts += [vocabulary.name for vocabulary in vocabularies_of(job.config).values()]
    texts += [name for join in used_joins(job.config) for name in join.files]
    if texts:
        raise SpecError(
            f'{pod}, which read without Python and so cannot read "{shown(texts[0])}". Write the '
            "rows as TFRecord files whose ids are integers, with `tpuinput prepare CONFIG FILE... "
            "--format=tfrecord --out=DIR`."
        )
    for folder in map(Place.of, filter(None, (options.model_dir, options.warm_start))):
        if not (direct_path(folder) and matches_itself(folder.rest)):
            raise SpecError(
                f'{pod}, which save and restore without Python and so cannot reach "{folder}". '
                "Use a gs:// URI with no credentials, options, [ or \\ in it."
            )
    if options.shuffle_buffer_size:
        raise SpecError(
            f"{pod}, which read without Python and so cannot shuffle in windows. Leave out "
            "--shuffle_buffer_size, and they mix all the files."
        )
    if job.packs and job.plan.on_overflow == "split":
        raise SpecError(
            f"{pod}, which pack without Python and so cannot agree on minibatches. In the config, "
            'set on_overflow = "error" or "drop".'
        )


def _with_static_widths(job: Job) -> Job:
    """With no embedding hardware, ids enter the cores' program, whose shapes are static."""
    lengths = {one.name: one.length for one in histories_of(job.config)}

    def bounded(path: str, spec: FeatureSpec) -> FeatureSpec:
        source = job.config.sources[path]
        one = job.origin.sources[path].of_event if source.history else source
        if not spec.max_length and one.is_multivalent:
            raise SpecError(
                f'feature "{path}" has rows of any length, and {job.tpu} takes one static width. '
                "Give it a max_length; `tpuinput profile` shows the longest row.",
                path=path,
            )
        width = lengths[source.history] if source.history else 1
        return dataclasses.replace(spec, max_length=spec.max_length or width)

    return job.with_plan(features=changed_features(job.plan, bounded))


def _workers_in_cluster(options: TrainOptions) -> int:
    if options.uses_jax:
        address, count, index = (os.environ.get(name, "") for name in JAX_CLUSTER)
        if address and count.isdecimal() and index.isdecimal():
            return int(count)
        raise SpecError(
            "--strategy=multi_worker needs the environment variables "
            f"{', '.join(f'{name} ({meaning})' for name, meaning in JAX_CLUSTER.items())}. "
            "On one machine, `tpuinput launch --local=N` sets them."
        )
    try:
        cluster = json.loads(os.environ["TF_CONFIG"])["cluster"]
        return len(cluster["worker"]) + len(cluster.get("chief", ()))
    except (KeyError, TypeError, ValueError):
        raise SpecError(
            "--strategy=multi_worker needs a cluster of workers in the environment variable "
            "TF_CONFIG. On one machine, `tpuinput launch --local=N` sets it."
        ) from None
