"""Keeps the input pipelines of several hosts in step.

Each pipeline gives a report with every batch. All hosts see all reports before any uses its batch,
so they continue, end or fail together.
"""

from collections.abc import Iterator, Sequence

import tensorflow as tf

from tpuinput._spec.errors import SpecError
from tpuinput.tf import _compat
from tpuinput.tf._assertions import MessagePart, first_true, forbid, text
from tpuinput.tf._rows import Component

ENDED = -1  # The rows that a pipeline reports once it has no more batches.


def report(
    step: tf.Tensor, rows: tf.Tensor, fingerprint: tf.Tensor, seeds: int, passes: tf.Tensor
) -> tf.Tensor:
    """Returns what a pipeline tells the others about one batch, as an int64 vector.

    `seeds` is from `seeds_before_sharding`, and `passes` from `_passes.shared_seeds`.
    """
    return tf.stack([step, rows, fingerprint, tf.constant(seeds, tf.int64), passes])


def steps_of_all(counts: Sequence[int], remainder: str) -> int:
    """Returns the cardinality of the steps, given that of each host's batches."""
    if len(set(counts)) == 1:
        return counts[0]
    if remainder == "pad" and min(counts) >= 0:
        return max(counts)
    # A loop that ended with the shortest host would miss the error or the warning about the rest.
    return int(tf.data.UNKNOWN_CARDINALITY)


def fingerprint_of(tensors: Sequence[Component]) -> tf.Tensor:
    """Returns an int64 that differs, with near certainty, between batches that differ."""
    parts = tf.nest.flatten(list(tensors), expand_composites=True)
    prints = tf.concat([tf.fingerprint(tf.reshape(part, [1, -1])) for part in parts], 1)
    return tf.bitcast(tf.fingerprint(prints)[0], tf.int64)


def seeds_before_sharding(dataset: tf.data.Dataset) -> int:
    """Returns a digest of the seeds of the shuffles whose output `Dataset.shard` divides.

    Hosts that shuffle differently and then take every n-th row overlap, and no batch shows it.

    Raises:
        SpecError: One of those shuffles has no seed.
    """
    seeds = []
    for step in _shuffles_before_sharding(dataset):
        pair = _compat.seeds_of(step)
        if all(seed == 0 for seed in pair):
            raise SpecError(
                "The dataset is shuffled with no seed and then sharded, so each host would shard "
                "another order: some rows would be used twice and some never. Shard first, or "
                "give all hosts one seed. Dataset.list_files shuffles unless shuffle=False."
            )
        seeds += [int(seed) for seed in pair if seed is not None]
    return hash(tuple(seeds))  # Unlike a string's, an int's hash is not salted.


def _shuffles_before_sharding(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    pending, seen = [(dataset, False)], set()
    while pending:
        step, sharded = pending.pop()
        if (id(step), sharded) not in seen:
            seen.add((id(step), sharded))
            if sharded and "Shuffle" in type(step).__name__:
                yield step
            sharded = sharded or isinstance(step, _compat.ShardDataset)
            pending += [(before, sharded) for before in _compat.inputs_of(step)]


def has_step(reports: tf.Tensor, same_data: bool, batch_size: int, remainder: str) -> tf.Tensor:
    """Returns whether all hosts take this step, and fails if they must not.

    Args:
        reports: One row for each host.
        same_data: Whether each host reads the global batches, and not batches of its own.
        batch_size: The rows of a full batch of a pipeline.
        remainder: As for `distribute`.
    """
    steps, rows, prints, seeds, passes = tf.unstack(reports, axis=1)
    step, ended = steps[0], rows == ENDED
    some_ended, all_ended = tf.reduce_any(ended), tf.reduce_all(ended)
    uneven = some_ended & ~all_ended
    wrong_size = ~ended & ~fits(rows, batch_size, remainder)
    faults = [
        (
            _differ(steps),
            lambda: [
                *("The hosts are at different steps, ", steps, ". Each host must restore the "),
                "iterator checkpoint that it saved itself, or skip the same number of steps.",
            ],
        ),
        (
            same_data & (_differ(prints) | _differ(rows)),
            lambda: [
                *("The hosts read different global batches at step ", step, ", so some rows "),
                "would be used twice and some never. Give every shuffle a seed (list_files too) "
                "and every host the same data, and read a shuffled dataset equally often on every "
                "host; or pass a function that reads one host's share.",
            ],
        ),
        (
            _differ(seeds),
            lambda: [
                "The hosts shuffle with different seeds and then shard, so some rows would be "
                "used twice and some never. Shard first, or give all hosts one seed."
            ],
        ),
        (
            _differ(passes),
            lambda: [
                "The hosts are at different passes of read_dataset, or gave it different seeds, so "
                "some rows would be used twice and some never. Each iterator that is read begins a "
                "pass: to look at a batch on one host, call read_dataset again for that."
            ],
        ),
        (
            (not same_data) & (prints[0] != 0) & ~_differ(prints),
            lambda: [
                "Every host read the same first batch, so every host would use every row. "
                "Shard in the function: dataset.shard(context.num_input_pipelines, "
                "context.input_pipeline_id)."
            ],
        ),
        (
            tf.reduce_any(wrong_size),
            lambda: [
                *("The batch of host ", first_true(wrong_size), " at step ", step, " has "),
                *size_error(rows[first_true(wrong_size)], batch_size),
            ],
        ),
        (
            uneven & ((remainder == "error") | ((remainder == "drop") & (step == 0))),
            lambda: [
                *("Host ", first_true(ended), " has no full batch for step ", step, ", but host "),
                first_true(~ended),
                ' has. Set remainder="pad" to use every row, or split the data evenly.',
            ],
        ),
    ]

    def message(fault: tf.Tensor) -> list[MessagePart]:
        branches = [lambda words=words: text(words()) for _, words in faults]
        return [tf.switch_case(tf.cast(fault, tf.int32), branches)]

    with tf.control_dependencies([forbid(tf.stack([found for found, _ in faults]), message)]):
        if remainder != "drop":
            return ~all_ended
        with tf.control_dependencies([tf.cond(uneven, lambda: _warn(ended, step), lambda: False)]):
            return ~some_ended


def fits(rows: tf.Tensor, batch_size: int, remainder: str) -> tf.Tensor:
    """Tells whether a batch of so many rows may be used."""
    return rows <= batch_size if remainder == "pad" else rows == batch_size


def size_error(rows: tf.Tensor, batch_size: int) -> list[MessagePart]:
    """Returns the end of the error message for a batch that does not fit."""
    short = 'Set remainder="pad" to use every row, or "drop" to leave short batches out.'
    way_out = tf.where(rows < batch_size, short, f"Batch the dataset by {batch_size}.")
    return [rows, f" rows, not {batch_size}. ", way_out]


def _differ(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(values != values[0])


def _warn(ended: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    words = [
        *("tpuinput: host ", first_true(ended), " has no full batch for step ", step, ", so "),
        'the rows that other hosts still hold are dropped. remainder="pad" uses them.',
    ]
    with tf.control_dependencies([tf.raw_ops.PrintV2(input=text(words))]):
        return tf.constant(True)
