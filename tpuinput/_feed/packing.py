"""Makes one step's batch from its rows. All that a feed packs, it packs here."""

import reprlib
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import ArrayLike

from tpuinput._batch.id_batch import Array
from tpuinput._batch.ids import read_mask
from tpuinput._pack.engine import Draft
from tpuinput._pack.minibatches import Agree
from tpuinput._pack.pack import engine_of
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import BatchError, SpecError, within

if TYPE_CHECKING:  # Arrow comes with this module, and `import tpuinput` must not load it.
    from tpuinput._order.steps import Step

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

    def prepare(self, step: "Step") -> Prepared:
        """Does all that needs no other host, on this one thread."""
        with self.span("tpuinput.gather"):
            errors = (rows := step.rows()).errors()
            if self._engine is None:
                batch = rows.batch(step.config, self._size)
                batch["mask"] = self._chosen(batch)
                return Prepared(batch, step.size - len(errors), errors)
            rows, real = rows.padded(self._size)
            batch, mask = {**rows.numbers_by_key(step.config), "mask": real}, None
            if self._where:
                batch["mask"] = mask = self._chosen(rows.batch(step.config, self._size) | batch)
        try:
            with self.span("tpuinput.pack"):  # Padding and bad rows are empty already.
                draft = self._engine.begin(rows.lazy_ids, mask, 1)
        except BatchError:
            step.check()
            raise
        prepared = Prepared(batch, step.size - len(errors), errors, draft)
        return prepared if self._agree else self.finish(prepared, num_threads=1)

    def finish(self, prepared: Prepared, num_threads: int) -> Prepared:
        """All-reduces the minibatch split, so all hosts must call it in step order."""
        if self._engine is None or prepared.draft is None:
            return prepared
        packed = self._engine.finish(prepared.draft, self._agree, num_threads)
        return prepared._replace(batch={"packed": packed, **prepared.batch}, draft=None)

    def _chosen(self, batch: dict[str, Any]) -> Array:
        mask: Array = batch["mask"]
        if self._where is None:
            return mask
        chosen = self._where(batch)
        with within("The result of where"):
            return mask & read_mask(chosen, self._size)
