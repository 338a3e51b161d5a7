"""Trains, saves and evaluates."""

import contextlib
import dataclasses
import math
import time

from tpuinput import BatchError, Error, SpecError
from tpuinput._console import step_progress, tell
from tpuinput._train import metrics
from tpuinput._train.backend import Backend
from tpuinput._train.checkpoint import compatibility, leaks
from tpuinput._train.rows import RowSelection
from tpuinput._train.scalars import Scalars

Result = dict[str, str | float]  # The line of JSON.


def train_and_evaluate(backend: Backend) -> Result:
    if not backend.holds_model:
        return _read_only(backend)
    run = _TrainingRun(backend)
    return (None if run.options.eval_only else run.train()) or run.evaluate()


def _read_only(backend: Backend) -> Result:
    """Takes the input of the first epoch's steps, for a model that this machine cannot hold."""
    tell("left out: training, since the model does not fit this machine. Only its input is made.")
    steps = backend.steps(RowSelection.for_training(backend.job, 0))
    total = steps.reader.num_steps
    with step_progress("input", total, quiet=False) as show:
        for done in range(total):
            steps.skip(done)
            show(done + 1, "")
    return {"step": 0, "prepared_steps": total}


class _TrainingRun:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.chief = backend, backend.chief
        self.options = options = backend.job.options
        found = backend.newest(options.model_dir) if options.model_dir else None
        if not found and options.eval_only:
            raise SpecError(f'"{options.model_dir}" holds no checkpoint to evaluate.')
        warm = bool(options.warm_start and not found)
        if options.warm_start and warm and not (found := backend.newest(options.warm_start)):
            raise SpecError(f'"{options.warm_start}" holds no checkpoint to start from.')
        if found:
            job = compatibility.adopted(backend.job, found.record)
            (compatibility.check_warm_start if warm else compatibility.check_resuming)(found, job)
            backend.job = leaks.with_holdout_of(job, found.record, warm=warm, quiet=not self.chief)
        self.job, self.record = backend.job, compatibility.record_of(backend.job)
        if found and not warm:
            rules, holdout = self.record.rules, self.record.holdout
            self.record = dataclasses.replace(found.record, rules=rules, holdout=holdout)
        if len(set(steps := backend.all_gather(found.record.step if found else 0))) > 1:
            raise SpecError(
                f"The workers found checkpoints of steps {steps}. Give all one shared --model_dir."
            )
        backend.build(found.path if found else None, warm)
        if found and warm:
            self.tell(f"started from {found.path}")
            if options.model_dir:  # From here on, the run needs no other folder.
                backend.save(self.record)
        elif found:
            self.tell(f"restored {found.path}: {self.record.position}")

    def tell(self, text: str) -> None:
        if self.chief:
            tell(text)

    def train(self) -> Result | None:
        """Trains to --epochs. Returns the last epoch's metrics, if each epoch is evaluated."""
        plan, result = self.job.plan, None
        if self.record.epoch >= self.options.epochs:
            self.tell(
                f"warning: nothing is trained, since the checkpoint has reached --epochs="
                f"{self.options.epochs}. For one pass over these files, set "
                f"--epochs={self.record.epoch + 1}."
            )
            return None
        self.tell(
            f"training a {self.job.task} model: {plan.global_batch_size} rows a "
            f"step, {plan.per_host_batch_size} a host, {plan.per_core_batch_size} a core"
        )
        with contextlib.closing(Scalars(self.backend, self.record.step)) as scalars:
            while self.record.epoch < self.options.epochs:
                self._train_epoch(scalars)
                if self.options.model_dir and self.options.eval_each_epoch:
                    result = self.evaluate()
                    values = {f"eval/{k}": v for k, v in result.items() if isinstance(v, float)}
                    scalars.add(self.record.step, values)
        return result

    def evaluate(self) -> Result:
        steps = self.backend.steps(RowSelection.for_evaluation(self.job))
        done, total = 0, steps.reader.num_steps
        totals: metrics.Totals = {}
        with step_progress("evaluation", total, quiet=not self.chief) as show:
            while done < total:
                count = min(self.options.steps_per_call, total - done)
                totals = metrics.added(totals, steps.take(done, count, training=False))
                done += count
                show(done, "")
        counted = int(totals["rows"])
        if counted and not totals["weight"]:
            raise BatchError("Every row to evaluate has the sample weight 0.")
        if not counted:
            raise SpecError(
                f"--holdout={self.options.holdout} holds out none of the {steps.reader.num_rows} "
                "rows. Use a larger share, or --eval_files."
            )
        options = self.options
        split = "eval_files" if options.eval_files else "holdout" if options.holdout else "files"
        scores = metrics.report(totals, self.job.config.data.labels, self.job.binary)
        return {"step": self.record.step, "split": split, "rows": counted, **scores}

    def _train_epoch(self, scalars: Scalars) -> None:
        epoch = self.record.epoch
        steps = self.backend.steps(RowSelection.for_training(self.job, epoch, self.record.reader))
        total, interval = steps.reader.num_steps, self.options.checkpoint_every
        title = f"epoch {epoch + 1}/{self.options.epochs}"
        with step_progress(title, total, quiet=not self.chief) as show:
            while self.record.epoch == epoch:
                step, done = self.record.step, self.record.epoch_step
                until_checkpoint = interval - step % interval
                count = min(self.options.steps_per_call, total - done, until_checkpoint)
                started, (waited, _) = time.perf_counter(), steps.input_stats()
                totals = steps.take(done, count, training=True)
                seconds, (waited_now, use) = time.perf_counter() - started, steps.input_stats()
                loss = float(totals["loss"].sum() / (totals["weight"] or 1))
                if not math.isfinite(loss):
                    raise Error(
                        f"The loss is {loss} by step {step + count}, so nothing more is saved. "
                        "Lower --learning_rate, or scale large labels and dense values down."
                    )
                done += count
                show(done, f"loss {loss:.4f}")
                figures = {
                    "train/loss": loss,
                    "input/rows_per_second": count * self.job.plan.global_batch_size / seconds,
                    "input/share_waited": (waited_now - waited) / seconds,
                }
                scalars.add(step + count, figures | {f"limits/{name}": use[name] for name in use})
                ended = done == total
                self.record = dataclasses.replace(
                    self.record,
                    step=step + count,
                    epoch=epoch + ended,
                    epoch_step=0 if ended else done,
                    reader=None if ended else steps.reader.get_state(step=done),
                )
                if self.options.model_dir and (ended or count == until_checkpoint):
                    self.tell(f"saved {self.backend.save(self.record)}: {self.record.position}")
                    scalars.flush()
