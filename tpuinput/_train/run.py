"""Trains, saves and evaluates."""

import contextlib
import dataclasses
import math
import time
from typing import Any

import numpy as np

from tpuinput import BatchError, Error, SpecError
from tpuinput._analysis.words import count_of
from tpuinput._config.model import histories_of
from tpuinput._console import step_progress, tell
from tpuinput._order.corpus import Corpus
from tpuinput._order.sharing import listed_alike
from tpuinput._storage import drafts
from tpuinput._storage.places import Place, shown
from tpuinput._train import metrics
from tpuinput._train.backend import Backend
from tpuinput._train.checkpoint import compatibility, leaks
from tpuinput._train.job import limits, time_split
from tpuinput._train.job.job import Job
from tpuinput._train.passes import Pass
from tpuinput._train.rows import RowSelection
from tpuinput._train.scalars import Scalars
from tpuinput._train.stopping import NOTHING_TO_SAVE, StoppedError, StopSignal

Result = dict[str, str | float]  # The line of JSON.


def train_and_evaluate(backend: Backend, stop: StopSignal) -> Result:
    stop.share(backend.agree)
    if stop.agreed:
        raise StoppedError(NOTHING_TO_SAVE)
    if backend.job.time_split:
        _agree_on_periods(backend)
    if not backend.holds_model:
        return _read_only(backend, stop)
    run = _TrainingRun(backend, stop)
    return (None if run.options.eval_only else run.train()) or run.evaluate()


def _agree_on_periods(backend: Backend) -> None:
    """Each host has listed the files by itself, and a new period may have come in between."""
    job, columns = backend.job, backend.job.options.order_by
    corpus = listed_alike(
        backend.agree, backend.process_index, lambda: Corpus(job.config, job.files)
    )
    split = time_split.TimeSplit.of(corpus.files, job.options)
    backend.job = dataclasses.replace(job, time_split=split)
    if backend.chief:
        periods = time_split.periods_in(split.held_out, columns)
        ends = (str(time_split.PeriodName.of(periods[at], columns)) for at in (0, -1))
        tell(f"holding out {' to '.join(dict.fromkeys(ends))}")


def _read_only(backend: Backend, stop: StopSignal) -> Result:
    """Takes the input of the first epoch's steps, for a model that this machine cannot hold."""
    tell("left out: training, since the model does not fit this machine. Only its input is made.")
    steps = Pass(backend, stop, RowSelection.for_training(backend.job, 0), training=False)
    with step_progress("input", steps.total, quiet=False) as show:
        while steps.done < steps.total:
            steps.take(backend.job.options.steps_per_call)
            if stop.agreed:
                raise StoppedError(NOTHING_TO_SAVE)
            if steps.raised:
                steps.raise_limits(None)
            show(steps.done, "")
    return {"step": 0, "prepared_steps": steps.total}


class _TrainingRun:
    def __init__(self, backend: Backend, stop: StopSignal) -> None:
        self.backend, self.chief, self._stop = backend, backend.chief, stop
        self.options = options = backend.job.options
        found = backend.newest(options.model_dir) if options.model_dir else None
        if not found and options.eval_only:
            folder = shown(options.model_dir or "")
            raise SpecError(f'"{folder}" holds no checkpoint to evaluate.')
        warm = bool(options.warm_start and not found)
        if options.warm_start and warm and not (found := backend.newest(options.warm_start)):
            raise SpecError(
                f'"{shown(options.warm_start)}" holds no checkpoint to start from. Give the '
                "--model_dir of the earlier run."
            )
        if found:
            if warm or options.eval_only:
                found.refuse_if_outdated()
            for problem in found.damage:
                self.tell(f"warning: {problem}. Training resumes from the one before it.")
            job = compatibility.adopted(backend.job, found.record)
            (compatibility.check_warm_start if warm else compatibility.check_resuming)(found, job)
            backend.job = leaks.with_holdout_of(job, found.record, warm=warm, quiet=not self.chief)
        self.record = compatibility.record_of(backend.job)
        self._from_scratch = not found
        self._rows = 0  # Trained on by all hosts, and not yet reported.
        self._saved: str | None = None  # The checkpoint that has the weights as they are now.
        grows = bool(found and compatibility.has_grown(found.record, backend.job))
        if found and not warm:
            now, settings = self.record, (self.record if grows else found.record).settings
            self.record = dataclasses.replace(
                found.record, settings=settings, rules=now.rules, holdout=now.holdout
            )
            self._saved = None if grows else found.path
            backend.job = limits.with_remembered(backend.job, self.record.limits)
            if backend.job.raised_limits:
                self.tell("resuming with the limits that an earlier run raised")
        if found:
            last = leaks.last_period_of(backend.job, found.record, warm=warm)
            self.record = dataclasses.replace(self.record, last_period=last)
        step = found.record.step if found else 0
        newest, oldest = np.abs(backend.agree(np.array([step, -step], np.int32)))
        if newest != oldest:
            raise SpecError(
                f"The workers found checkpoints of steps {oldest} and {newest}. Give all one "
                "shared --model_dir."
            )
        with limits.advising(backend.job):
            backend.build(found.path if found else None, warm or grows)
        if found and warm:
            self.tell(f"started from {found.path}")
            if options.model_dir:  # From here on, the run needs no other folder.
                stop.unsaved = True
                self._save()
        elif found:
            grown = ", into larger tables" * grows
            self.tell(f"restored {found.path}{grown}: {self.record.position}")

    @property
    def job(self) -> Job:
        return self.backend.job

    def tell(self, text: str) -> None:
        if self.chief:
            tell(text)

    def train(self) -> Result | None:
        """Trains to --epochs. Returns the last epoch's metrics, if each epoch is evaluated."""
        plan, result = self.job.plan, None
        ended = self.record.ended_reader if self.options.order_by else None
        if ended and self.record.epoch == self.options.epochs and not self.record.epoch_step:
            self._reopen_epoch(ended)
        if self.record.epoch >= self.options.epochs:
            self.tell(
                f"warning: nothing is trained, since the checkpoint has reached --epochs="
                f"{self.options.epochs}{' and no new row has arrived' * bool(ended)}. For one pass "
                f"over these files, set --epochs={self.record.epoch + 1}."
            )
            return None
        leaks.check_keeps_order(self.job, self.record)
        if self.options.model_dir:
            drafts.check_writable_in(Place.of(self.options.model_dir))
        self.tell(
            f"training a {self.job.task} model: {plan.global_batch_size} rows a "
            f"step, {plan.per_host_batch_size} a host, {plan.per_core_batch_size} a core"
        )
        if self.options.split == "files":
            self.tell("the metrics will be of the training rows. For others, pass --holdout.")
        with contextlib.closing(Scalars(self.backend, self.record.step)) as scalars:
            while self.record.epoch < self.options.epochs:
                self._train_epoch(scalars)
                if self.options.model_dir and self.options.eval_each_epoch:
                    result = self.evaluate()
                    values = {f"eval/{k}": v for k, v in result.items() if isinstance(v, float)}
                    scalars.add(self.record.step, values)
        return result

    def _reopen_epoch(self, ended: dict[str, Any]) -> None:
        """Goes back into the last epoch, if rows have arrived since it ended."""
        epoch, backend = self.record.epoch - 1, self.backend
        rows = RowSelection.for_training(self.job, epoch, ended)
        if rows.listed(backend.process_index, backend.agree).reader().num_steps > ended["step"]:
            self.tell(f"continuing with the files that have arrived since epoch {epoch + 1} ended")
            self.record = dataclasses.replace(
                self.record, epoch=epoch, epoch_step=ended["step"], reader=ended, ended_reader=None
            )

    def evaluate(self) -> Result:
        steps = self._begin(RowSelection.for_evaluation(self.job), training=False)
        totals: metrics.Totals = {}
        with step_progress("evaluation", steps.total, quiet=not self.chief) as show:
            while steps.done < steps.total:
                totals = metrics.added(totals, steps.take(self.options.steps_per_call))
                self._between_steps(steps)
                show(steps.done, "")
        counted = int(totals["rows"])
        if counted and not totals["weight"]:
            raise BatchError("Every row to evaluate has the sample weight 0.")
        if not counted:
            by_user = ", since it goes by user" * bool(histories_of(self.job.config))
            raise SpecError(
                f"--holdout={self.options.holdout} holds out none of the {steps.num_rows} "
                f"rows{by_user}. Use a larger share, or --eval_files."
            )
        split = self.options.split
        scores = metrics.report(totals, self.job.config.data.labels, self.job.binary)
        bad = {"bad_rows": int(totals["skipped"])} if self.job.config.data.skips_bad_rows else {}
        return {"step": self.record.step, "split": split, "rows": counted, **bad, **scores}

    def _train_epoch(self, scalars: Scalars) -> None:
        epoch, interval = self.record.epoch, self.options.checkpoint_every
        rows = RowSelection.for_training(self.job, epoch, self.record.reader)
        steps = self._begin(rows, training=True, done=(first := self.record.epoch_step))
        last = time_split.last_period(steps.files, self.options.order_by)
        if self.record.step or not self._from_scratch:
            last = time_split.later(self.record.last_period, last)
        self.record = dataclasses.replace(self.record, last_period=last)
        title = f"epoch {epoch + 1}/{self.options.epochs}"
        with step_progress(title, steps.total, quiet=not self.chief) as show:
            while self.record.epoch == epoch:
                if (loss := self._train_steps(steps, scalars)) is not None:
                    if not self._stop.agreed:  # Whatever reads the log may have been stopped too.
                        show(steps.done, f"loss {loss:.4f}")
                    if self.record.epoch > epoch or self.record.step % interval == 0:
                        self._save(scalars)
                self._between_steps(steps, scalars)
        self._report_rows()
        if steps.skipped:
            rows_word = "row" if steps.skipped == 1 else "rows"
            span = f"the last {steps.total - first:,} steps of " * bool(first)
            self.tell(f"skipped {steps.skipped:,} bad {rows_word} in {span}epoch {epoch + 1}")

    def _report_rows(self) -> None:
        if self._rows:
            last = f", from files up to {period}" if (period := self.record.last_period) else ""
            self.tell(f"trained on {count_of(self._rows, 'row')}{last}")
        self._rows = 0

    def _train_steps(self, steps: Pass, scalars: Scalars) -> float | None:
        """Trains up to the next report or checkpoint. Returns the loss, if it took any step."""
        step, done, interval = self.record.step, steps.done, self.options.checkpoint_every
        started, (waited, _) = time.perf_counter(), steps.input_stats()
        totals = steps.take(min(self.options.steps_per_call, interval - step % interval))
        seconds, (waited_now, use) = time.perf_counter() - started, steps.input_stats()
        if not (count := steps.done - done):
            return None
        loss = float(totals["loss"].sum() / (totals["weight"] or 1))
        if not math.isfinite(loss):
            raise Error(
                f"The loss is {loss} by step {step + count}, so nothing more is saved. "
                "Lower --learning_rate, or scale large labels and dense values down."
            )
        figures = {
            "train/loss": loss,
            "input/rows_per_second": count * self.job.plan.global_batch_size / seconds,
            "input/share_waited": (waited_now - waited) / seconds,
        }
        if self.job.config.data.skips_bad_rows:
            figures["input/bad_rows"] = int(totals["skipped"])
        scalars.add(step + count, figures | {f"limits/{name}": use[name] for name in use})
        self._rows += int(totals["rows"])
        ended, self._saved = steps.done == steps.total, None
        self.record = dataclasses.replace(
            self.record,
            step=step + count,
            epoch=self.record.epoch + ended,
            epoch_step=0 if ended else steps.done,
            reader=None if ended else steps.state,
            ended_reader=steps.state if ended and self.options.order_by else None,
        )
        return loss

    def _begin(self, rows: RowSelection, *, training: bool, done: int = 0) -> Pass:
        self._stop.share(self.backend.agree)
        self._stop_if_agreed(None)
        return Pass(self.backend, self._stop, rows, training=training, done=done)

    def _between_steps(self, steps: Pass, scalars: Scalars | None = None) -> None:
        """Acts on what may have cut the last steps short: a batch too large, or SIGTERM."""
        if steps.raised:
            remembered = limits.to_remember(steps.raised.plan)
            self.record = dataclasses.replace(self.record, limits=remembered)
            self._save(scalars)  # Compiling may outlast a preemption's notice, or fail.
        self._stop_if_agreed(scalars)
        if steps.raised:
            steps.raise_limits(self._saved)

    def _save(self, scalars: Scalars | None = None) -> None:
        """Writes a checkpoint, if there is anything new to put in one."""
        if self._stop.unsaved:
            self._saved = self.backend.save(self.record)
            if scalars:
                scalars.flush()
            self.tell(f"saved {self._saved}: {self.record.position}")
            self._stop.share(self.backend.agree)  # No process may leave while another writes.
            self._stop.unsaved = False

    def _stop_if_agreed(self, scalars: Scalars | None) -> None:
        if not self._stop.agreed:
            return
        step = self.record.step
        if "model_dir" not in self.options.given:  # Serving's temporary folder does not last.
            outcome = "Nothing is saved, since there is no --model_dir."
        else:
            self._save(scalars)
            folder = shown(self.options.model_dir or "")
            saved = f'It is saved in "{folder}", and the same command resumes.'
            outcome = saved if step else "There is nothing to save."
        self._report_rows()
        raise StoppedError(f"stopped by SIGTERM at step {step}. {outcome}")
