"""What `load_model` returns."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import numpy as np

from tpuinput._batch.cleaning import clean
from tpuinput._batch.id_batch import Array
from tpuinput._batch.runs import cut
from tpuinput._config.columns import history_of, input_columns
from tpuinput._config.model import (
    Config,
    histories_of,
    sources_of,
    structure_of,
    with_float_sequences,
)
from tpuinput._feed.parse import parse
from tpuinput._model.architecture import scores_of
from tpuinput._spec.errors import BatchError
from tpuinput.jax._serving.compiled import CompiledTower
from tpuinput.jax._serving.vectors import vectors_of


class ServedModel:
    """An exported model. Call it with a request's raw columns to get their scores.

    Threads may share one. It holds one copy of each table on the host, where it looks ids up. The
    layers above the embeddings run on JAX's default device, and are compiled for 8, 32, 128 and 512
    rows. A request is padded to the next of these sizes, and a larger one is scored in parts.

    Attributes:
        columns: The names of the columns that a request must have. For a position such as `X[0]`,
            the request may have the whole list `X`.
        labels: The label of each score, in order.
    """

    def __init__(
        self,
        config: Config,
        tables: Mapping[str, Array],
        tower: CompiledTower,
        labels: tuple[str, ...],
        binary: Sequence[bool],
    ) -> None:
        self.columns, self.labels = input_columns(config), labels
        self._sources, self._structure = sources_of(config), structure_of(config)
        self._parse = parse(with_float_sequences(config))
        self._tables, self._tower, self._binary = tables, tower, binary
        # A warm-up: the first request is slow, since it parses whole columns of side tables.
        with suppress(BatchError):
            self({name: [_empty_cell(config, name)] for name in self.columns})

    def __call__(self, columns: Any) -> Array:
        """Returns the scores of a request.

        Args:
            columns: A dict of lists or arrays, or a pandas, Polars or Arrow table, with any number
                of rows. A history's columns have a list for each row, as for `tpuinput.parse`.

        Returns:
            A float32 NumPy array: `[rows]` for one label, or `[rows, labels]` for several. The
            score of a binary label is a probability.

        Raises:
            BatchError: A cell cannot be parsed, even under `on_bad_row = "skip"`. The message gives
                its row and column.
        """
        batch = self._parse(columns)
        parsed, dense = self._structure.match(batch["features"], "the batch"), batch["dense"]
        features = [
            (source, clean(source.path, source.spec, ids).ids)
            for source, ids in zip(self._sources, parsed, strict=True)
        ]
        others = {"dense": dense, "mask": batch["mask"]} | self._tower.sizes.history_inputs_in(
            batch
        )
        outputs = np.empty((len(dense), len(self._binary)), np.float32)
        for start, stop, size in self._tower.chunks(len(dense)):
            embeddings = {
                one.path: vectors_of(
                    one.spec, self._tables[one.spec.table.name], cut(ids, start, stop), size
                )
                for one, ids in features
            }
            padded = jax.tree.map(partial(_padded, start, stop, size), others)
            outputs[start:stop] = self._tower(embeddings, padded)[: stop - start]
        scores = scores_of(outputs, self._binary)
        return scores if len(self._binary) > 1 else scores[:, 0]


def _padded(start: int, stop: int, size: int, values: Array) -> Array:
    padded = np.zeros((size, *values.shape[1:]), values.dtype)
    padded[: stop - start] = values[start:stop]
    return padded


def _empty_cell(config: Config, column: str) -> list[object] | None:
    """A history gets one event, which must have a time and pass `where`."""
    if not (history := history_of(histories_of(config), column)):
        return None
    name = history.own_name(column)
    return ["2000-01-01" if name == config.data.time else history.where.get(name, [None])[0]]
