"""`_train.backend.TrainedModel`, in TensorFlow."""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tpuinput.tf
from tpuinput import Config, IdBatch, read
from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import history_of
from tpuinput._config.histories.requests import length_column, required_lists
from tpuinput._config.model import histories_of, sources_of, structure_of
from tpuinput._model.architecture import score_names
from tpuinput._parse.derived.ages import as_floats
from tpuinput._train.job.job import Job
from tpuinput._train.serving.serve import job_to_serve
from tpuinput._train.tf.checkpoints import TfCheckpoints
from tpuinput._train.tf.model import TfRankingModel
from tpuinput.tf._ids import graph_rules
from tpuinput.tf._read.features import element_of

SAVED_MODEL = "saved_model"


class TfTrainedModel:
    """It is built outside any strategy."""

    def __init__(self, job: Job, folder: str) -> None:
        checkpoints = TfCheckpoints(folder)
        self.job, self.found = job_to_serve(job, checkpoints.newest())
        self._model = TfRankingModel(self.job, serving=True)
        with checkpoints.opened(self.found.path) as path:
            self._model.check_tower_in(path, self.found.path)
            self._model.warm_start(path)

    def outputs(
        self, config: Config, files: str, history_files: list[str] | None
    ) -> Iterator[tuple[Mapping[str, Any], Array]]:
        def ragged(part: str, rows: IdBatch) -> tf.RaggedTensor | None:
            values, splits = getattr(rows, part), rows.offsets.astype(np.int64)
            if values is None:
                return None
            return tf.RaggedTensor.from_row_splits(values, splits, validate=False)

        call = tf.function(self._model.call, autograph=False, reduce_retracing=True)
        rows = self.job.plan.global_batch_size
        for batch in read(config, files, per_host_batch_size=rows, history_files=history_files):
            ids = tf.nest.map_structure(partial(ragged, "values"), batch["features"])
            weights = tf.nest.map_structure(partial(ragged, "weights"), batch["features"])
            inputs = {key: tf.constant(batch[key]) for key in ("dense", "mask")}
            more = self.job.tower_sizes.history_inputs_in(batch)
            inputs |= tf.nest.map_structure(tf.constant, more)
            yield batch, call(inputs | {"features": (ids, weights)}).numpy()

    def table(self, name: str) -> Array:
        return np.asarray(self._model.embedding.embedding_tables[name])

    def save(self, folder: Path) -> dict[str, str | dict[str, str]]:
        """Writes a SavedModel that has the weights alone, and no optimizer's state."""
        model, config = self._model, self.job.typed_origin
        module = tf.Module()
        module.parse = tpuinput.tf.parse(config)
        module.weights = [*model.embedding.embedding_tables.values(), *model.tower.weights]

        def scores(columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            batch = module.parse(columns)
            if self.job.config.prepared_from:  # The model has that config's rules, which are none.
                batch["features"] = _cleaned(config, batch["features"])
            numbers = as_floats(tf.experimental.numpy, config, batch.get("sequences", {}))
            outputs = model.call(batch | {"sequences": numbers})
            outputs = tf.where(model.binary, tf.sigmoid(outputs), outputs)
            return dict(zip(score_names(config), tf.unstack(outputs, axis=1), strict=True))

        widths = dict(zip(config.data.dense, self.job.widths, strict=True))
        histories = histories_of(config)
        lengths = [length_column(one) for one in histories if required_lists(config, one)]
        names = _input_names([*module.parse.columns, *lengths])

        def spec_of(name: str, lists: bool) -> tf.TensorSpec:
            if widths.get(name, 1) > 1:
                return tf.TensorSpec([None, widths[name]], tf.float32, names[name])
            if name in lengths:
                return tf.TensorSpec([None], tf.int64, names[name])
            is_one = not lists or name in widths or name in config.data.sequences
            rank = (1 if is_one else 2) + bool(history_of(histories, name))
            return tf.TensorSpec([None] * rank, tf.string, names[name])

        signatures = {
            key: tf.function(scores, autograph=False).get_concrete_function(
                {name: spec_of(name, key == "lists") for name in names}
            )
            for key in ("serving_default", "lists")
        }
        tf.saved_model.save(module, str(folder / SAVED_MODEL), signatures)
        return {"saved_model": SAVED_MODEL, "inputs": names}


def _cleaned(config: Config, features: Any) -> Any:
    """Cleans the `"features"` of `tpuinput.tf.parse`, as `prepare` did the rows' ids."""
    ids, weights = features if isinstance(features, tuple) else (features, None)
    structure, parts = structure_of(config), []
    for source, rows, gains in zip(
        sources_of(config),
        structure.match(ids, "the ids"),
        structure.match(weights, "the weights", optional=True) if weights else repeat(None),
        strict=False,
    ):
        raw = graph_rules.read(source.path, rows, gains)
        parts.append(
            graph_rules.clean(graph_rules.in_batch(source.path), source.spec, raw, None)[0]
        )
    values, splits, gains = zip(*parts, strict=True)
    return element_of(config, values, gains, splits, {})["features"]


def _input_names(columns: Sequence[str]) -> dict[str, str]:
    """Returns each column's name in a signature, which takes only plain identifiers."""
    plain = [name for name in columns if name.isascii() and name.isidentifier() and name[0] != "_"]
    names = {name: name for name in plain if not keyword.iskeyword(name)}
    for column in (name for name in columns if name not in names):
        name = re.sub(r"^(?![A-Za-z])", "x", re.sub(r"\W", "_", column, flags=re.ASCII))
        while name in names.values() or keyword.iskeyword(name):
            name += "_"
        names[column] = name
    return {column: names[column] for column in columns}
