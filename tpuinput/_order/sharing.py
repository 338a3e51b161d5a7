"""What hosts tell each other through `agree`: their failures, and what they counted."""

import json
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tpuinput._batch.id_batch import Array, offsets_of
from tpuinput._order.corpus import Corpus
from tpuinput._order.manifest import identity_of
from tpuinput._order.workers import thread_pool
from tpuinput._pack.minibatches import Agree, maximum_over_hosts
from tpuinput._sources.blocks import NO_SEEK_POINTS, Index
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.errors import BatchError, CapacityError, Error, ShapeError, SpecError
from tpuinput._storage.files import File

_MOST_VALUES = 2**20  # In one call of `agree`.
_MOST_MESSAGE = 4000
_LISTING_WAITS = (0, 0, 0.5, 2)  # Seconds.
_T = TypeVar("_T")
_KINDS = {kind.__name__: kind for kind in (BatchError, CapacityError, ShapeError, SpecError)}


def raise_on_all_hosts(
    agree: Agree, host_index: int, failure: BaseException | None, doing: str, flag: bool = False
) -> bool:
    """Raises `failure`, or else another host's. All hosts call it together.

    With none, it returns whether any host set `flag`, which saves a call of `agree`.
    """
    rank = host_index + 1
    ours = np.array([rank * (failure is not None), flag], np.int32)
    teller, is_flagged = maximum_over_hosts(agree, ours)
    if not teller:
        return bool(is_flagged)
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


def _on_all_hosts(agree: Agree, host_index: int, work: Callable[[], _T]) -> _T:
    """Returns `work()`, unless it fails on any host."""
    failure = None
    try:
        result = work()
    except Error as error:
        failure = error
    raise_on_all_hosts(agree, host_index, failure, "read a file")
    return result


def listed_alike(agree: Agree, host_index: int, open_corpus: Callable[[], Corpus]) -> Corpus:
    """Lists until all hosts have the same files, since one may arrive between two listings."""
    for wait in _LISTING_WAITS:
        time.sleep(wait)
        corpus = _on_all_hosts(agree, host_index, open_corpus)
        listing = json.dumps([(identity_of(file), file.size) for file in corpus.files])
        ours = zlib.crc32(listing.encode()) & INT32_MAX
        both_ways = np.array([ours, INT32_MAX - ours], np.int32)
        if (maximum_over_hosts(agree, both_ways) == both_ways).all():
            return corpus
    raise SpecError(
        f"The hosts do not find the same files; host {host_index} finds {len(corpus.files):,}. "
        "Give every host the same files in the same order. While a file is being written, start "
        'its name with "." or "_".'
    )


class JointCounting:
    """Has each host read only its share of the files to count them. All call it together."""

    def __init__(self, agree: Agree, host_index: int, num_hosts: int) -> None:
        self._agree, self._host = agree, host_index
        self._share = slice(host_index, None, num_hosts)
        self._counted: set[tuple[File, int]] = set()

    def together(self, work: Callable[[], _T]) -> _T:
        return _on_all_hosts(self._agree, self._host, work)

    def map(
        self, work: Callable[[_T], ArrayLike], items: Sequence[_T], threads: int
    ) -> list[Array]:
        """Returns `work(item)` for each item, as a flat array of integers from 0 to under 2^62."""
        with thread_pool(threads) as pool:
            ours = self.together(lambda: list(map(np.ravel, pool.map(work, items[self._share]))))
        sizes = np.zeros(len(items), np.int64)
        sizes[self._share] = list(map(len, ours))
        cuts = offsets_of(_pooled(self._agree, sizes))
        numbers = np.zeros(cuts[-1], np.int64)
        for start, result in zip(cuts[:-1][self._share], ours, strict=True):
            numbers[start : start + len(result)] = result
        return np.split(_pooled(self._agree, numbers), cuts[1:-1])

    def listed(self, open_corpus: Callable[[], Corpus]) -> Corpus:
        """Returns the files, with their digests."""
        corpus = listed_alike(self._agree, self._host, open_corpus)
        digest_of = partial(corpus.digest, samples=corpus.samples)
        digests = self.map(digest_of, corpus.files, corpus.files_at_once)
        for file, (digest,) in zip(corpus.files, digests, strict=True):
            corpus.learn_digest(file, corpus.samples, int(digest))
        return corpus

    def count(self, corpus: Corpus, subsets: Iterable[Corpus]) -> None:
        """Indexes the subsets' files. It calls no other host if that has been done."""
        keys = dict.fromkeys((file, one.most_seek_points) for one in subsets for file in one.files)
        singles = [corpus.subset([f], most) for f, most in keys if (f, most) not in self._counted]
        if not singles:
            return

        def index_of(single: Corpus) -> Array:
            rows, seek_points, checksum = single.index(0)
            return np.append([rows, checksum], seek_points)

        indexes = self.map(index_of, singles, corpus.files_at_once)
        for single, index in zip(singles, indexes, strict=True):
            seek_points = index[2:].reshape(-1, NO_SEEK_POINTS.shape[1])
            single.learn(0, Index(int(index[0]), seek_points, int(index[1])))
        self._counted.update(keys)


def sum_over_hosts(agree: Agree, host_index: int, num_hosts: int, number: int) -> int:
    numbers = np.zeros(num_hosts, np.int64)
    numbers[host_index] = number
    return int(_pooled(agree, numbers).sum())


def _pooled(agree: Agree, numbers: Array) -> Array:
    """Each number is 0 on all hosts but one, so its two int32 halves can travel apart."""
    halves = np.stack(np.divmod(numbers, 2**31)).astype(np.int32).ravel()
    for start in range(0, len(halves), _MOST_VALUES):
        part = halves[start : start + _MOST_VALUES]
        part[:] = maximum_over_hosts(agree, part)
    high, low = halves.reshape(2, *numbers.shape).astype(np.int64)
    whole: Array = high * 2**31 + low
    return whole
