"""Migrates states of versions 1 and 2, which have one slice's step and one digest of all files."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from tpuinput._config.model import sources_of
from tpuinput._order.corpus import Corpus, seek_points_for
from tpuinput._order.entry_points import EntryPoint
from tpuinput._order.parts import Part, PartLayout, ReadSettings
from tpuinput._order.periods import natural_key
from tpuinput._order.remaining import RowsTaken, extended
from tpuinput._order.schedule import Period, Schedule
from tpuinput._sources.digests import SAMPLE_BYTES
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import SpecError
from tpuinput._storage.files import File

_SAMPLES = 128
_MOST_TRIES = 32
_POSITION_KEYS = ("step", "rows_before_file")
_SLICE_KEYS = ("num_hosts", "per_host_batch_size")


def schedule_of_old_state(
    state: Mapping[str, Any], corpus: Corpus, settings: ReadSettings
) -> Schedule:
    step, row = (whole_number(k, state[k], minimum=0, maximum=2**53) for k in _POSITION_KEYS)
    hosts, size = (whole_number(k, state[k], maximum=2**24) for k in _SLICE_KEYS)
    window = whole_number("shuffle_buffer_size", state["shuffle_buffer_size"], minimum=0)
    tries = islice(_earlier_listings(corpus.files), _MOST_TRIES)
    if not (files := next((one for one in tries if _fingerprint(one) == state["files"]), None)):
        raise SpecError(
            "The files have changed since the state was saved: in number, order, name, size or "
            "content. The state is from an earlier release, and cannot tell which file. Resume "
            "once with the same files, and add new ones after that. Or start the epoch again."
        )
    if state.get("vocabularies", "") != _digest_of_vocabularies(corpus):
        raise SpecError(
            "A vocabulary has changed since an earlier release saved the state. Resume once with "
            "the old one, and it can be extended after that. (`--extend` only adds lines, so cut "
            "those off a copy.) Or start the epoch again."
        )
    if not step:
        return Schedule(corpus, settings, corpus.files)
    read = corpus.subset(files, seek_points_for(len(files)) if settings.shuffle else None)
    each, dropped = step * size, 0
    if hosts == 1 and not settings.shuffle:
        file = whole_number("file_index", state["file_index"], minimum=0, maximum=len(files) - 1)
        read.entry_points.add(EntryPoint(row, file))
        rows = each = read.rows_up_to(each)
    else:
        dropped = read.count_all() % (hosts * size) * (state["remainder"] == "drop")
        rows = read.count_all() - dropped
    layout = PartLayout(hosts, window, dropped) if window else PartLayout(1, 0, 0)
    begun = Period(
        [Part(read, settings, layout.before_version_4(read, settings))],
        extended([], RowsTaken(hosts, rows, each)),
    )
    old = set(map(id, files))
    joined = [file for file in corpus.files if id(file) not in old]
    return Schedule(corpus, settings, joined, [begun], first_step=step)


def _earlier_listings(files: Sequence[File]) -> Iterator[list[File]]:
    """Yields the files, and then fewer and fewer of them, as a log that grows had them before."""
    yield list(files)
    by_age = sorted(files, key=lambda file: natural_key(file.path))
    folders = [file.path.rpartition("/")[0] for file in by_age]
    for count in range(len(files) - 1, 0, -1):
        if folders[count - 1] != folders[count] or folders[0] == folders[-1]:
            older = set(map(id, by_age[:count]))
            yield [file for file in files if id(file) in older]


def _fingerprint(files: Sequence[File]) -> str:
    """Digests the files' names, sizes and up to 8 MiB of their content, evenly spread."""
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{file.path.rpartition('/')[2]}\0{file.size}\0".encode())
    sampled = files[:: -(-len(files) // _SAMPLES)]
    for file in sampled:
        count = min(_SAMPLES // len(sampled), -(-file.size // SAMPLE_BYTES))
        last = max(file.size - SAMPLE_BYTES, 0)
        for number in range(count):
            digest.update(file.sample(SAMPLE_BYTES, last * number // max(count - 1, 1)))
    return digest.hexdigest()[:32]


def _digest_of_vocabularies(corpus: Corpus) -> str:
    tables = {one.spec.table for one in sources_of(corpus.given_config) if one.vocabulary}
    digests = "".join(sorted(f"{one.name}\0{one.vocabulary_digest}" for one in tables))
    return digests and hashlib.sha256(digests.encode()).hexdigest()[:32]
