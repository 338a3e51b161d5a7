"""What hosts tell each other through `agree`: their failures, and what they counted."""

import json

import numpy as np

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._order.corpus import Corpus
from tpuinput._pack.minibatches import Agree, maximum_over_hosts
from tpuinput._sources.blocks import NO_SEEK_POINTS, Index
from tpuinput._spec.errors import BatchError, CapacityError, Error, ShapeError, SpecError

_MOST_VALUES = 2**20  # In one call of `agree`.
_MOST_MESSAGE = 4000
_KINDS = {kind.__name__: kind for kind in (BatchError, CapacityError, ShapeError, SpecError)}


def raise_on_all_hosts(
    agree: Agree, host_index: int, failure: BaseException | None, doing: str
) -> None:
    """Raises `failure`, or else another host's. All hosts call it together."""
    rank = host_index + 1
    (teller,) = maximum_over_hosts(agree, np.array([rank * (failure is not None)], np.int32))
    if not teller:
        return
    text = _described(failure).encode() if failure and teller == rank else b""
    (size,) = maximum_over_hosts(agree, np.array([len(text)], np.int32))
    told = maximum_over_hosts(agree, np.array([*text.ljust(size, b"\0")], np.int32))
    if failure:
        raise failure
    kind, message, details = json.loads(told.astype(np.uint8).tobytes())
    raise _KINDS.get(kind, Error)(f"Host {teller - 1} could not {doing}: {message}", **details)


def _described(failure: BaseException) -> str:
    if not isinstance(failure, Error):
        return json.dumps(["", repr(failure)[:_MOST_MESSAGE], {}])
    is_plain = isinstance(failure.value, int | float | str) and len(str(failure.value)) < 1000
    value = failure.value if is_plain else None
    details = {"path": failure.path, "row": failure.row, "value": value}
    return json.dumps([type(failure).__name__, str(failure)[:_MOST_MESSAGE], details], default=int)


def share_indexes(corpus: Corpus, agree: Agree, share: range, *, with_seek_points: bool) -> None:
    """Learns the other hosts' files from them, given the `share` that this host indexed."""
    heads = np.zeros((len(corpus.files), 2), np.int64)
    for file in share:
        index = corpus.index(file)
        heads[file] = index.rows, len(index.seek_points) * with_seek_points
    heads = _pooled(agree, heads)
    cuts = offsets_of(heads[:, 1])
    seek_points = np.zeros((cuts[-1], NO_SEEK_POINTS.shape[1]), np.int64)
    for file in share if with_seek_points else ():
        seek_points[cuts[file] : cuts[file + 1]] = corpus.index(file).seek_points
    seek_points = _pooled(agree, seek_points)
    for file, (rows, _) in enumerate(heads.tolist()):
        if file not in share:
            corpus.learn(file, Index(rows, seek_points[cuts[file] : cuts[file + 1]]))


def _pooled(agree: Agree, numbers: Array) -> Array:
    """Each number is 0 on all hosts but one, so its two int32 halves can travel apart."""
    halves = np.stack(np.divmod(numbers, 2**31)).astype(np.int32).ravel()
    for start in range(0, len(halves), _MOST_VALUES):
        part = halves[start : start + _MOST_VALUES]
        part[:] = maximum_over_hosts(agree, part)
    high, low = halves.reshape(2, *numbers.shape).astype(np.int64)
    whole: Array = high * 2**31 + low
    return whole
