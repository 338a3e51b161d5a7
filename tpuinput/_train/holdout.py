"""Which rows --holdout keeps out of training: those whose place, from 0 to 1, is under it."""

import dataclasses
from typing import NamedTuple

import farmhash
import numpy as np

from tpuinput import Config, IdBatch
from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import default_split
from tpuinput._config.model import FeatureSource, sources_of

BUCKETS = 2**16  # Of a place by ids.


class OldIds(NamedTuple):
    """The ids that a vocabulary's newer values had while they were unknown."""

    first: int  # The first new id.
    ids: Array  # From that one on. The last stands for all the rest.


@dataclasses.dataclass(frozen=True)
class Holdout:
    """What gives a row its place: the raw values of some columns, as under `split_by`.

    With no columns its ids do, as in a checkpoint up to format 2, and in data that was prepared
    with no raw places. The other fields are for that case.
    """

    columns: tuple[str, ...] = ()
    prepared: bool | None = None  # Whether the ids are prepared data's. None if that is not known.
    # By feature, the values that its vocabulary had at the start.
    vocabulary_sizes: dict[str, int] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, config: Config) -> "Holdout":
        """Returns that of a new run."""
        origin = config.prepared_from or config
        columns, sources = origin.data.split_by, origin.sources
        if config.prepared_from and not columns:
            return cls((), True, {k: s.vocabulary.size for k, s in sources.items() if s.vocabulary})
        return cls(tuple(sorted(columns or default_split(origin))))

    def old_ids(self, origin: Config) -> list[OldIds | None]:
        """Returns, for each feature in order, how to undo the growth of its vocabulary."""

        def of(source: FeatureSource) -> OldIds | None:
            vocabulary, size = source.vocabulary, self.vocabulary_sizes.get(source.path)
            if vocabulary is None or size is None or size >= vocabulary.size:
                return None
            ids = [0 if vocabulary.oov_buckets else -1 - (source.spec.padding_id == -1)]
            if vocabulary.oov_buckets > 1:
                lines = vocabulary.lines().split(b"\n")[size:-1]
                ids = [farmhash.fingerprint64(line) % vocabulary.oov_buckets for line in lines]
            return OldIds(vocabulary.oov_buckets + size, np.array(ids, np.int64))

        return list(map(of, sources_of(origin)))


def place_by_ids(features: list[IdBatch], dense: Array, old: list[OldIds | None]) -> Array:
    """Hashes the sum of each feature's ids, and the dense values."""
    import ml_dtypes  # It comes with either framework, and the launcher needs neither.

    def sums(rows: IdBatch, undo: OldIds | None) -> Array:
        ids = rows.values.astype(np.int64)
        if undo:
            ids = np.where(ids < undo.first, ids, undo.ids.take(ids - undo.first, mode="clip"))
        return np.diff(np.append(0, ids.cumsum())[rows.offsets])

    # Rounded, since machines may differ in the last bit of a logarithm.
    dense = dense.astype(ml_dtypes.bfloat16).view(np.int16)
    content = np.column_stack([*map(sums, features, old), dense])
    hashes = np.fromiter((farmhash.fingerprint64(row.tobytes()) for row in content), np.uint64)
    return (hashes % BUCKETS).astype(np.float32) / BUCKETS
