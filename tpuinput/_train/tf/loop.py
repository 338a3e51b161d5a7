"""Runs several steps in one call, so that a TPU does not wait for Python between them."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tpuinput._train.metrics import Totals
from tpuinput._train.tf.model import TfRankingModel


class CallResult(NamedTuple):
    totals: dict[str, tf.Tensor]
    seconds_waited: tf.Tensor
    use_of_limits: dict[str, tf.Tensor]  # By stack.


def step_loop(
    strategy: tf.distribute.Strategy, model: TfRankingModel
) -> tf.types.experimental.PolymorphicFunction:
    """Returns a function that takes `count` steps of a `TfInput`, and adds to `totals`."""
    reduce = functools.partial(strategy.reduce, "SUM", axis=None)

    def loop(steps: Iterator[Any], count: tf.Tensor, training: bool, totals: Totals) -> CallResult:
        def take_step(done: tf.Tensor, so_far: CallResult) -> tuple[tf.Tensor, CallResult]:
            totals, waited, use = so_far
            with tf.control_dependencies([done, totals["rows"]]):
                asked = tf.timestamp()
            with tf.control_dependencies([asked]):
                batch = next(steps)
            shares = strategy.experimental_local_results(batch)
            with tf.control_dependencies([share["mask"] for share in shares]):
                waited += tf.timestamp() - asked
            for share in shares if use else ():
                now = model.embedding.use_of_limits(share["features"])
                use = {name: tf.maximum(use[name], now[name]) for name in use}
            results = strategy.run(model.train_step if training else model.totals, (batch,))
            totals = {key: totals[key] + reduce(results[key]) for key in totals}
            return done + 1, CallResult(totals, waited, use)

        start = CallResult(totals, tf.zeros([], tf.float64), dict.fromkeys(model.stacks, 0.0))
        result: CallResult
        _, result = tf.while_loop(
            lambda done, _: done < count, take_step, (0, start), parallel_iterations=1
        )
        return result

    return tf.function(loop, autograph=False)
