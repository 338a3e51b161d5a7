"""One pass over the files, as steps for the strategy."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

import tpuinput.tf
from tpuinput import pack, shard, to_ids
from tpuinput._batch.id_batch import Array
from tpuinput._config.model import histories_of
from tpuinput._parse.derived.ages import as_floats
from tpuinput._train.holdout import BUCKETS, OldIds
from tpuinput._train.rows import RowSelection
from tpuinput.tf._read.dataset import read_one_pass


class TfInput:
    """The rows as batches. Those that do not count are False in a batch's `"mask"`."""

    def __init__(self, rows: RowSelection) -> None:
        job = rows.job
        self._rows, self._job, self._hosts = rows, job, job.reading_hosts
        self.reader = rows.reader()
        # The hosts of a TPU slice run TensorFlow's server, and none of our Python.
        self._read = functools.partial(
            rows.bound(read_one_pass), allow_python=not job.drives_remote_hosts
        )
        if job.drives_remote_hosts:
            self._read()

    def read_again(self, first: int, count: int) -> Iterator[tuple[Any, Array]]:
        """Yields each host's ids and mask for some steps, and raises if a value is wrong."""
        plan, state = self._job.plan, self.reader.get_state(first)
        for host in range(self._hosts):
            reader = self._rows.reader(host)
            reader.set_state(state)
            for batch in itertools.islice(reader, count):
                to_ids(plan.features, batch["features"])
                pair = batch["features"], self._rows.counted(batch)
                yield from shard(pair, plan.topology.num_hosts // self._hosts)

    def explain(self, first: int, count: int) -> None:
        """Raises the error of the input that made these steps fail, if any did.

        TensorFlow keeps only the text of an error. Reading the same rows again gives the error.
        """
        for ids, mask in self.read_again(first, count):
            if self._job.packs:
                pack(self._job.plan, ids, mask=mask, agree=np.copy)

    def steps(self, strategy: tf.distribute.Strategy) -> Iterator[Any]:
        plan = self._job.plan

        def batches(context: tf.distribute.InputContext) -> tf.data.Dataset:
            if context.num_input_pipelines == self._hosts:
                return self.host_batches(context.input_pipeline_id)
            hosts = tuple(map(self.host_batches, range(self._hosts)))
            return tf.data.Dataset.zip(hosts).map(_joined)  # In a rehearsal, one stands for all.

        steps = tpuinput.tf.distribute(
            batches,
            strategy,
            global_batch_size=plan.global_batch_size,
            plan=plan if self._job.packs else None,
        )
        return iter(steps)

    def host_batches(self, host: int) -> tf.data.Dataset:
        """Returns one host's batches. The ids are clean, unless packing will clean them."""
        batches = self._read(host_index=host, state=self._rows.state).map(self._prepare)
        if self._job.packs:
            return batches
        return batches.apply(tpuinput.tf.clean(self._job.plan.features))

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def _prepare(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = dict(batch)
        if (share := self._rows.share) != (0, 1):
            place = batch.pop("split", None)
            place = place_by_ids(batch, self._rows.old_ids) if place is None else place
            batch["mask"] &= (share[0] <= place) & (place < share[1])
        config = self._job.config
        for unused in ("keep", *["lengths"] * (not histories_of(config))):
            batch.pop(unused, None)
        if config.data.sequences:
            batch["sequences"] = as_floats(tf.experimental.numpy, config, batch["sequences"])
        if not batch["dense"].shape[1]:
            del batch["dense"]
        return batch


@tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
def _joined(*batches: dict[str, Any]) -> dict[str, Any]:
    def join(*parts: tf.Tensor | tf.RaggedTensor | None) -> tf.Tensor | tf.RaggedTensor | None:
        return None if parts[0] is None else tf.concat(parts, axis=0)

    return dict(tf.nest.map_structure(join, *batches))


def place_by_ids(batch: Mapping[str, Any], old: list[OldIds | None]) -> tf.Tensor:
    """Is `_train.holdout.place_by_ids` in TensorFlow ops, which are all that a pod's hosts run."""

    def summed(rows: tf.RaggedTensor, undo: OldIds | None) -> tf.Tensor:
        if undo:
            at = tf.clip_by_value(rows.values - undo.first, 0, len(undo.ids) - 1)
            ids = tf.where(rows.values < undo.first, rows.values, tf.gather(undo.ids, at))
            rows = rows.with_values(ids)
        return tf.reduce_sum(rows, axis=1)

    features = batch["features"]
    ids = features[0] if isinstance(features, tuple) else features
    sums = list(map(summed, tf.nest.flatten(ids), old))
    dense = tf.cast(tf.bitcast(tf.cast(batch["dense"], tf.bfloat16), tf.int16), tf.int64)
    content = tf.concat([tf.stack(sums, axis=1), dense], axis=1)
    hashes = tf.bitcast(tf.fingerprint(content), tf.int64)
    return tf.cast(hashes % BUCKETS, tf.float32) / BUCKETS
