"""A row's place from 0 to under 1, which decides its side of a holdout.

It is a hash of the row's raw values: no table, vocabulary or transform has a say. Checkpoints and
prepared folders rely on it, so it never changes. TensorFlow shares the arithmetic.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from tpuinput._batch.id_batch import Array, IdBatch, offsets_of
from tpuinput._config import model
from tpuinput._config.columns import split_sources
from tpuinput._config.model import Config, Data, FeatureSource
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.columns import is_present
from tpuinput._parse.joins.keys import Keys, keys_in
from tpuinput._parse.numbers import required_numbers
from tpuinput._parse.words import Words, fingerprints, words_in
from tpuinput._sources.layouts import ArrowColumn, matches

INTEGER = r"-?[0-9]{1,18}"  # Such a word counts as its number, as it does under parse = "int".
_ODD = np.int64(0x2545F4914F6CDD1D)
Shift = Callable[[Any, Any], Any]


def mixed(keys: Any, shift: Shift = np.right_shift) -> Any:
    keys = (keys + 1) * _ODD
    return keys ^ shift(keys, np.int64(29))


def places_of(sums: Iterable[Any], shift: Shift = np.right_shift) -> Any:
    """Takes each column's sums of mixed keys, and returns the places in units of 2^-24."""
    state: Any = 0
    for column in sums:
        state = mixed(mixed(state + column, shift), shift)
    return shift(state * _ODD, np.int64(40)) & 2**24 - 1


def rules_for(config: Config, source: FeatureSource, data: Data) -> Data:
    """In a column that only `split_by` reads, 260.0 is 260, since no id depends on it."""
    return data if source in model.sources_of(config) else replace(data, hash_floats="as_integers")


def places_in(chunk: Chunk, raw: Mapping[str, Words | IdBatch], dense: dict[str, Array]) -> Array:
    """Takes the columns that features and the dense input have read, and reads any others."""

    def other_words(column: ArrowColumn, data: Data, source: FeatureSource) -> Words:
        return words_in(column, rules_for(chunk.config, source, data), source)

    def sums(name: str, source: FeatureSource | None) -> Any:
        if source is None:  # A missing number is 0, and adding 0 makes -0 the same.
            bits = (np.nan_to_num(dense[name]) + 0).view(np.int32)
            return mixed(bits.astype(np.int64)).sum(axis=1)
        rows = raw[name] if name in raw else chunk.read(name, other_words, source)
        if isinstance(rows, Words):
            keys, counts, rows = _keys_of_words(rows.plain)[rows.rows.values], True, rows.rows
        else:
            keys, padding = rows.values, source.spec.padding_id
            counts = padding is None or keys != padding
            keys = (keys % 2**64).astype(np.uint64) if keys.dtype == object else keys
        real = counts & is_present(rows)
        return np.diff(offsets_of(mixed(keys.astype(np.int64, copy=False)) * real)[rows.offsets])

    def sums_of_keys(name: str) -> Any:
        """Rows that share a history are on one side, however their key is spelled."""
        keys = chunk.read(name, keys_in, name)
        distinct = compute.dictionary_encode(keys.values)
        words = Keys(distinct.dictionary, None).words()
        places = keys.by_row(distinct.indices.to_numpy())
        return mixed(_keys_of_words(words))[places] * (places >= 0)

    if chunk.config.prepared_from:
        return required_numbers(chunk, model.SPLIT_COLUMN, "the split")
    if model.splits_by_keys(chunk.config):
        return np.asarray(places_of(map(sums_of_keys, sorted(chunk.data.split_by)))) / 2**24
    return np.asarray(places_of(starmap(sums, split_sources(chunk.config).items()))) / 2**24


def _keys_of_words(words: pa.Array) -> Array:
    keys = fingerprints(words).view(np.int64)
    integers = matches(words, f"^{INTEGER}$")
    keys[integers] = words.filter(integers).cast(pa.int64()).to_numpy()
    return np.append(keys, -1)  # For a null in a list.
