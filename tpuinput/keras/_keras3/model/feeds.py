"""A `feed` as the data of `fit`, `evaluate` and `predict`."""

import dataclasses
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._feed.feed import Feed, Rounds
from tpuinput._feed.narrowing import check_sequences_fit_int32
from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import Topology
from tpuinput.keras._keras3 import _compat
from tpuinput.keras._keras3.buffers import packed_features
from tpuinput.keras._keras3.inputs import clean_places, is_packed_batch, narrows_integers, no_plan
from tpuinput.keras._shared.batches import is_batch

_ON_HOST = ("packed", "replicated", "keep")
_last_rounds: weakref.WeakKeyDictionary[Feed, int] = weakref.WeakKeyDictionary()


def feed_in(data: Any) -> Feed | None:
    """Returns the `Feed` of `tpuinput.feed` or of `tpuinput.jax.feed`, or None for other data."""
    grain = sys.modules.get("tpuinput.jax._grain")
    source = data.on_host if grain and isinstance(data, grain.FeedDataset) else data
    return source if isinstance(source, Feed) else None


def one_batch(data: Any, layers: list[Any]) -> Any:
    """Returns one batch of `feed` or `read` as a nest of arrays, and other data as it is."""
    if is_packed_batch(data):
        if not layers or layers[0].settings.plan is None:
            raise no_plan()
        return _as_arrays(layers[0].settings.plan, data)
    if layers and is_batch(data) and isinstance(keras.tree.flatten(data["features"])[0], IdBatch):
        features, rows = layers[0].settings.features, len(data["mask"])
        return _as_arrays(Plan(features, Topology(1, 1), global_batch_size=rows), data)
    return data


def _as_arrays(plan: Plan, batch: Mapping[str, Any], agree: Any = None) -> dict[str, Any]:
    if narrows_integers():
        check_sequences_fit_int32(batch, agree)
    if "packed" in batch:
        features = packed_features(plan, batch)
    else:
        view = view_of(plan)
        ids = view.structure.match(batch["features"], "the batch")
        places = clean_places(view.paths, view.specs, ids, batch["mask"], agree)
        features = view.structure.unflatten(places)
    others = {k: v for k, v in batch.items() if k not in _ON_HOST and v is not None}
    return others | {"features": features}


class FeedAdapter(_compat.DataAdapter):  # type: ignore[misc]
    """Gives all the feed's batches for each of Keras's epochs, or continues an endless one.

    Attributes:
        rounds: Repeats the feed, once for each of Keras's epochs.
    """

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, source: Feed, class_weight: Mapping[int, float] | None = None) -> None:
        self._source, self._class_weight, self._number = source, class_weight, 0
        self.rounds = Rounds(source)
        _check_hosts(self.rounds.plan)
        if self.rounds.is_resumed and not self.rounds.is_endless:
            raise SpecError(
                "Keras takes this feed from its start in each epoch, so it cannot have a state. "
                "Resume with initial_epoch or BackupAndRestore; or give the feed epochs=None, and "
                "Keras steps_per_epoch."
            )

    @property
    def num_batches(self) -> int | None:
        return self.rounds.count_steps()

    def begin_epoch(self, epoch: int) -> None:
        """Chooses the order of the feed's epoch of this number, or the next unused one."""
        last = _last_rounds.get(self._source, -1)
        self._number = _last_rounds[self._source] = max(last + 1, epoch)

    def order_of_rows(self, count: int) -> Array:
        """Each host has a run of the files' rows, and a step has some rows of each host."""
        plan = self.rounds.plan
        places = np.arange(count).reshape(-1, plan.topology.num_hosts, plan.per_host_batch_size)
        return places.swapaxes(0, 1).ravel()

    def get_numpy_iterator(self) -> Iterator[dict[str, Any]]:
        if self.rounds.is_endless:
            yield from map(self._converted, self._source)
        else:
            with self.rounds.numbered(self._number) as batches:
                yield from map(self._converted, batches)

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        batches = self.get_numpy_iterator()
        return _compat.stacked_steps(batches, super_batch) if super_batch else batches

    def get_tf_dataset(self) -> Any:
        import tensorflow as tf

        first, view = self._converted(self.rounds.first_batch()), view_of(self.rounds.plan)
        specs = keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), first)
        places = view.structure.match(specs["features"], "the batch")
        for spec, place in zip(view.specs, places, strict=True):
            if "weights" in place and not spec.max_length:  # Its width follows its longest row.
                place |= {
                    key: tf.TensorSpec([x.shape[0], None], x.dtype) for key, x in place.items()
                }
        dataset = tf.data.Dataset.from_generator(self.get_numpy_iterator, output_signature=specs)
        if not self.rounds.is_endless:
            return dataset
        # The feed's state would skip the batches that were read ahead and not trained on.
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        return dataset.with_options(options)

    def _converted(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        batch = _as_arrays(self.rounds.plan, batch, self.rounds.agree)
        if self._class_weight:
            label = batch["label"]
            classes = np.round(label).astype(int) if label.ndim == 1 else label.argmax(-1)
            weights = np.ones(len(label), np.float32)
            for one, weight in self._class_weight.items():
                weights[classes == one] = weight
            batch["sample_weight"] = weights * batch.get("sample_weight", np.float32(1))
        return batch


def _check_hosts(plan: Plan) -> None:
    if _compat.BACKEND == "jax":
        import jax

        processes = jax.process_count()
    else:
        import tensorflow as tf

        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise SpecError(
                "A feed cannot be split over a strategy's replicas. Use "
                "tpuinput.tf.distribute(tpuinput.tf.read_dataset(...), strategy, ...)."
            )
        processes = 1
    if (hosts := plan.topology.num_hosts) != processes:
        one = dataclasses.replace(
            plan.topology, num_hosts=1, cores_per_host=plan.topology.num_cores
        )
        raise SpecError(
            f"The feed gives the rows of one of {hosts} hosts, and Keras has {processes} "
            "process(es). Use tpuinput.jax.feed, which follows the processes. With one process and "
            f"no emulator, feed dataclasses.replace(plan, topology={one!r})."
        )
