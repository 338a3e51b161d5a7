"""Reads a job's first rows, to find the task, the dense widths, and some mistakes."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from tpuinput import BatchError, Config, IdBatch, Topology, profile, read, to_ids
from tpuinput._analysis.derived.sample import doubts_about
from tpuinput._analysis.scale import scale_advice
from tpuinput._analysis.unknown import unused_first_token
from tpuinput._config.model import (
    dense_widths,
    histories_of,
    is_prepared_log,
    joins_of,
    sources_of,
    vocabularies_of,
)
from tpuinput._console import tell
from tpuinput._order.corpus import Corpus
from tpuinput._spec.nest import flatten
from tpuinput._train.job.frameworks import framework_of_checkpoints
from tpuinput._train.job.job import Job, rows_to_sample
from tpuinput._train.job.time_split import TimeSplit, check_not_earlier

ROWS_SEEN = 4096


def with_first_rows(job: Job) -> Job:
    """Reads the first rows, and returns the job with its task, dense widths and time split."""
    options = job.options
    config = job.config_with_split if options.holdout else job.config
    with warnings.catch_warnings(action="ignore"):  # The passes show them, each on one host.
        if options.holdout_periods:
            split = TimeSplit.of(Corpus(config, job.files).files, options)
            job = dataclasses.replace(job, time_split=split)
        if options.eval_files and is_prepared_log(config):
            check_not_earlier(*(Corpus(config, x).files for x in (options.eval_files, job.files)))
        if options.eval_files or job.time_split:
            held_out, earlier = job.evaluation_files, job.history_files
            next(read(job.config, held_out, per_host_batch_size=1, history_files=earlier))
        first = job.files if options.eval_only else job.training_files
        # Each thread makes a batch ahead, and with long histories one may take a gigabyte.
        threads = 1 if is_prepared_log(config) else None
        batch = next(read(config, first, per_host_batch_size=ROWS_SEEN, num_threads=threads))
    _, ids = flatten(to_ids(job.plan.features, batch["features"]))  # The plan's may be narrower.
    widths = widths_in(job.config, job.files)
    for files in filter(None, (job.files, options.eval_files)):
        warn_of_doubts(job.config, files)
    if not options.eval_only:
        if _doubts_a_vocabulary(job, ids):
            # It refuses one that knows no value, by rows from all over the files.
            plan = job.config.plan(
                topology=Topology(1, 1),
                global_batch_size=ROWS_SEEN,
                stacking=None,
                replicate_below=0,
            )
            profile(job.config, job.files, plan, sample=rows_to_sample(job.config, plan))
        _check_scale(job, scale_advice(job.config, widths, np.abs(batch["dense"]).max(axis=0)))
    if options.task == "auto":
        is_binary = np.isin(batch["label"].reshape(ROWS_SEEN, -1), (0, 1)).all(axis=0)
        kinds = ["binary" if one else "regression" for one in is_binary]
        job = dataclasses.replace(job, task=",".join(kinds) if len(set(kinds)) > 1 else kinds[0])
    types = {name: numbers.dtype.name for name, numbers in batch.get("sequences", {}).items()}
    return dataclasses.replace(
        job, found_types=types, found_widths=job.origin.dense_widths or widths
    )


def warn_of_doubts(config: Config, files: Sequence[str]) -> None:
    has_time_unit = any(source.time_unit for source in sources_of(config))
    if joins_of(config) or histories_of(config) or has_time_unit:
        for doubt in doubts_about(Corpus(config, files)):
            tell(f"warning: {doubt}")


def widths_in(config: Config, files: Sequence[str]) -> tuple[int, ...]:
    """Returns the numbers that each dense column has in these files."""
    return dense_widths(Corpus(config, files).config)


def _check_scale(job: Job, advice: list[str]) -> None:
    """Refuses dense values that would ruin the built-in model. A user's may scale its input."""
    if advice and not job.options.model:
        if framework_of_checkpoints(job.options):
            advice[-1] += (
                " A checkpoint's config cannot change, so that takes a new --model_dir and no "
                "--warm_start. To keep this model, correct the values in the files instead."
            )
        raise BatchError("\nerror: ".join(advice))
    for message in advice:
        tell(f"warning: {message}")


def _doubts_a_vocabulary(job: Job, ids: list[IdBatch]) -> bool:
    """Tells whether some table has no known value among these, or starts as Keras's assets do."""
    known = {
        source.spec.table.name
        for source, rows in zip(sources_of(job.origin), ids, strict=True)
        if source.vocabulary and (rows.values >= source.vocabulary.oov_buckets).any()
    }
    has_token = (any(unused_first_token(*one)) for one in vocabularies_of(job.config).items())
    return known != vocabularies_of(job.origin).keys() or any(has_token)
