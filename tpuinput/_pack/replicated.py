"""The ids of tables that every core holds whole: cleaned, and of one width."""

from collections.abc import Sequence

import numpy as np

from tpuinput._batch.cleaning import clean
from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._pack.kernel_caller import wrong_rows
from tpuinput._pack.results import Stats
from tpuinput._plan.stack import Replicated


def dense_ids(
    features: Sequence[Replicated], batches: Sequence[IdBatch], mask: Array | None, rows: int
) -> tuple[dict[str, tuple[Array, Array]], dict[str, Stats]]:
    """Returns `(ids, weights)` by path, with 0 for both in the gaps; and the drops by table."""
    dense: dict[str, tuple[Array, Array]] = {}
    stats: dict[str, Stats] = {}
    for leaf, path, spec in features:
        if len(batches[leaf]) != rows:
            raise wrong_rows(path, len(batches[leaf]), rows)
        kept, _, truncated, dropped = clean(path, spec, batches[leaf], mask)
        shape = rows, spec.max_length or 1
        ids, weights = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        gains = 1 if kept.weights is None else kept.weights
        if len(kept.values) == ids.size:
            ids.ravel()[:], weights.ravel()[:] = kept.values, gains
        else:
            filled = np.arange(shape[1]) < np.diff(kept.offsets)[:, None]
            ids[filled], weights[filled] = kept.values, gains
        dense[path] = ids, weights
        drops = stats.setdefault(spec.table.name, Stats(0, 0, 0))
        drops.dropped_ids += dropped
        drops.truncated_ids += truncated
        drops.invalid_ids += dropped - truncated
    return dense, stats
