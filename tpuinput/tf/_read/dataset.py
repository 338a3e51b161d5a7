"""`read_dataset`: the batches of `tpuinput.read` as a `tf.data.Dataset`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpuinput._batch.id_batch import Array, IdBatch, ragged, select
from tpuinput._config.columns import used_joins
from tpuinput._config.model import Config, histories_of, sources_of, structure_of
from tpuinput._feed.skipped import SkippedRows
from tpuinput._order.epoch import Epoch
from tpuinput._parse.rows import no_rows
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import FeatureSpec
from tpuinput._storage.documents import PathLike
from tpuinput.tf._assertions import plain_python
from tpuinput.tf._passes import (
    PassCounter,
    ReadPass,
    counting_options,
    note_shared,
    note_shorter_first_pass,
)
from tpuinput.tf._read.columns import within_int64
from tpuinput.tf._read.features import element_of
from tpuinput.tf._read.records import records_dataset
from tpuinput.tf._reshuffled import ReshuffledDataset


def read_dataset(
    config: Config | PathLike,
    files: Any,
    *,
    per_host_batch_size: int,
    host_index: int = 0,
    num_hosts: int = 1,
    remainder: str = "pad",
    state: Mapping[str, Any] | None = None,
    allow_python: bool = True,
    reshuffle_each_iteration: bool = True,
    **options: Any,
) -> tf.data.Dataset:
    r"""Reads this host's batches from files as a `tf.data.Dataset`, like `tpuinput.read`.

    **Passes.** Each iterator that is read, and each round of `repeat`, is a new pass over the data.
    Pass `e`, counted from 0, has the batches of `read` with the seed `seed + e`. So when the rows
    are shuffled:

    - `skip` raises, because `take` and `skip` would not be a disjoint split. As with
      `Dataset.shuffle`, two `shard`s that one process reads get different orders too, and so do
      two branches of a `zip`, which `distribute` refuses. For all these uses, set
      `reshuffle_each_iteration=False`.
    - A restarted program begins at pass 0, also under `BackupAndRestore`. To get new orders, add
      the number of finished epochs to the seed.
    - Looking at one batch counts as a pass. Keras 3 may do that to build a model that lacks our
      layer, and its epochs then start at pass 1.
    - All hosts must make the same passes, since the pass decides which host gets which rows.
      `distribute` raises if they do not.
    - Each job of a tf.data service starts at pass 0, so put `repeat` before the service.
    - An iterator restored from a `tf.train.Checkpoint` continues with the same passes. Put `repeat`
      before any `filter`, `take` or `batch`, which forget the pass when their input ends. The
      dataset sets `experimental_external_state_policy` to `IGNORE`, so a stateful step of yours,
      such as a `py_function`, is saved without its state.

    **The number of steps.** This call counts the rows, so `len(dataset)` is the steps in a pass.
    Parquet and Arrow files store their counts. Text and TFRecord files are read once to count them,
    and the process caches the counts. A pass with a different number of steps raises. To skip bad
    rows, use `on_bad_row = "skip"`: `ignore_errors` would drop whole batches, and then retry that
    error forever.

    **Which files need Python.** TensorFlow ops read TFRecord files, also with `shuffle=True`. Such
    a dataset can be checkpointed, and can run on a pod's hosts or a tf.data service. It gives the
    batches of `read` and refuses the same values. This call reads those files a second time, to
    verify and fingerprint their records. In these cases `read` runs in this process instead:

    - The files have another format, are compressed with zstd, or hold batched records or sequence
      examples.
    - The files are neither local nor on `gs://`, the URI has an `endpoint_override`, or you pass
      `filesystem`.
    - A `bytes_list` needs more parsing than hashing or `int64_bytes`.
    - The config has a vocabulary, a join or a history.
    - You pass `shuffle_buffer_size` without `shuffle=True`.
    - The config has `on_bad_row = "skip"`, and `allow_python` is True.

    TensorFlow's client for `gs://` fetches up to 64 MiB each time it seeks in a file, which a
    shuffle does often. `GCS_READ_CACHE_BLOCK_SIZE_MB` sets that size.

    Args:
        config: A config from `load_config`, or its path.
        files: A path, glob, folder, URI or in-memory table, or a list. The same on every host.
        per_host_batch_size: The number of rows in each batch.
        host_index: This host's number, from 0: `InputContext.input_pipeline_id`.
        num_hosts: The number of hosts that share the rows: `InputContext.num_input_pipelines`.
        remainder: What to do with rows that do not fill a last step: `"pad"` the step, `"drop"`
            the rows, or raise an `"error"`.
        state: Where to resume, from a reader's `get_state`. The dataset starts there until one pass
            has been read to its end, which prefetching can do early. Later passes are complete. A
            state after step 0 therefore leaves the dataset with no `len`: give it to `fit` for one
            epoch, or with `repeat()` and `steps_per_epoch`. If the state has no rows left, the
            first pass is empty and `repeat()` ends there, so omit the state and add 1 to the seed.
        allow_python: False refuses files that need Python, for a dataset that will run in another
            process. Under `on_bad_row = "skip"`, TensorFlow ops then skip the same rows as `read`
            and print the first errors. But they cannot skip a record that is not an `Example`,
            fails its checksum or has another kind of list. `tpuinput prepare` removes those.
        reshuffle_each_iteration: False makes every pass the same as the first.
        **options: The other keywords of `tpuinput.read`, such as `shuffle`, `seed` and `order_by`.

    Returns:
        A dataset of dicts with a static batch size, already sharded. `"features"` holds an int64
        `RaggedTensor` for each feature, ready for `clean`; if any feature has weights, it holds the
        pair `(ids, weights)`. `"dense"` and `"mask"` are always there. `"label"`, `"lengths"`,
        `"sample_weight"`, `"split"`, `"keep"`, `"sequences"` and `"skipped"` are there if the
        config asks for them.

    Raises:
        BatchError: A file is truncated or lacks a column, or a feature changes its spelling within
            a TFRecord file. A bad row raises `tf.errors.InvalidArgumentError` when it is read.
        SpecError: An argument is invalid, or the files need Python and `allow_python` is False.

    Example:
        >>> from pathlib import Path
        >>> import tpuinput.tf
        >>> _ = Path("ratings.csv").write_text("userId,movieId,rating\n1,7,4\n2,8,3\n3,9,5\n")
        >>> config = "configs/movielens.toml"
        >>> dataset = tpuinput.tf.read_dataset(config, "ratings.csv", per_host_batch_size=2)
        >>> for batch in dataset:
        ...     print(batch["features"]["user"].to_list(), batch["mask"].numpy().tolist())
        [[1], [2]] [True, True]
        [[3], []] [True, False]
    """
    epoch = Epoch(
        config,
        files,
        per_host_batch_size=per_host_batch_size,
        host_index=host_index,
        num_hosts=num_hosts,
        remainder=remainder,
        state=state,
        **options,
    )
    settings, epochs, allow_ops = epoch.settings, [epoch], options.get("filesystem") is None
    passes_differ = state is not None or settings.shuffle or settings.window
    if not (reshuffle_each_iteration and passes_differ):
        return _dataset(epochs, _first_pass, allow_python, allow_ops)
    if state is not None:
        epoch.prepare_whole()
        epochs.append(epoch.whole())
    counter = PassCounter(resumes=state is not None)
    dataset = _dataset(epochs, counter.passes, allow_python, allow_ops)
    dataset = dataset.with_options(counting_options())
    if epoch.first_step:
        note_shorter_first_pass(dataset)
    if settings.num_hosts > 1 and (settings.shuffle or epochs[1:]):
        note_shared(dataset, counter, epoch.seed * settings.shuffle)
    return ReshuffledDataset(dataset) if settings.shuffle or settings.window else dataset


def read_one_pass(
    config: Config, files: Any, *, allow_python: bool, **options: Any
) -> tf.data.Dataset:
    """Is `read_dataset` whose every pass is the first, so a state's finished files stay unread."""
    return _dataset([Epoch(config, files, **options)], _first_pass, allow_python, allow_ops=True)


def _first_pass(read: ReadPass) -> tf.data.Dataset:
    return read(tf.zeros([], tf.int64))


def _dataset(
    epochs: Sequence[Epoch],
    numbered: Callable[[ReadPass], tf.data.Dataset],
    allow_python: bool,
    allow_ops: bool,
) -> tf.data.Dataset:
    first = epochs[0]

    def passes(read: ReadPass) -> tf.data.Dataset:
        if epochs[1:] and first.first_step:  # Keras would end every epoch at the first one's count.
            return numbered(read)
        steps = first.num_steps - first.first_step
        return numbered(read).apply(tf.data.experimental.assert_cardinality(steps))

    # TensorFlow's parser stops at a record that is damaged or no Example, where ours can skip it.
    prefers_python = allow_python and first.corpus.given_config.data.skips_bad_rows
    allow_ops = allow_ops and not histories_of(first.corpus.given_config)
    dataset = records_dataset(epochs, passes) if allow_ops and not prefers_python else None
    if dataset is None:
        if not allow_python:
            raise _needs_python(first)
        dataset = _generated_dataset(epochs, passes)
    sharded = tf.data.Options()
    sharded.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(sharded)


def _needs_python(epoch: Epoch) -> SpecError:
    for history in histories_of(epoch.corpus.given_config):
        return SpecError(
            f"[histories.{history.name}] needs Python, even for prepared data, and this "
            "dataset must be TensorFlow ops alone. Read it in a Python process on each host, as "
            "JAX does (--framework=jax), or train on a TPU of one host."
        )
    if not epoch.settings.shuffle and epoch.settings.window:
        return SpecError(
            "shuffle_buffer_size alone needs Python, and this dataset must be TensorFlow ops "
            "alone. Pass shuffle=True, and TFRecord files whose ids are integers."
        )
    for join in used_joins(epoch.corpus.given_config):
        return SpecError(
            f"[joins.{join.name}] needs Python, and this dataset must be TensorFlow ops alone. "
            "Write the joined rows beforehand, with `tpuinput prepare --format=tfrecord`."
        )
    return SpecError(
        "These files need Python to be read, and this dataset must be TensorFlow ops alone. "
        "Write them as TFRecord files whose ids are integers, with `tpuinput prepare "
        "--format=tfrecord`."
    )


def _generated_dataset(
    epochs: Sequence[Epoch], passes: Callable[[ReadPass], tf.data.Dataset]
) -> tf.data.Dataset:
    first = epochs[0]
    config, size, step = first.corpus.config, first.settings.batch_size, first.first_step
    sources = sources_of(config)
    # A trial batch raises our own error for a wrong file. In the generator, TensorFlow wraps it.
    trial, _ = next(first.batches_from(step), None) or (no_rows(config).batch(config, size), [])
    others = tf.nest.map_structure(_spec_of, _others(trial))

    # Each tensor that crosses from Python costs time, so all features cross in three.
    def generate(number: np.int64) -> Iterator[tuple[Array, Array, Array, dict[str, Any]]]:
        epoch = (epochs[-1] if number else first).numbered(int(number))
        skipped = SkippedRows(epoch)
        for batch, errors in epoch.batches_from(epoch.first_step):
            if errors:
                skipped.add(epoch, errors)
            leaves = structure_of(config).match(batch["features"], "the batch")
            ids = [_as_int64(source.spec, x) for source, x in zip(sources, leaves, strict=True)]
            weights = [x.weights for x in ids if x.weights is not None]
            yield (
                np.concatenate([x.values for x in ids]),
                np.stack([x.offsets for x in ids]),
                np.concatenate([np.zeros(0, np.float32), *weights]),
                tf.nest.map_structure(_as_spec, _others(batch), others),
            )

    def unpack(values: tf.Tensor, offsets: tf.Tensor, weights: tf.Tensor, others: Any) -> Any:
        counts = offsets[:, -1]
        weighted = np.array([source.is_weighted for source in sources], np.int64)
        ids = tf.split(values, counts, num=len(sources))
        gains = tf.split(weights, counts * weighted, num=len(sources))
        return element_of(config, ids, gains, tf.unstack(offsets), others)

    signature = (
        tf.TensorSpec([None], tf.int64),
        tf.TensorSpec([len(sources), size + 1], tf.int64),
        tf.TensorSpec([None], tf.float32),
        others,
    )

    @plain_python
    def read(number: tf.Tensor) -> tf.data.Dataset:
        return tf.data.Dataset.from_generator(generate, args=[number], output_signature=signature)

    return passes(read).map(unpack)


def _others(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in batch.items() if key != "features" and value is not None}


def _spec_of(values: Array) -> tf.TensorSpec:
    """A kept column that is not plain numbers in the first batch comes as text."""
    return tf.TensorSpec(values.shape, values.dtype if values.dtype.kind in "biuf" else tf.string)


def _as_spec(values: Array, spec: tf.TensorSpec) -> Array:
    if spec.dtype == tf.string:
        texts = ["" if x is None else x if isinstance(x, bytes) else str(x) for x in values]
        return np.array(texts, object)
    if values.dtype == object:  # A null is 0, as it is in a record.
        values = np.array([0 if x is None else x for x in values], spec.dtype.as_numpy_dtype)
    return values


def _as_int64(spec: FeatureSpec, ids: IdBatch) -> IdBatch:
    if ids.values.dtype == np.int64:
        return ids
    if spec.padding_id is not None and spec.padding_id >= 2**63:
        ids = select(ids, ids.values != spec.padding_id)
    return ragged(within_int64(spec, ids.values), ids.offsets, ids.weights)
