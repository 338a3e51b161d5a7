"""Packs one host's `IdBatch`es for a set of stacks, and applies the overflow mode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tpuinput._batch.id_batch import Array, IdBatch
from tpuinput._batch.ids import read_mask
from tpuinput._batch.lengths import SequenceFeature, lengths_by_path
from tpuinput._pack.kernel_caller import Counts, KernelCaller, KernelInput, Outcome
from tpuinput._pack.machine import MAX_THREADS
from tpuinput._pack.minibatches import Agree, all_reduce_failure, all_reduce_split
from tpuinput._pack.replicated import dense_ids
from tpuinput._pack.results import Packed, Stats
from tpuinput._pack.setups import setup_of
from tpuinput._plan.limits import ALIGNMENT, Limits
from tpuinput._plan.stack import Replicated, Stack
from tpuinput._spec import rules
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import CapacityError, SpecError
from tpuinput._spec.rules import OUR_TERMS, Terms
from tpuinput._spec.topology import Topology, num_sparsecores

LAZY_TAIL_BYTES = 64 * 2**20


class Draft(NamedTuple):
    """A step packed as one minibatch."""

    given: KernelInput
    outcome: Outcome
    replicated: dict[str, tuple[Array, Array]]
    replicated_stats: dict[str, Stats]
    lengths: dict[str, Array]


@dataclass(eq=False)
class Engine:
    """Everything about packing that stays the same from step to step. Threads may share one.

    Attributes:
        topology: It must have a power of two of SparseCores.
        stacks: Their members' `index`es are their places in a batch.
        limits: Those of every stack, or None to measure batches and give no buffers.
        layout: `"sliced"` or `"contiguous"`.
        drop: Whether to drop what does not fit. With `split`, only what no split can fit.
        split: Whether to make minibatches.
        lazy_tail_bytes: Buffers this much larger than a batch could need are not filled to their
            ends. Their tails are zeros, in pages that cost nothing until they are read.
        replicated: The batch's other features.
        sequences: The features whose lengths `pack` and `finish` give. `pack_plain` gives none.
        terms: The caller's names for the settings that errors advise.
    """

    topology: Topology
    stacks: Sequence[Stack]
    limits: Mapping[str, Limits] | None
    _: KW_ONLY
    layout: str = "sliced"
    drop: bool = False
    split: bool = False
    lazy_tail_bytes: int = LAZY_TAIL_BYTES
    replicated: Sequence[Replicated] = ()
    sequences: Sequence[SequenceFeature] = ()
    terms: Terms = OUR_TERMS

    def __post_init__(self) -> None:
        setup, sizes = setup_of(
            self.topology, self.stacks, self.limits, self.layout, self.drop, self.terms
        )
        self._caller = KernelCaller(self.stacks, setup, sizes, self.terms)
        is_filled = self.limits is not None and self.buffer_bytes <= self.lazy_tail_bytes
        # A short cut for the usual step. Where it gives None, `pack` does the work or raises.
        is_plain = is_filled and not self.split and not self.replicated
        self.pack_plain = self._caller.pack_plain if is_plain else None

    def pack(
        self,
        batches: Sequence[IdBatch] | Callable[[], Sequence[IdBatch]],
        mask: ArrayLike | None = None,
        *,
        agree: Agree | None = None,
        num_threads: int | None = None,
        with_loads: bool = False,
    ) -> Packed:
        """Packs one step.

        Args:
            batches: Each member's ids from `read_feature`, by `index`. Or a function that reads
                them, so that the other hosts are told if it raises.
            mask: False for the rows to leave out.
            agree: The maximum over hosts. It is called once, and again if the step is split.
            num_threads: The most threads to use, or None for one a CPU.
            with_loads: Whether `loads_of` will be asked for the result's loads.
        """
        self.check_agree(agree)
        try:
            ids = batches() if callable(batches) else batches
            (draft,) = self.begin([(ids, mask)], num_threads, with_loads=with_loads)
        except Exception as error:
            all_reduce_failure(agree if self.split else None, error)
            raise
        return self.finish(draft, agree)

    @property
    def buffer_bytes(self) -> int:
        """The bytes of one step's buffers."""
        return 4 * self._caller.words

    def check_agree(self, agree: Agree | None) -> None:
        if self.split and agree is None and self.topology.num_hosts > 1:
            raise SpecError(
                f'on_overflow="split" on {self.topology.num_hosts} hosts needs agree=, because '
                "all hosts must make the same minibatches. Pass tpuinput.tf.agree(strategy) or "
                "tpuinput.jax.agree."
            )

    def begin(
        self,
        steps: Sequence[tuple[Sequence[IdBatch], ArrayLike | None]],
        num_threads: int | None,
        *,
        with_loads: bool = False,
    ) -> list[Draft]:
        """Does the part of `pack` that needs no other host, which is all unless it must split.

        It takes the ids and the mask of several steps, and releases the GIL once for all.
        """
        caller, inputs, drafts = self._caller, [], []
        rows = caller.members[0].per_host_batch_size
        if num_threads is not None:
            num_threads = whole_number("num_threads", num_threads, maximum=MAX_THREADS)
        for ids, mask in steps:
            arrays, fill = caller.inputs(ids), not self._is_mostly_tail(ids)
            mask = None if mask is None else np.ascontiguousarray(read_mask(mask, rows))
            block = None if self.limits is None else caller.allocate(not fill)
            inputs.append(KernelInput(ids, arrays, mask, num_threads or 0, block, fill))
        outcomes = caller.run(inputs, with_loads=with_loads, find_max_ends=self.split)
        for given, outcome in zip(inputs, outcomes, strict=True):
            if not outcome.fits and given.block is not None and not self.drop:
                self._check_fit(outcome.counts, 1)
            drafts.append(draft := Draft(given, outcome, {}, {}, {}))
            if self.replicated:
                dense = dense_ids(self.replicated, given.batches, given.mask, rows)
                drafts[-1] = Draft(given, outcome, *dense, draft.lengths)
            if self.sequences:
                draft.lengths.update(lengths_by_path(self.sequences, given.batches, given.mask))
        return drafts

    def finish(self, draft: Draft, agree: Agree | None, num_threads: int | None = None) -> Packed:
        """Does the rest of `pack`. All hosts must finish their steps in the same order."""
        caller, (given, whole, dense, drops, lengths) = self._caller, draft
        counts, cuts = whole.counts, all_reduce_split(agree, whole.max_ends) if self.split else 0
        if cuts:
            try:
                ids, inputs, mask, threads, block, fill = given
                block = block if fill else caller.allocate(True)
                given = KernelInput(ids, inputs, mask, num_threads or threads, block, fill)
                counts = caller.run([given], cuts=cuts)[0].counts
                if not self.drop:
                    self._check_fit(counts, cuts.bit_count() + 1)
            except Exception as error:
                all_reduce_failure(agree, error)
                raise
            all_reduce_split(agree)
        buffers = {} if given.block is None else caller.buffers(given.block)
        stats = caller.stats(whole.counts, counts)
        stats |= drops
        minibatches = cuts.bit_count() + 1
        return Packed(buffers, stats, minibatches, whole.loads, caller.stacks, dense, lengths)

    def _is_mostly_tail(self, batches: Sequence[IdBatch]) -> bool:
        surplus = self.buffer_bytes - self.lazy_tail_bytes
        if surplus <= 0:
            return False
        topology = self.topology
        partitions = num_sparsecores(topology) * topology.sparsecores_per_core
        partitions *= topology.cores_per_host
        sizes = [len(batches[member.index].values) for member in self._caller.members]
        if surplus <= 4 * 12 * sum(sizes):
            return False
        entries = sum(size + (ALIGNMENT - 1) * min(size, partitions) for size in sizes)
        # A fresh page costs about four times as much as filling one that is reused.
        return surplus > 4 * (12 * entries + 4 * partitions * len(self.stacks))

    def _check_fit(self, counts: Array, num_minibatches: int) -> None:
        found = (
            self._problem(name, Counts(*of_stack), num_minibatches)
            for name, of_stack in zip(self._caller.names, counts.tolist(), strict=True)
        )
        problems = list(filter(None, found))
        if not problems:
            return
        more = f" {len(problems) - 3} more stacks overflow." if len(problems) > 3 else ""
        remedy = rules.how_to_make_room(self.split, self.terms)
        raise CapacityError(f"{' '.join(problems[:3])}{more} {remedy}")

    def _problem(self, name: str, counts: Counts, num_minibatches: int) -> str | None:
        assert self.limits is not None
        limits = self.limits[name]
        ids, unique = counts.max_ids, counts.max_unique_ids
        if self.split and num_minibatches == 1:
            ids, unique = counts.bucket_ids, counts.bucket_unique_ids
        needs = [
            rules.passes_limit(key, needed, getattr(limits, key))
            for key, needed in (
                ("max_ids_per_partition", ids),
                ("max_unique_ids_per_partition", unique),
            )
            if needed > getattr(limits, key)
        ]
        # A default buffer grows with the other limits, so it is not named beside them.
        if counts.over_buffer and (limits.buffer_size_per_core or not (needs or self.split)):
            size = self._caller.sizes[name]
            needed = counts.max_padded_total * self.topology.sparsecores_per_core
            needs.append(rules.passes_limit(self.terms.buffer_size, needed, size))
        when = f" in {num_minibatches} minibatches" if num_minibatches > 1 else ""
        return rules.overflows(name, " and ".join(needs) + when) if needs else None
