"""Refuses uses of a dataset that assume it has the same order on every pass, when it has not.

`take(n)` and `skip(n)` each start a pass, so as a split they would share rows. Two branches of a
`zip` each start a pass too, so their rows would not match. A graph cannot see the steps that follow
it, so these checks look at the Python objects.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import tensorflow as tf

from tpuinput._spec.errors import SpecError
from tpuinput.tf import _compat
from tpuinput.tf._passes import steps_of

# After one of these methods, `skip` is still refused. After `repeat`, it only resumes a run.
_TRANSFORMATIONS = (
    *("apply", "batch", "bucket_by_sequence_length", "cache", "concatenate", "enumerate", "filter"),
    *("flat_map", "group_by_window", "ignore_errors", "interleave", "map", "padded_batch"),
    *("prefetch", "ragged_batch", "rebatch", "rejection_resample", "scan", "shard", "shuffle"),
    *("snapshot", "sparse_batch", "take", "take_while", "unbatch", "unique", "window"),
    "with_options",
)


class ReshuffledDataset(_compat.WithSpec):  # type: ignore[misc]
    """The elements of a dataset that has a new order on each pass. It adds no op to the graph."""

    def __init__(self, dataset: tf.data.Dataset, *, is_source: bool = True) -> None:
        super().__init__(dataset, dataset.element_spec)
        self.is_source = is_source

    def skip(self, count: Any, name: str | None = None) -> NoReturn:
        """Raises, because the rows that it would skip differ from pass to pass."""
        raise SpecError(
            "This dataset from read_dataset has a new order on each pass, so take(n) and skip(n) "
            "would share rows. To split it, pass reshuffle_each_iteration=False to read_dataset. "
            "To resume after n steps, call repeat() before skip(n)."
        )


def _keeping_the_guard(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def transform(dataset: ReshuffledDataset, *arguments: Any, **keywords: Any) -> Any:
        result = method(dataset, *arguments, **keywords)
        if isinstance(result, tf.data.Dataset) and _reads_one_pass(result):
            return ReshuffledDataset(result, is_source=False)
        return result

    return transform


for _name in _TRANSFORMATIONS:
    setattr(ReshuffledDataset, _name, _keeping_the_guard(getattr(tf.data.Dataset, _name)))


def _reads_one_pass(dataset: tf.data.Dataset) -> bool:
    if isinstance(dataset, ReshuffledDataset | _compat.RepeatDataset):
        return isinstance(dataset, ReshuffledDataset)
    return any(map(_reads_one_pass, _compat.inputs_of(dataset)))


def refuse_zipped_passes(dataset: tf.data.Dataset) -> None:
    """Raises if a `zip` in the pipeline has two branches that read one reshuffled dataset."""
    for step in steps_of(dataset):
        if isinstance(step, _compat.ZipDataset):
            sources = [
                id(one)
                for branch in _compat.inputs_of(step)
                for one in steps_of(branch)
                if isinstance(one, ReshuffledDataset) and one.is_source
            ]
            if len(set(sources)) < len(sources):
                raise SpecError(
                    "Two branches of a zip read the same dataset from read_dataset. Each would get "
                    "a different shuffle, so their rows would not match. Use one map that returns "
                    "both parts, or pass reshuffle_each_iteration=False to read_dataset."
                )
