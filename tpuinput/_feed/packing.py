"""Makes one step's batch from its rows. All that a feed packs, it packs here."""

import reprlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import ArrayLike

from tpuinput._batch.id_batch import Array
from tpuinput._batch.ids import read_mask
from tpuinput._config.model import Config, dense_widths
from tpuinput._pack import _kernel
from tpuinput._pack.engine import Draft
from tpuinput._pack.minibatches import Agree
from tpuinput._pack.pack import engine_of
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import BatchError, SpecError, within

if TYPE_CHECKING:  # Arrow comes with these modules, and `import tpuinput` must not load it.
    from tpuinput._order.steps.segments import Step
    from tpuinput._parse.rows import Rows

_TASK_BYTES, _MOST_STEPS = 2**26, 8
TraceSpan = Callable[[str], AbstractContextManager[object]]
Where = Callable[[dict[str, Any]], ArrayLike]


class Prepared(NamedTuple):
    batch: dict[str, Any]
    rows: int
    errors: list[BatchError]  # Of the rows that were skipped, which `rows` leaves out.
    draft: Draft | None = None  # Set if the batch still lacks its buffers.


class Packer:
    """Threads may share one."""

    def __init__(self, plan: Plan, agree: Agree | None, where: Where | None) -> None:
        if where is not None and not callable(where):
            raise SpecError(f"where must be a function of a batch, not {reprlib.repr(where)}.")
        self.span: TraceSpan = nullcontext
        self._where = where
        self._size = plan.per_host_batch_size
        self._engine = engine_of(plan) if plan.topology.sparsecores_per_core else None
        self._agree = agree if plan.on_overflow == "split" else None
        if self._engine:
            self._engine.check_agree(agree)

    @property
    def packs(self) -> bool:
        """Whether the ids go to the kernel, which refuses bad ones itself."""
        return self._engine is not None

    def steps_in_a_task(self, config: Config) -> int:
        """Small steps share a task, since Python is much faster while the CPU has it cached."""
        if self._engine is None or self._where:  # A retry would show `where` a batch twice.
            return 1
        size = self._engine.buffer_bytes + 4 * self._size * sum(dense_widths(config))
        return min(2 ** (max(_TASK_BYTES // size, 1).bit_length() - 1), _MOST_STEPS)

    def reserve(self, steps: int) -> object:
        """While the result is held, the memory of so many steps is kept for reuse."""
        return self._engine and _kernel.Reservation(min(steps * self._engine.buffer_bytes, 2**50))

    def prepare(self, steps: Sequence["Step"]) -> list[Prepared]:
        """Does all that needs no other host, on this one thread."""
        with self.span("tpuinput.gather"):
            taken = [step.rows(copy=bool(self._where)) for step in steps]
            gathered = list(map(self._gathered, steps, taken))
        if self._engine is None:
            return [prepared for prepared, _ in gathered]
        try:
            with self.span("tpuinput.pack"):  # Padding and bad rows are empty already.
                masks = (one.batch["mask"] if self._where else None for one, _ in gathered)
                ids = (rows.lazy_ids for _, rows in gathered)
                drafts = self._engine.begin(list(zip(ids, masks, strict=True)), 1)
        except BatchError:
            for step in steps:
                step.check()
            raise
        begun = (Prepared(*one[:3], x) for (one, _), x in zip(gathered, drafts, strict=True))
        return list(begun) if self._agree else [self.finish(one, num_threads=1) for one in begun]

    def _gathered(self, step: "Step", rows: "Rows") -> tuple[Prepared, "Rows"]:
        errors, config = rows.errors(), step.config
        count = len(rows) - len(errors)
        if self._engine is None:
            batch = rows.batch(config, self._size)
            mask = batch["mask"] = self._chosen(batch)
            if self._where and "lengths" in batch:
                batch["lengths"] = {path: one * mask for path, one in batch["lengths"].items()}
        else:
            rows, mask = rows.padded(self._size)
            batch = {**rows.numbers_by_key(config), "mask": mask}
            if self._where:
                batch["mask"] = self._chosen(rows.batch(config, self._size) | batch)
        return Prepared(batch, count, errors), rows

    def finish(self, prepared: Prepared, num_threads: int) -> Prepared:
        """All-reduces the minibatch split, so all hosts must call it in step order."""
        if self._engine is None or prepared.draft is None:
            return prepared
        packed = self._engine.finish(prepared.draft, self._agree, num_threads)
        batch = {"packed": packed, **prepared.batch}
        if packed.lengths:
            batch["lengths"] = dict(packed.lengths)
        return Prepared(batch, prepared.rows, prepared.errors)

    def _chosen(self, batch: dict[str, Any]) -> Array:
        mask: Array = batch["mask"]
        if self._where is None:
            return mask
        chosen = self._where(batch)
        with within("The result of where"):
            return mask & read_mask(chosen, self._size)
