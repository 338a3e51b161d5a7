"""Runs a model's steps, several in one call."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tpuinput._train import metrics
from tpuinput._train.tf.model import TfRankingModel


class CallResult(NamedTuple):
    totals: dict[str, tf.Tensor]
    seconds_waited: tf.Tensor
    use_of_limits: dict[str, tf.Tensor]  # By stack.


class StepLoop:
    """Takes steps of training or evaluation from an iterator of `TfInput`."""

    def __init__(self, strategy: tf.distribute.Strategy, model: TfRankingModel) -> None:
        self.strategy, self.model = strategy, model

    def traced(
        self, steps: Iterator[Any], training: bool
    ) -> tf.types.experimental.ConcreteFunction:
        """Returns the function that `take` runs."""
        return self._loop.get_concrete_function(steps, tf.constant(1), training)

    def take(self, steps: Iterator[Any], count: int, training: bool) -> list[CallResult]:
        # Several steps run in one call, so that a TPU does not wait for Python between them. But
        # a collective must keep its shape throughout a call, and a table's gradient does not.
        mirrored = tf.distribute.MirroredStrategy, tf.distribute.MultiWorkerMirroredStrategy
        collectives = training and isinstance(self.strategy, mirrored)
        calls = [1] * count if collectives else [count]
        return [self._loop(steps, tf.constant(size), training) for size in calls]

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def _loop(self, steps: Iterator[Any], count: tf.Tensor, training: bool) -> CallResult:
        def on_core(batch: Mapping[str, Any]) -> metrics.Totals:
            return (self.model.train_step if training else self.model.test_step)(batch)

        def take_step(done: tf.Tensor, so_far: CallResult) -> tuple[tf.Tensor, CallResult]:
            totals, waited, use = so_far
            with tf.control_dependencies([done, totals["rows"]]):
                asked = tf.timestamp()
            with tf.control_dependencies([asked]):
                batch = next(steps)
            shares = self.strategy.experimental_local_results(batch)
            with tf.control_dependencies([share["mask"] for share in shares]):
                waited += tf.timestamp() - asked
            for share in shares if use else ():
                now = self.model.embedding.use_of_limits(share["features"])
                use = {name: tf.maximum(use[name], now[name]) for name in use}
            results = self.strategy.run(on_core, (batch,))
            reduce = functools.partial(self.strategy.reduce, "SUM", axis=None)
            totals = {key: totals[key] + reduce(results[key]) for key in totals}
            return done + 1, CallResult(totals, waited, use)

        totals = metrics.no_totals(self.model.binary, training)
        start = CallResult(totals, tf.zeros([], tf.float64), dict.fromkeys(self.model.stacks, 0.0))
        result: CallResult
        _, result = tf.while_loop(
            lambda done, _: done < count, take_step, (0, start), parallel_iterations=1
        )
        return result
