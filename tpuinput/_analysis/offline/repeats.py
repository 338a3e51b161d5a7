"""Finds the rows that a vocabulary's counts include already, so that `extend` is safe to repeat."""

import posixpath
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tpuinput._analysis.offline.fingerprints import (
    EarlierFiles,
    Fingerprint,
    Relation,
    fingerprint_of,
)
from tpuinput._config.counts import CountedFile, StoredCounts, counts_to_extend
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._order.corpus import Corpus
from tpuinput._order.workers import thread_pool
from tpuinput._storage.places import Place


class Repeats(NamedTuple):
    before: (
        StoredCounts | None
    )  # The counts to add to. With None, the input's counts are all there is.
    rows: tuple[int, ...]  # For each input file, how many of its first rows `before` includes.
    files: dict[str, CountedFile]  # What the new counts include, by fingerprint.


def repeats_in(corpus: Corpus, vocabularies: Mapping[str, Vocabulary]) -> dict[str, Repeats]:
    """Compares the input files with those that each table's vocabulary has counted."""
    with thread_pool(corpus.files_at_once) as pool:
        inputs = list(pool.map(partial(fingerprint_of, corpus.given_config), corpus.files))
    return {table: _repeats(corpus, inputs, old) for table, old in vocabularies.items()}


def _repeats(corpus: Corpus, inputs: Sequence[Fingerprint], old: Vocabulary) -> Repeats:
    folder, rows = _folder_of(old), list(map(corpus.count, range(len(inputs))))

    def stored_path(path: str) -> str:
        return path and posixpath.relpath(posixpath.join("/", path), folder)

    given = {
        fingerprint.text(): CountedFile(stored_path(file.real_path), count)
        for file, fingerprint, count in zip(corpus.files, inputs, rows, strict=True)
        if count
    }
    if not old.digest or not (before := counts_to_extend(old)):
        return Repeats(None, (0,) * len(rows), given)
    counted = {Fingerprint.of_text(text): one for text, one in before.files.items()}
    earlier = EarlierFiles(
        {k: x.path and posixpath.normpath(f"{folder}/{x.path}") for k, x in counted.items()}
    )
    repeated, found, rewritten = [0] * len(rows), set(), set()
    with thread_pool(corpus.files_at_once) as pool:
        relatives = list(pool.map(earlier.relative_of, corpus.files, inputs))
    for number, relative in enumerate(relatives):
        if relative:
            relation, fingerprint = relative
            old_rows = counted[fingerprint].rows
            is_converted = relation is Relation.CONVERTED and old_rows == rows[number]
            if is_converted or relation in (Relation.SAME, Relation.GROWN):
                repeated[number] = min(old_rows, rows[number])
                found.add(fingerprint)
            else:  # It may be a corrected file, or a name such as today.csv that has new rows.
                rewritten.add(fingerprint)
    if before.lists_all_files and found and found | rewritten == counted.keys():
        # The input is the whole log. Counting it afresh also credits a value that gets its line
        # only in this run with its earlier uses.
        return Repeats(None, (0,) * len(rows), given)
    # A grown or converted file takes the place of its earlier version.
    kept = {key.text(): one for key, one in counted.items() if key not in found}
    return Repeats(before, tuple(repeated), kept | given)


def _folder_of(vocabulary: Vocabulary) -> str:
    """Paths are stored from this folder, so they stay true if it moves with the log."""
    place = Place.of(vocabulary.path)
    return posixpath.dirname(place.real if place.is_local else f"/{place.path}")
