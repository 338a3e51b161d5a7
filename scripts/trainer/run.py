"""Trains, saves and evaluates."""

import dataclasses
import math
import time
from typing import Any

import tpuinput
from trainer import metrics, progress
from trainer.backend import Backend, module_of
from trainer.checkpoint import leaks, meaning
from trainer.checkpoint.record import Record
from trainer.job import Job, binary_labels, with_dense_widths
from trainer.options import FLAGS, say
from trainer.rows import Rows
from trainer.scalars import Scalars


def train_and_evaluate(job: Job, task: str) -> dict[str, Any] | None:
    """Runs the job. Returns the metrics on the process that reports them, and None on others."""
    with module_of("backend").start(with_dense_widths(job), task) as backend:
        if backend is None:
            return None
        if backend.holds_model:
            run = _Run(backend, task)
            result = (None if FLAGS.eval_only else run.train()) or run.evaluate()
        else:
            result = _read_only(backend, task)
    return result if backend.chief else None


def _read_only(backend: Backend, task: str) -> dict[str, Any]:
    """Takes the input of the first epoch's steps, for a model that this machine cannot hold."""
    say("left out: training, since the model does not fit this machine. Only its input is made.")
    steps = backend.steps(Rows.for_training(backend.job, binary_labels(backend.job, task), 0))
    steps.start(None)
    total = steps.reader.num_steps
    with progress.shown("input", total, quiet=False) as show:
        for done in range(total):
            steps.skip(done)
            show(done + 1, "")
    return {"step": 0, "prepared_steps": total}


class _Run:
    def __init__(self, backend: Backend, task: str) -> None:
        self.backend, self.chief = backend, backend.chief
        found = FLAGS.model_dir and backend.newest(FLAGS.model_dir)
        if not found and FLAGS.eval_only:
            raise tpuinput.SpecError(f'"{FLAGS.model_dir}" holds no checkpoint to evaluate.')
        warm = bool(FLAGS.warm_start and not found)
        if warm and not (found := backend.newest(FLAGS.warm_start)):
            raise tpuinput.SpecError(f'"{FLAGS.warm_start}" holds no checkpoint to start from.')
        if found:
            backend.job, task = meaning.adopted(backend.job, task, found[1])
        self.binary = binary_labels(backend.job, task)
        self.record = fresh = meaning.record_of(backend.job, task)
        if found:
            (self._check_warm_start if warm else self._check_resuming)(*found)
            backend.job = leaks.with_holdout_of(
                backend.job, found[1], warm=warm, quiet=not self.chief
            )
            own = {"rules": fresh.rules, "holdout": backend.job.holdout}
            self.record = dataclasses.replace(fresh if warm else found[1], **own)
        self.job = dataclasses.replace(backend.job, mixes_files=self.record.mixes_files)
        if len(set(steps := backend.gathered(found[1].step if found else 0))) > 1:
            raise tpuinput.SpecError(
                f"The workers found checkpoints of steps {steps}. Give all one shared --model_dir."
            )
        backend.build(task, found[0] if found else None, warm)
        if warm:
            self.tell(f"started from {found[0]}")
            if FLAGS.model_dir:  # From here on, the run needs no other folder.
                backend.save(self.record)
        elif found:
            self.tell(f"restored {found[0]}: {self._position()}")

    def _check_warm_start(self, path: str, saved: Record) -> None:
        saved = meaning.grown(saved, self.backend.job, self.record)
        saved = dataclasses.replace(saved, settings=saved.settings | {"--holdout": FLAGS.holdout})
        way_out = (
            "Change it back, or leave out --warm_start. A table may grow only so that each id "
            "keeps its row, as under `tpuinput vocabulary --extend`."
        )
        meaning.check_unchanged(path, saved, self.record, training=False, way_out=way_out)

    def _check_resuming(self, path: str, saved: Record) -> None:
        options: dict[str, Any] = {"training": not FLAGS.eval_only}
        if saved.settings != self.record.settings:
            larger = meaning.grown(saved, self.backend.job, self.record)
            if larger.settings == self.record.settings:
                options["way_out"] = (
                    f"To go on with larger tables, pass --warm_start={FLAGS.model_dir} and a new "
                    "--model_dir."
                )
        meaning.check_unchanged(path, saved, self.record, **options)

    def tell(self, text: str) -> None:
        if self.chief:
            say(text)

    def train(self) -> dict[str, Any] | None:
        """Trains to --epochs. Returns the last epoch's metrics, if each epoch is evaluated."""
        plan, result = self.job.plan, None
        if self.record.epoch >= FLAGS.epochs:
            self.tell(
                f"warning: nothing is trained, since the checkpoint has reached --epochs="
                f"{FLAGS.epochs}. For one pass over these files, set "
                f"--epochs={self.record.epoch + 1}."
            )
            return None
        self.tell(
            f"training a {self.record.settings['--task']} model: {plan.global_batch_size} rows a "
            f"step, {plan.per_host_batch_size} a host, {plan.per_core_batch_size} a core"
        )
        with Scalars(self.backend, self.record.step) as scalars:
            while self.record.epoch < FLAGS.epochs:
                self._train_epoch(scalars)
                if FLAGS.model_dir and FLAGS.eval_each_epoch:
                    result = self.evaluate()
                    scalars.add_metrics(result)
        return result

    def evaluate(self) -> dict[str, Any]:
        steps = self.backend.steps(Rows.for_evaluation(self.job, self.binary))
        steps.start(None)
        done, total, totals = 0, steps.reader.num_steps, {}
        with progress.shown("evaluation", total, quiet=not self.chief) as show:
            while done < total:
                count = min(FLAGS.steps_per_call, total - done)
                totals = metrics.added(totals, steps.take(done, count, training=False))
                done += count
                show(done, "")
        counted = int(totals["rows"])
        if counted and not totals["weight"]:
            raise tpuinput.BatchError("Every row to evaluate has the sample weight 0.")
        if not counted:
            raise tpuinput.SpecError(
                f"--holdout={FLAGS.holdout} holds out none of the {steps.reader.num_rows} rows. "
                "Use a larger share, or --eval_files."
            )
        split = "eval_files" if FLAGS.eval_files else "holdout" if FLAGS.holdout else "files"
        scores = metrics.report(totals, self.job.config.data.labels, self.binary)
        return {"step": self.record.step, "split": split, "rows": counted, **scores}

    def _train_epoch(self, scalars: Scalars) -> None:
        epoch = self.record.epoch
        steps = self.backend.steps(Rows.for_training(self.job, self.binary, epoch))
        try:
            if self.record.reader:
                steps.reader.set_state(self.record.reader)
        except tpuinput.SpecError as error:
            raise tpuinput.SpecError(
                f"The checkpoint is in the middle of an epoch, and cannot go on. {error}"
            ) from None
        steps.start(self.record.reader)
        total = steps.reader.num_steps
        title = f"epoch {epoch + 1}/{FLAGS.epochs}"
        with progress.shown(title, total, quiet=not self.chief) as show:
            while self.record.epoch == epoch:
                step, done = self.record.step, self.record.epoch_step
                until_checkpoint = FLAGS.checkpoint_every - step % FLAGS.checkpoint_every
                count = min(FLAGS.steps_per_call, total - done, until_checkpoint)
                started, (waited, _) = time.perf_counter(), steps.pace()
                totals = steps.take(done, count, training=True)
                seconds, (waited_now, use) = time.perf_counter() - started, steps.pace()
                loss = float(totals["loss"].sum() / (totals["weight"] or 1))
                if not math.isfinite(loss):
                    raise tpuinput.Error(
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
                if FLAGS.model_dir and (ended or count == until_checkpoint):
                    self.tell(f"saved {self.backend.save(self.record)}: {self._position()}")
                    scalars.flush()

    def _position(self) -> str:
        record = self.record
        if record.epoch_step:
            return f"{record.epoch_step} steps into epoch {record.epoch + 1}"
        return f"the end of epoch {record.epoch}"
