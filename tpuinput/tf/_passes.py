"""Numbers the passes over a dataset: each new iterator that is read, and each round of `repeat`.

It takes TensorFlow ops alone, and a restored iterator resumes from the number that it saved.
`Dataset.random` could tell passes apart, but it also counts the iterators that Keras makes and
never reads.
"""

import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tpuinput.tf import _compat
from tpuinput.tf._assertions import plain_python

ReadPass = Callable[[tf.Tensor], tf.data.Dataset]  # From the number of a pass, an int64 from 0.


class PassCounter:
    """A count that lives where the dataset runs, which may be a pod's host or a tf.data worker.

    Args:
        resumes: Whether the first pass counts only once it has ended. Otherwise a look at one
            batch, such as Keras 3 takes to build a model, would lose the place to resume from.
    """

    def __init__(self, *, resumes: bool) -> None:
        self._resumes = resumes
        self._name = f"tpuinput_passes_{uuid.uuid4().hex}"  # A server may outlive its clients.

    def next_number(self) -> tf.Tensor:
        """Returns the number that the next pass will have, inside a dataset's function."""
        count = self._variable()
        return tf.cond(
            tf.raw_ops.VarIsInitializedOp(resource=count),
            lambda: tf.raw_ops.ReadVariableOp(resource=count, dtype=tf.int64),
            lambda: tf.zeros([], tf.int64),
        )

    def passes(self, read: ReadPass) -> tf.data.Dataset:
        """Returns a dataset that is `read` of the next number. Its elements are dense tensors."""

        # Restoring an iterator calls this again with the saved arguments, which restores the count.
        @plain_python
        def stage(number: tf.Tensor, ended: tf.Tensor) -> tf.data.Dataset:
            counts = ended | (number > 0) | (not self._resumes)
            count = number + tf.cast(counts, tf.int64)
            tf.raw_ops.AssignVariableOp(resource=self._variable(), value=count)
            elements, times = read(number), tf.cast(ended, tf.int64)  # -1 times is for ever.
            blank = False, tf.nest.map_structure(_blank, elements.element_spec)
            real = tf.data.Dataset.zip(_repeated(True), elements).take(times - 1)
            return real.concatenate(_repeated(blank).take(-times))

        ends = tf.data.Dataset.from_tensor_slices([False, True])
        stages = tf.data.Dataset.zip(_repeated_result(self.next_number), ends)
        # A `flat_map` that has ended forgets its number, while later steps may still hold batches
        # of the pass. So it never ends, and the step after it does.
        return _compat.map_until_out_of_range(stages.flat_map(stage), _unless_ended)

    def _variable(self) -> tf.Tensor:
        return tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], shared_name=self._name)


def counting_options() -> tf.data.Options:
    """Returns the options that a dataset needs if it uses a `PassCounter`."""
    options = tf.data.Options()
    # TensorFlow takes the count for state that a checkpoint would miss.
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    options.experimental_warm_start = False  # An iterator that nobody reads must begin no pass.
    return options


_shared: "weakref.WeakKeyDictionary[tf.data.Dataset, tuple[PassCounter, int]]"
_shared = weakref.WeakKeyDictionary()


def note_shared(dataset: tf.data.Dataset, counter: PassCounter, seed: int) -> None:
    """Records that the seed and the pass decide which rows of `dataset` go to which host."""
    _shared[dataset] = counter, seed


def shared_seeds(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns a dataset that repeats one number, which must be the same on all hosts.

    The number is a digest of the seeds that the next passes of the pipeline's noted datasets will
    have, or 0 if there are none.
    """
    if not (found := [_shared[step] for step in steps_of(dataset) if step in _shared]):
        return _repeated(tf.zeros([], tf.int64))
    return _repeated_result(lambda: tf.add_n([seed + one.next_number() for one, seed in found]))


_shorter_first: "weakref.WeakSet[tf.data.Dataset]" = weakref.WeakSet()


def note_shorter_first_pass(dataset: tf.data.Dataset) -> None:
    """Records that a state makes the first pass of `dataset` shorter than the later ones."""
    _shorter_first.add(dataset)


def has_shorter_first_pass(data: Any) -> bool:
    """Tells whether a dataset, or the result of `distribute`, reads from a dataset so noted."""
    datasets = (one for one in _compat.parts_of(data) if isinstance(one, tf.data.Dataset))
    return any(step in _shorter_first for one in datasets for step in steps_of(one))


def steps_of(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    """Yields the dataset and every step before it, once each."""
    pending, seen = [dataset], set()
    while pending:
        if id(step := pending.pop()) not in seen:
            seen.add(id(step))
            yield step
            pending += _compat.inputs_of(step)


def _repeated(element: Any) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensors(element).repeat()


def _repeated_result(function: Callable[[], tf.Tensor]) -> tf.data.Dataset:
    """An iterator calls the function once, when it is first read, and saves the result."""
    result = tf.data.Dataset.range(1).map(plain_python(lambda _: function()))
    return result.flat_map(plain_python(_repeated))


def _blank(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros([size or 0 for size in spec.shape], spec.dtype)


@plain_python
def _unless_ended(is_real: tf.Tensor, element: Any) -> Any:
    def end() -> tf.Tensor:
        return iter(tf.data.Dataset.from_tensors(True).take(0)).get_next()

    with tf.control_dependencies([tf.cond(is_real, lambda: is_real, end)]):
        return tf.nest.map_structure(tf.identity, element)
