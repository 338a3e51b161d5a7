"""Keeps the rows that a checkpoint was trained on out of those that are held out.

Checkpoints of formats 1 and 2, and prepared folders of version 1, hold rows out by their ids. Raw
files and prepared data can then hold out different rows, so such a run accepts only the kind that
it was trained on. Those formats do not record the kind. It is known in the middle of an epoch, and
does not matter if both kinds hold out the same rows. They may differ if a feature of one id has an
empty row, or under `on_invalid`, `truncate`, or a `padding_id` other than 0. The run is then
refused until it gets --trained_on=raw or --trained_on=prepared, which the next checkpoint records.

For --holdout_periods, a checkpoint records the last period of its training files, and a warm start
inherits that. Holding out that period or an earlier one is refused. A checkpoint up to format 5, or
one trained with another --order_by or period length, cannot tell, and needs
--trained_on=other_rows.
"""

import dataclasses

import numpy as np

from tpuinput import SpecError, read, to_ids
from tpuinput._config.model import histories_of
from tpuinput._console import step_progress
from tpuinput._spec.nest import flatten
from tpuinput._train.checkpoint.record import RunRecord
from tpuinput._train.job.job import Job
from tpuinput._train.job.time_split import PeriodName, last_period, periods_in

_BATCH_SIZE = 4096
_IF_OTHER_ROWS = "If it was trained on none of these rows, pass --trained_on=other_rows."


def last_period_of(job: Job, saved: RunRecord, *, warm: bool) -> PeriodName | None:
    """Returns the last period that a checkpoint has seen, or refuses to hold that one out."""
    options, then = job.options, saved.last_period
    if not job.time_split:
        return then
    held_out = [
        PeriodName.of(file, options.order_by)
        for file in periods_in(job.time_split.held_out, options.order_by)
    ]
    is_known = then is not None and then.compares_with(held_out[0])
    if options.trained_on == "other_rows" and (warm or not is_known):
        return last_period(job.time_split.training, options.order_by)
    if then is None or not is_known:
        problem = (
            "It does not record which of these periods it has seen. If it was trained on none "
            f"from {held_out[0]} on, pass --trained_on=other_rows. Otherwise use a new --model_dir."
        )
    elif (unseen := sum(one.key > then.key for one in held_out)) == len(held_out):
        return then
    else:
        advice = "Add a later period, or train anew in another --model_dir."
        advice = f"Pass --holdout_periods={unseen}." if unseen else advice
        problem = f"Its files go up to {then}, and {held_out[0]} is held out. {advice}"
        problem += f" {_IF_OTHER_ROWS}" if warm else ""
    raise SpecError(
        f"--holdout_periods could score rows that the checkpoint was trained on. {problem}"
    )


def check_keeps_order(job: Job, saved: RunRecord) -> None:
    """Refuses to train on all periods at once in a run that has taken them in order.

    That would train on the held-out period, and repeat the earlier ones.
    """
    if saved.step and saved.last_period and not job.options.order_by:
        raise SpecError(
            f"The checkpoint was trained with --order_by={','.join(saved.last_period.columns)}, "
            "and this command would train it on all the files again, mixed. To only evaluate, "
            "score or export, add --eval_only. To train on new periods, pass that --order_by. To "
            "mix the files, pass --warm_start and a new --model_dir."
        )


def with_holdout_of(job: Job, saved: RunRecord, *, warm: bool, quiet: bool) -> Job:
    """Returns the job with a checkpoint's held-out rows, or refuses one that cannot have them."""
    options = job.options
    if not options.holdout or (warm and options.trained_on == "other_rows"):
        return job
    then, is_prepared = saved.holdout, bool(job.config.prepared_from)
    if not then.columns and then.prepared is None:
        # In the middle of an epoch, the reader's state accepts only the run's files.
        if saved.reader and saved.epoch < options.epochs and not (warm or options.eval_only):
            then = dataclasses.replace(then, prepared=is_prepared)
        elif options.trained_on in ("raw", "prepared"):
            then = dataclasses.replace(then, prepared=options.trained_on == "prepared")
    if problem := _mismatch(job, dataclasses.replace(saved, holdout=then), quiet):
        problem += f" {_IF_OTHER_ROWS}" if warm else ""
        raise SpecError(f"--holdout could score rows that the checkpoint was trained on. {problem}")
    return dataclasses.replace(job, holdout=then)


def _mismatch(job: Job, saved: RunRecord, quiet: bool) -> str:
    """Says why the job may hold out rows that the checkpoint did not, and what to do."""
    then, now, share = saved.holdout, job.holdout, saved.settings["--holdout"]
    if job.options.holdout > share:
        if not share:
            return "It held out none, so evaluate on --eval_files."
        return f"It held out fewer, so pass --holdout={share}."
    if then.columns:
        if then.columns == now.columns:
            return ""
        by = f"split_by = {list(now.columns)}" if now.columns else "ids, until it is prepared again"
        return f"It held out rows by split_by = {list(then.columns)}, and this data goes by {by}."
    if histories_of(job.config):
        return "It held out single rows, and histories need whole users. Use --eval_files."
    if job.names_split:
        return "It held out rows by their ids, so leave split_by out of the config."
    if then.prepared is None:
        feature = _changed_by_preparing(job, quiet)
        return feature and (
            f'It held out rows by their ids, and those of feature "{feature}" can differ between '
            "raw files and prepared data. It does not record which it was trained on, so pass "
            "--trained_on=raw or --trained_on=prepared."
        )
    if then.prepared != bool(job.config.prepared_from):
        kind = "prepared data" if then.prepared else "the raw files"
        return f"It held out rows by their ids in {kind}, so give it {kind}."
    return ""


def _changed_by_preparing(job: Job, quiet: bool) -> str:
    """Returns a feature whose ids may sum otherwise in prepared data than in raw files, or "".

    `prepare` cleans the ids. In a column with no weights and no row of several ids, it also
    stores an empty row as the id -1.
    """
    sources = job.origin.sources
    for path, source in sources.items():
        spec = source.spec
        if spec.padding_id or spec.on_invalid != "error" or spec.truncate != "error":
            return path
    reader = read(job.config, job.files, per_host_batch_size=_BATCH_SIZE)
    title = "looking for empty rows, which --trained_on skips"
    with step_progress(title, reader.num_steps, quiet=quiet) as show:
        for done, batch in enumerate(reader, 1):
            _, cleaned = flatten(to_ids(job.config.features, batch["features"]))
            for (path, source), ids in zip(sources.items(), cleaned, strict=True):
                lengths = np.diff(ids.offsets)[batch["mask"]]
                if not source.weights and lengths.min() == 0 and lengths.max() <= 1:
                    return path
            show(done, "")
    return ""
