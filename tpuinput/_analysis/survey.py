"""One pass over the files that checks, counts and measures every row."""

import dataclasses
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from tpuinput._analysis import unknown
from tpuinput._analysis.advice import advise, worth_replicating
from tpuinput._analysis.derived.matches import JoinTally
from tpuinput._analysis.derived.sample import sampled_joins, value_advice
from tpuinput._analysis.packing_tally import PackingTally
from tpuinput._analysis.pools import as_rows, joined
from tpuinput._analysis.runners.pieces import Piece, count_rows, pieces_at, pieces_of
from tpuinput._analysis.runners.runner import Runner
from tpuinput._analysis.scale import largest_magnitudes, scale_advice
from tpuinput._analysis.tallies import FeatureTally
from tpuinput._analysis.words import in_natural_order
from tpuinput._batch.id_batch import IdBatch
from tpuinput._config.model import (
    Config,
    dense_widths,
    histories_of,
    is_raw_log,
    sources_of,
    vocabularies_of,
)
from tpuinput._order.corpus import Corpus
from tpuinput._order.epoch import MAX_BATCH_SIZE
from tpuinput._order.workers import map_ahead, thread_pool
from tpuinput._pack.fit import check_headroom
from tpuinput._pack.results import Stats
from tpuinput._parse.bad_rows import BadRows
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.features import rows_of
from tpuinput._parse.histories.cutting import cut_histories
from tpuinput._parse.histories.store_files import PreparedRows
from tpuinput._parse.joins.joined import chunk_of
from tpuinput._parse.plain.parser import plain_rows
from tpuinput._parse.rows import Rows
from tpuinput._plan.limits import ORDERS, Coverage, Limits
from tpuinput._plan.plan import Plan, view_of
from tpuinput._sources.blocks import Block
from tpuinput._sources.unreadable import SKIP_ADVICE
from tpuinput._spec.checks import round_up, whole_number
from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import num_sparsecores

_MOST_STEPS = 10**12
_PLACES = 64  # That a sample is taken from, if it has a batch for each.
_PLACES_IN_A_LOG = 256  # With histories each shard has other users, so few should be missed.
_FEWEST_PLACES = 8
_IDS_AT_ONCE = 2**22  # Of histories that are cut together, unless one batch has more.
_IDS_IN_A_MINUTE = 2**31  # About. Histories have far more ids than their log has.
_BATCHES_IN_A_PIECE = 16  # At least.
_Progress = Callable[[int], None]  # It gets the number of rows read so far.


class Survey(NamedTuple):
    results: dict[str, Any]  # Plain data.
    plan: Plan  # With the limits, if there is `packing`.
    packing: PackingTally | None  # None with no SparseCores, or with a problem.


class _Tallies:
    """What some consecutive rows hold. It pickles."""

    def __init__(self, config: Config, plan: Plan, packing: PackingTally | None) -> None:
        self.bad = BadRows(config.data, quiet=True)
        self.rows, self.packing, self._batch_size = 0, packing, plan.per_host_batch_size
        self.largest_dense = np.zeros(sum(dense_widths(config)), np.float32)  # By magnitude.
        narrowed = {feature.path: feature.spec for feature in view_of(plan).replicated}
        shards, raw = num_sparsecores(plan.topology), (config.prepared_from or config).sources
        self.joins = JoinTally(config)
        self.features: dict[str, FeatureTally] = {}
        for one in sources_of(config):
            source = dataclasses.replace(one, spec=narrowed.get(one.path, one.spec))
            self.features[one.path] = FeatureTally(source, shards, raw[one.path].vocabulary)

    def add(
        self,
        chunks: Iterable[tuple[Chunk | None, Rows]],
        count_all: Callable[[], int],
        show_progress: _Progress,
    ) -> Self:
        """`count_all` gives the rows that `max_bad_rows` is a share of."""

        def clean_rows() -> Iterator[Rows]:
            for chunk, rows in chunks:
                self.rows += len(rows)
                self.bad.add(rows.errors())
                self.bad.check(self.bad.count, count_all, at_least=self.rows)
                good = rows.good()
                pairs = zip(self.features.values(), good.ids, strict=True)
                ids = [tally.add(chunk, raw) for tally, raw in pairs]
                if chunk:
                    self.joins.add(chunk, ~rows.skipped[chunk.loaded])
                if any(tally.examples for tally in self.features.values()):
                    self.packing = None  # This run will give no limits, but counting continues.
                dense = largest_magnitudes(rows.numbers)[: len(self.largest_dense)]
                self.largest_dense = np.maximum(self.largest_dense, dense)
                show_progress(self.rows)
                if self.packing:  # In a run, a skipped row keeps its place in its batch.
                    places = np.flatnonzero(~rows.skipped)
                    yield as_rows(ids).among(places, rows.bad)

        for batch in _batches(clean_rows(), self._batch_size):
            if self.packing:
                self.packing.add(batch)
        return self

    def merge(self, later: Self) -> Self:
        self.rows += later.rows
        self.bad.merge(later.bad)
        self.largest_dense = np.maximum(self.largest_dense, later.largest_dense)
        for path, tally in self.features.items():
            tally.merge(later.features[path])
        self.joins.merge(later.joins)
        if self.packing and later.packing:
            self.packing.merge(later.packing)
        else:
            self.packing = None
        return self


def _batches(parts: Iterable[Rows], size: int) -> Iterator[list[IdBatch]]:
    """Yields the ids of `size` rows at a time. It copies only across a border."""
    held: list[list[IdBatch]] = []
    room = size
    for part in parts:
        at = 0
        while at < len(part):
            held.append((view := part.view(at, at + room)).ids)
            at, room = at + room, room - len(view)
            if not room:
                yield joined(held)
                held, room = [], size
    if held:
        yield joined(held)


def _parsed(config: Config, block: Block) -> tuple[Chunk, Rows]:
    """Bad ids are left for the tallies to count, unless their rows are skipped."""
    chunk, strict = chunk_of(config, block), config.data.skips_bad_rows
    rows = plain_rows(config, block, check_ids=strict)
    return chunk, rows_of(chunk, strict=strict) if rows is None else rows


def _most_ids(config: Config) -> int:
    """Returns about the ids of a row whose histories are full."""
    lengths = {one.name: one.length for one in histories_of(config)}
    ids = {path: lengths.get(one.history or "", 1) for path, one in config.sources.items()}
    crosses = (one.cross for one in sources_of(config) if one.crosses_history)
    return sum(ids.values()) + sum(math.prod(map(ids.__getitem__, paths)) for paths in crosses)


def affordable_rows(config: Config, plan: Plan) -> int:
    """Returns a sample that can be measured in about a minute, however long the histories are."""
    return max(_IDS_IN_A_MINUTE // _most_ids(config), _PLACES * plan.per_host_batch_size)


def _cut(config: Config, plan: Plan, parts: Iterable[Rows]) -> Iterator[tuple[None, Rows]]:
    """Cuts the histories of a few batches at a time."""
    size = round_up(max(_IDS_AT_ONCE // _most_ids(config), 1), plan.per_host_batch_size)
    for rows in parts:
        for start in range(0, len(rows), size):
            yield None, cut_histories(config, rows.view(start, start + size), wide=False)


def _tally_piece(config: Config, plan: Plan, headroom: float, total: int, piece: Piece) -> _Tallies:
    packs = plan.topology.sparsecores_per_core
    packing = PackingTally(plan, headroom, seed=piece.first_row) if packs else None
    chunks: Iterable[tuple[Chunk | None, Rows]] = map(
        partial(_parsed, config), piece.blocks(config)
    )
    if histories_of(config):
        chunks = _cut(config, plan, map(PreparedRows(config).parse, piece.blocks(config)))
    return _Tallies(config, plan, packing).add(chunks, lambda: total, lambda rows: None)


def check_steps(steps: int) -> int:
    return whole_number("steps", steps, maximum=_MOST_STEPS)


def survey(
    corpus: Corpus,
    plan: Plan,
    *,
    steps: int,
    headroom: float,
    sample: int | None,
    runner: Runner | None = None,
    show_progress: _Progress = lambda rows: None,
) -> Survey:
    """Reads to the end even past bad ids, and lists them as "problems"."""
    size = whole_number("A host's batch", plan.per_host_batch_size, maximum=MAX_BATCH_SIZE)
    steps = check_steps(steps)
    sample = None if sample is None else whole_number("sample", sample, maximum=sys.maxsize)
    check_headroom(headroom)
    config, packs = corpus.config, plan.topology.sparsecores_per_core

    places = _PLACES_IN_A_LOG if histories_of(config) else _PLACES
    if runner and is_raw_log(config):
        raise SpecError(
            "A runner's workers cannot cut histories from a raw log. Run `tpuinput prepare` on it "
            "with that runner, which fits limits too, or leave the runner out."
        )

    def count_all() -> int:
        return min(corpus.count_all(), sample or sys.maxsize)

    threads = max(corpus.num_threads // 2, 1)  # The parsers need the other CPUs.
    with thread_pool(threads) as pool, thread_pool(corpus.num_threads) as parsers:
        if runner is None:
            spans, depth = _runs(corpus, sample, size, places), corpus.num_threads + 1
            blocks = (one for run in spans for one in corpus.blocks(*run))
            chunks: Iterable[tuple[Chunk | None, Rows]]
            if histories_of(config):
                chunks = _cut(config, plan, map_ahead(parsers, corpus.parse, blocks, 2))
            else:
                chunks = map_ahead(parsers, partial(_parsed, config), blocks, depth)
            packing = (
                PackingTally(plan, headroom, threads=threads, each=pool.map) if packs else None
            )
            found = _Tallies(config, plan, packing).add(chunks, count_all, show_progress)
        else:
            total = count_rows(corpus, runner)
            if sample is None or sample >= total:
                pieces = pieces_of(corpus, _BATCHES_IN_A_PIECE * size)
            else:  # A sample is small, and its runs may be shorter than a batch.
                runs = pieces_at(corpus, _runs(corpus, sample, size, places))
                pieces = [Piece(0, [span for run in runs for span in run.spans])]
            with runner.shared(config) as shared:
                work = partial(_tally_piece, shared, plan, headroom, count_all())
                found = reduce(_Tallies.merge, runner.map(work, pieces))
        rows, features, packing = found.rows, found.features, found.packing
        if not rows:
            raise corpus.empty()
        (bad := BadRows(config.data)).merge(found.bad)
        bad.check_all(rows)
        features = in_natural_order(features)
        problems = [problem for tally in features.values() for problem in tally.problems()]
        problems[-1:] = [f"{last} {SKIP_ADVICE}" for last in problems[-1:]]
        problems += _misfit_vocabularies(config, features)
        if packing := None if problems else packing:
            packing.finish(steps)

    joins = sampled_joins(corpus) if histories_of(config) else found.joins
    result: dict[str, Any] = {
        "rows": rows,
        "total_rows": corpus.count_all() if sample else rows,
        **bad.results(),
        "files": len(corpus.files),
        "global_batch_size": plan.global_batch_size,
        "per_host_batch_size": plan.per_host_batch_size,
        "steps": steps,
        "headroom": headroom,
        "packed_batches": packing.batches if packing else 0,
        "features": {path: tally.result() for path, tally in features.items()},
        "joins": joins.results(),
        "limits": {},
        "stacks": {},
        "held_out": packing and packing.held_out(),
        "problems": problems,
        "replicate": None,
    }
    if packing:
        plan = packing.fitted_plan(Coverage(ORDERS, steps, rows, result["total_rows"]))
        result |= _stack_results(plan, packing)
        result["replicate"] = worth_replicating(config, plan, features)
    too_large = scale_advice(config, dense_widths(config), found.largest_dense)
    result["advice"] = too_large + joins.advice() + value_advice(corpus)
    result["advice"] += advise(config, plan, result)
    return Survey(result, plan, packing)


def _misfit_vocabularies(config: Config, features: dict[str, FeatureTally]) -> Iterator[str]:
    """Uses the config's vocabularies, since those of a tally may be copies on a cluster."""
    raw = config.prepared_from or config
    for table, vocabulary in vocabularies_of(raw).items():
        users = [one for one in features.values() if one.vocabulary and one.table == table]
        uses = sum((one.counts for one in users), Counter[str]())
        if uses["unknown"] and not uses["known"]:
            yield unknown.all_unknown(table, vocabulary, [x for one in users for x in one.words])
        elif uses["known"] and not uses["line 1"]:
            yield from unknown.unused_first_token(table, vocabulary)


def _runs(
    corpus: Corpus, sample: int | None, batch_size: int, most_places: int
) -> list[tuple[int, int]]:
    """Returns the runs of rows to read. A sample's are spread evenly, from first row to last."""
    if sample is None or sample >= (total := corpus.count_all()):
        return [(0, sys.maxsize)]
    places = min(max(sample // batch_size, _FEWEST_PLACES), most_places, sample)
    ends = [sample * place // places for place in range(places + 1)]
    skipped = ((total - sample) * place // max(places - 1, 1) for place in range(places))
    return [(a + gap, b + gap) for (a, b), gap in zip(pairwise(ends), skipped, strict=True)]


def _stack_results(plan: Plan, packing: PackingTally) -> dict[str, Any]:
    def needs(stats: Stats) -> dict[str, int]:
        return {field.name: getattr(stats, field.name) for field in dataclasses.fields(Limits)}

    stacks = {}
    for (name, seen), loads in zip(packing.needs.items(), packing.loads, strict=True):
        entries = int(loads.sum())
        room = (plan.limits[name].buffer_size_per_core or 0) * plan.topology.cores_per_host
        stacks[name] = {
            "entries": entries,
            **needs(seen),
            "file_order": needs(packing.in_order[name]),
            "shuffled": needs(packing.shuffled[name]),
            "buffer_fill": entries / (room * packing.batches),
            "skew": float(loads.max() / loads.mean()) if entries else None,
        }
    limits = {name: dataclasses.asdict(one) for name, one in plan.limits.items()}
    return {"limits": in_natural_order(limits), "stacks": in_natural_order(stacks)}
