"""Large arrays and tables of words that are filled from files, as a vocabulary's table is.

A constant would be copied into each traced function, and a graph holds at most 2 GB. A variable
would be among a Keras model's weights, on every replica and in every checkpoint. These are none of
that: a SavedModel has their files as assets, and reads them when it is loaded.
"""

import uuid
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf

from tpuinput._batch.id_batch import Array
from tpuinput._sources.layouts import buffers_of
from tpuinput.tf._compat import LookupInterface, anonymous_name, asset_of

_PIECE_BYTES = 2**28  # A serialized tensor, too, holds at most 2 GB.
_BYTES_A_WORD = 8  # At most, for its tag and its length there.


class AssetArray(LookupInterface):  # type: ignore[misc]
    """Numbers that never change, in the host's memory."""

    def __init__(self, values: Array, path: Path) -> None:
        super().__init__(tf.int64, values.dtype)
        self._shape = tf.TensorShape(values.shape)
        values.tofile(path)
        with tf.init_scope():
            self._file = asset_of(self, path)
            self._initialize()

    def gather(self, positions: tf.Tensor) -> tf.Tensor:
        """Takes a vector of positions along the first axis."""
        found = tf.raw_ops.ResourceGather(
            resource=self.resource_handle, indices=positions, dtype=self.value_dtype
        )
        return tf.ensure_shape(found, [None, *self._shape[1:]])

    def _create_resource(self) -> tf.Tensor:
        # With no name it is freed with its last handle. A saved graph must find it by name.
        name = anonymous_name() if tf.executing_eagerly() else uuid.uuid4().hex
        with tf.device("CPU"):
            return tf.raw_ops.VarHandleOp(
                dtype=self.value_dtype, shape=self._shape, shared_name=name
            )

    def _initialize(self) -> None:
        with tf.device("CPU"):
            values = tf.io.decode_raw(tf.io.read_file(self._file.asset_path), self.value_dtype)
            values = tf.reshape(values, tf.constant(self._shape.as_list(), tf.int64))
            tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=values)


class AssetWords(LookupInterface):  # type: ignore[misc]
    """Gives the place of a word among distinct ones. Unlike a line, a word may hold any bytes."""

    def __init__(self, words: pa.Array, path: Path) -> None:
        super().__init__(tf.string, tf.int64)
        self._count, self._files = len(words), list[tf.saved_model.Asset]()
        ends = np.cumsum(np.diff(buffers_of(words)[1]) + _BYTES_A_WORD)
        cuts = [0, *np.flatnonzero(np.diff(ends // _PIECE_BYTES)) + 1, len(words)]
        with tf.init_scope():
            for number, (start, stop) in enumerate(pairwise(cuts)):
                piece = tf.make_tensor_proto([], tf.string, [0])
                piece.tensor_shape.dim[0].size = stop - start
                piece.string_val.extend(words[start:stop].to_pylist())
                (file := Path(f"{path}-{number}")).write_bytes(piece.SerializeToString())
                self._files.append(asset_of(self, file))
            self._initialize()

    def find(self, words: tf.Tensor) -> tf.Tensor:
        """Takes a vector. A word that is not there gets the place after the last."""
        found = tf.raw_ops.LookupTableFindV2(
            table_handle=self.resource_handle,
            keys=words,
            default_value=tf.constant(self._count, tf.int64),
        )
        return tf.ensure_shape(found, [None])

    def _create_resource(self) -> tf.Tensor:
        types = {"key_dtype": tf.string, "value_dtype": tf.int64}
        if tf.executing_eagerly():  # As for `AssetArray`.
            return tf.raw_ops.AnonymousHashTable(**types)
        return tf.raw_ops.HashTableV2(**types, shared_name=uuid.uuid4().hex)

    def _initialize(self) -> None:
        with tf.device("CPU"):
            stored = (tf.io.read_file(file.asset_path) for file in self._files)
            pieces = [tf.io.parse_tensor(piece, tf.string) for piece in stored]
            words = tf.concat([*pieces, [""]], 0)  # A table cannot be empty. No word is "".
            places = tf.range(tf.size(words, tf.int64))
            tf.raw_ops.LookupTableImportV2(
                table_handle=self.resource_handle, keys=words, values=places
            )
