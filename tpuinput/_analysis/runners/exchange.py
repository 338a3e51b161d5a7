"""The temporary folder through which a job's tasks reach its workers, and their results return.

The job itself holds only this folder's name and a count, so its size is the same for any data.

    function      what to call: for a shuffle, its scatter and its gather
    tasks/G       a group of consecutive tasks
    done/G        their results; for a shuffle, how many parts they made; or their error
    parts/G-I     a part that is too large for an element
    keys/K_N      the result or the error of key K, from N parts

Lost work is an error: each group must report, and the parts that the groups made must add up to
those that the keys got. No result is used otherwise. Repeated work counts once: a worker that is
retried writes the same file again, and parts are numbered, so a key skips one that comes twice.

The folder, `tpuinput-*`, is removed at the end, also after an error. A killed command leaves it.
"""

import logging
import pickle
import re
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

from tpuinput._order.workers import map_ahead, thread_pool
from tpuinput._spec.errors import BatchError, Error, SpecError
from tpuinput._storage import objects
from tpuinput._storage.places import Place
from tpuinput._storage.retries import cause_of

MOST_GROUPS = 4096  # Each costs a few requests. A Dataflow job has at most 2,000 workers.
MOST_PART_BYTES = 2**25  # Dataflow takes elements of 2 GB, and its Streaming Engine of 80 MB.
_READ_AHEAD, _SMALL_BYTES = 16, 2**20  # Larger results are held one at a time.
_ADVICE = (
    "Give Beam a folder that this machine and every worker can read and write: "
    "--temp_location=gs://BUCKET/tmp, or a path that they all mount."
)
# A worker that cannot use the folder can say so only in the text of the job's failure.
_CAUSE = "tpuinput's temporary folder <<{}>>"
_log = logging.getLogger("tpuinput")

NumberedPart = tuple[int, int, bytes]  # Its group, its place there, and itself unless it is stored.


@contextmanager
def temporary_folder(parent: Place | None) -> Iterator[Place]:
    """Yields a new folder, and removes it. With no parent it is in this machine's own."""
    if parent is None:
        folder = Place.of(tempfile.mkdtemp(prefix="tpuinput-"))
    else:
        folder = parent / f"tpuinput-{uuid.uuid4().hex}"
    try:
        yield folder
    finally:
        try:
            objects.remove_folder(folder)
        except OSError as error:
            _log.warning("%s could not be removed: %s. Delete it.", folder, cause_of(error))


@dataclass(frozen=True)
class Driver:
    """The side of the process that starts the job."""

    folder: Place

    def send(self, function: object, tasks: Sequence[object]) -> int:
        """Returns the number of groups."""
        groups = min(len(tasks), MOST_GROUPS)

        def put(name: str, value: object) -> None:
            try:
                content = pickle.dumps(value)
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise SpecError(
                    f"A runner's workers cannot be sent this work: {error}. Name the files by "
                    "URI, pass a filesystem that pickles, or leave runner out."
                ) from None
            objects.put(self.folder / name, content)

        def put_group(group: int) -> None:
            start, stop = (len(tasks) * one // groups for one in (group, group + 1))
            put(f"tasks/{group}", tasks[start:stop])

        with objects.naming(self.folder, ", the temporary folder, cannot be written"):
            put("function", function)
            objects.for_each(put_group, range(groups))
        return groups

    def results_of_map(self, groups: int) -> Iterator[Any]:
        return chain.from_iterable(self._done(groups))

    def results_of_shuffle(self, groups: int) -> Iterator[Any]:
        made = sum(self._done(groups))
        found = sorted(tuple(map(int, name.split("_"))) for name in self._names_in("keys"))
        if (gathered := sum(parts for _, parts in found)) != made:
            raise BatchError(
                f"The workers made {made:,} parts, but the results in {self.folder} hold "
                f"{gathered:,}, so none is used. Run it again."
            )
        return self._read([f"keys/{key}_{parts}" for key, parts in found])

    def refusal_in(self, failure: str) -> SpecError | None:
        """Returns an error if a job failed since a worker could not use the folder."""
        if not (found := re.search(_CAUSE.format("(.*?)"), failure)):
            return None
        return SpecError(
            f"A worker cannot use {self.folder}, the temporary folder: {found[1]}. {_ADVICE}"
        )

    def _done(self, groups: int) -> Iterator[Any]:
        if missing := len(set(map(str, range(groups))).difference(self._names_in("done"))):
            raise BatchError(
                f"{missing:,} of the workers' {groups:,} results did not arrive in {self.folder}, "
                f"the temporary folder, so none is used. {_ADVICE} If it has one, run it again."
            )
        return self._read([f"done/{group}" for group in range(groups)])

    def _names_in(self, name: str) -> list[str]:
        with objects.naming(self.folder / name, " cannot be listed"):
            # A worker that was killed may have left a hidden draft.
            return [one for one in objects.files_in(self.folder / name) if one[0] != "."]

    def _read(self, names: Sequence[str]) -> Iterator[Any]:
        def get(name: str, most: int | None = _SMALL_BYTES) -> bytes | None:
            with objects.naming(self.folder / name, ", a worker's result, cannot be read"):
                return objects.get(self.folder / name, most)

        with thread_pool(_READ_AHEAD, wait=True) as pool:
            for name, small in zip(names, map_ahead(pool, get, names, _READ_AHEAD), strict=True):
                if isinstance(result := pickle.loads(small or get(name, None) or b""), Error):
                    raise result
                yield result


@dataclass(frozen=True)
class Worker:
    """A pipeline's steps. Each reads the folder first, so none writes to a disk of its own."""

    folder: Place

    def map(self, group: int) -> None:
        function, tasks = self._get("function"), self._get(f"tasks/{group}")
        self._put(f"done/{group}", _outcome(lambda: list(map(function, tasks))))

    def scatter(self, group: int) -> Iterator[tuple[int, NumberedPart]]:
        (scatter, _), tasks, made = self._get("function"), self._get(f"tasks/{group}"), 0
        try:
            for key, part in chain.from_iterable(map(scatter, tasks)):
                if len(content := pickle.dumps(part)) > MOST_PART_BYTES:
                    self._put(f"parts/{group}-{made}", content)
                    content = b""
                yield key, (group, made, content)
                made += 1
        except Error as error:
            self._put(f"done/{group}", pickle.dumps(error))
        else:
            self._put(f"done/{group}", pickle.dumps(made))

    def gather(self, keyed: tuple[int, Iterable[NumberedPart]]) -> None:
        (_, gather), (key, parts) = self._get("function"), keyed
        seen: set[tuple[int, int]] = set()

        def distinct() -> Iterator[Any]:
            for group, place, content in parts:
                if (group, place) not in seen:
                    seen.add((group, place))
                    yield pickle.loads(content) if content else self._get(f"parts/{group}-{place}")

        each = distinct()
        result = _outcome(lambda: gather(key, each))
        for _ in each:  # Those that an error has left unread did arrive.
            pass
        self._put(f"keys/{key}_{len(seen)}", result)

    def _get(self, name: str) -> Any:
        with self._reaching(name, "read"):
            content = objects.get(self.folder / name)
        return pickle.loads(content or b"")

    def _put(self, name: str, content: bytes) -> None:
        with self._reaching(name, "written"):
            objects.put(self.folder / name, content)

    @contextmanager
    def _reaching(self, name: str, done: str) -> Iterator[None]:
        try:
            yield
        except (OSError, Error) as error:
            how = f"cannot be {done}: {cause_of(error)}"
            if isinstance(error, FileNotFoundError):
                how = "is not there"
            raise RuntimeError(_CAUSE.format(f'its file "{name}" {how}')) from None


def _outcome(work: Callable[[], object]) -> bytes:
    """Pickles a result or our error. Raised on a worker, that would only be tried again."""
    try:
        return pickle.dumps(work())
    except Error as error:
        return pickle.dumps(error)
