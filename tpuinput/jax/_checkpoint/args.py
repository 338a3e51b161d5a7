"""`Save` and `Restore`, and the handler that Orbax calls for them."""

import asyncio
import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore as ts
from etils import epath
from jax.experimental import multihost_utils

from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput.jax._checkpoint.arrays import damaged, name_of, store_at
from tpuinput.jax._checkpoint.leaves import leaves_of
from tpuinput.jax._checkpoint.manifest import CheckpointManifest
from tpuinput.jax._checkpoint.matching import sources_of
from tpuinput.jax._checkpoint.restoring import TreeReader, check_has_devices
from tpuinput.jax._checkpoint.saving import TreeWriter, check_has_values

_DAMAGED, _FAILED = 1, 2


class TablesHandler(ocp.AsyncCheckpointHandler):  # type: ignore[misc]
    """Orbax gives it a temporary folder, which becomes the checkpoint once all have written."""

    @classmethod
    def typestr(cls) -> str:
        return "tpuinput.jax"  # Checkpoints record it, so it names no private module.

    async def async_save(self, directory: epath.Path, args: "Save") -> list[ocp.Future]:
        writer = _writer_of(args, args.background)
        # It waits for the folder, which Orbax makes in the background.
        written = ocp.future.CommitFutureAwaitingContractedSignals(
            asyncio.to_thread(writer.write, str(directory))
        )
        if args.background:
            return [written]
        await asyncio.to_thread(written.result)
        return []

    def save(self, directory: epath.Path, args: "Save") -> None:
        _writer_of(args, copy=False).write(str(directory))

    def restore(self, directory: epath.Path, args: "Restore") -> Any:
        leaves, store = leaves_of(args.tree, args.plan, args.tables), store_at(str(directory))
        try:
            manifest = CheckpointManifest.read(store)
            sources = sources_of(leaves, manifest, args.renamed or {}, args.partial_restore)
            values = TreeReader(store, leaves, args.donate).read(sources)
        except Exception as error:
            _share_outcome(store, error)
            raise
        _share_outcome(store, None)
        return jax.tree.unflatten(jax.tree.structure(args.tree), values)


def _writer_of(args: "Save", copy: bool) -> TreeWriter:
    leaves = leaves_of(args.tree, args.plan, args.tables)
    return TreeWriter(leaves, args.plan.topology.sparsecores_per_core, copy)


def _share_outcome(store: ts.KvStore, error: Exception | None) -> None:
    """Raises if another process had a worse error. Each host sees only its own reads."""
    if jax.process_count() == 1:
        return
    outcome = 0 if error is None else _DAMAGED if isinstance(error, BatchError) else _FAILED
    outcomes = multihost_utils.process_allgather(np.int32(outcome))
    if outcomes.max() > outcome:
        reason = (
            f"process {outcomes.argmax()} cannot restore its rows. Its own error gives the cause."
        )
        if outcomes.max() == _DAMAGED:
            raise damaged(store, reason)
        raise OSError(f"{name_of(store)}: {reason}")


@ocp.args.register_with_handler(TablesHandler, for_save=True)
@dataclasses.dataclass(eq=False)
class Save(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """An Orbax argument that saves a tree, and stores the rows of the plan's tables by id.

    The order of a stack's rows depends on the slice and the stacking. Orbax's `StandardSave` does
    not record that order, so on another slice its checkpoints give ids the wrong vectors. `Restore`
    reads what `Save` wrote on any slice.

    `Save` works with a `CheckpointManager`, a `Checkpointer` or an `AsyncCheckpointer`, alone or
    inside `ocp.args.Composite`. For a checkpointer of this one item, the handler is
    `ocp.args.get_registered_handler_cls(Save)()`. All processes must make the same calls, and each
    writes only its own rows. For a manager at `gs://`, Orbax needs gcsfs or TensorFlow installed.

    A leaf's path is its keys joined by `/`, such as `embed/items/table`. These rules decide which
    leaves are tables:

    - A leaf in `{stack name: EmbeddingVariables}`, as jax-tpu-embedding and its layers create them,
      is that stack or one of its optimizer slots.
    - So is a leaf that has the stack's shape, under a key with the stack's name. A row-wise slot is
      `[rows]` or `[rows, 1]`. If such a leaf is named like a dense layer's, it is an error.
    - A leaf under the name of a table that is in no stack, with one row for each id in order, is
      that table or one of its slots. This covers `replicate_below` and plans without SparseCores.
    - A leaf elsewhere that has a stack's shape is an error, with two exceptions that are dense. One
      is a leaf named `kernel`, `bias`, `scale`, `mean`, `var`, `w` or `b`. The other is a leaf that
      is not split over the cores while the stack is.
    - Any other leaf is dense, and is restored by its path with the same shape. That includes a
      replicated table under another name: name it in `tables` if it may later grow or join a stack.

    The save copies one device's part of one array at a time, so it needs memory for at most one
    more array and some tens of megabytes of buffers. An interrupted save leaves no checkpoint.

    Attributes:
        tree: Any JAX tree, such as Linen's variables, `nnx.state(model)` or Optax's state. Its
            leaves are arrays, PRNG keys, numbers and strings.
        plan: The plan that the tree's tables were created for.
        tables: `{path: name}`, which overrides the rules above for a leaf or a subtree. The name is
            a stack's or an unstacked table's, or None for dense. For example,
            `{"embed/0": "items", "tower": None}`.
        background: Whether an asynchronous save copies this host's part of the whole tree, and
            writes the copy while training continues. By default it returns once the tree is
            written.

    Raises:
        SpecError: A stack is missing from the tree, or the rules cannot tell whether a leaf is a
            table. Or a stack is on devices of several slices or in another order than
            `jax.devices()`, or is not split over all the mesh's axes in their order.
        ShapeError: The tree was created for another plan.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np, orbax.checkpoint as ocp, tpuinput.jax
        >>> features = {"item": tpuinput.FeatureSpec(tpuinput.TableSpec("items", 1024, 8))}
        >>> plan = tpuinput.Plan(features, tpuinput.Topology(1, 4, 4), global_batch_size=64)
        >>> tree = {"items": np.ones((1024, 8), np.float32), "step": 100}
        >>> with ocp.CheckpointManager(Path("run").resolve()) as manager:
        ...     manager.save(100, args=tpuinput.jax.Save(tree, plan))
        True
    """

    tree: Any = dataclasses.field(repr=False)
    plan: Plan
    _: dataclasses.KW_ONLY
    tables: Mapping[str, str | None] | None = None
    background: bool = False

    def __post_init__(self) -> None:
        check_has_values(leaves_of(self.tree, self.plan, self.tables))


@ocp.args.register_with_handler(TablesHandler, for_restore=True)
@dataclasses.dataclass(eq=False)
class Restore(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """An Orbax argument that restores what `Save` wrote, so that each id keeps its vector.

    The plan may have another slice, TPU type, `stacking` or `replicate_below` than the one that
    saved, with or without SparseCores. `Save` gives the rules for which leaves are tables. Other
    changes have these results:

    - A table has more ids: the new ids keep the values in `tree`. In a `jax.ShapeDtypeStruct` they
      are 0, or 0.1 in a slot named `accumulator` or `sum_of_squares`.
    - A table has fewer ids or another `dim`, or a dense leaf has another shape: `ShapeError`.
    - The tree has a table, a slot or a leaf that the checkpoint lacks: `SpecError`.
    - The checkpoint has one that the tree lacks: `SpecError`, unless `partial_restore` is set.
    - A table moves into or out of a stack: its slots move with it. Optax's `sum_of_squares`, `mu`
      and `nu` match `accumulator`, `momentum` and `velocity`. If the names do not tell a table from
      its slots, that is a `SpecError`.
    - A leaf has another path: pass `renamed`.

    All processes must make the same calls. Each reads only its own rows, in chunks of about 1 KB or
    more, and all of a replicated table. It moves one device's part of one array at a time, so
    beyond the result it needs memory for about one array. With a `tree` of real arrays the devices
    hold both trees, unless you set `donate`.

    Every chunk has a CRC-32C. A damaged or missing file raises `BatchError` in every process, even
    if only one reads it. A bucket that refuses access or keeps failing raises `OSError`; the
    checkpoint may be intact, so do not fall back on an older one. A plain Orbax checkpoint raises
    `SpecError`, since it does not say which id each row belongs to.

    Attributes:
        tree: A tree like the saved one, in which `jax.ShapeDtypeStruct`s may stand for arrays. Each
            restored leaf has the type, sharding and layout of its leaf here.
        plan: The plan that this tree's tables were created for.
        tables: `{path: name}` for leaves or subtrees that the rules of `Save` cannot place. The
            name is a stack's or an unstacked table's, or None for dense.
        donate: Whether to delete each of the tree's arrays as its replacement is read. If the
            restore then fails, create the tree again.
        renamed: `{path in the tree: path in the checkpoint}` for leaves that moved. Write `*` in
            place of a stack's or a table's name.
        partial_restore: Whether the checkpoint may hold more than the tree, such as optimizer
            slots.

    Raises:
        SpecError: A stack is missing from the tree, the rules cannot tell whether a leaf is a
            table, or a stack is on devices that `Save` would refuse.
        ShapeError: The tree was created for another plan.

    Example:
        >>> from pathlib import Path
        >>> import numpy as np, orbax.checkpoint as ocp, tpuinput.jax
        >>> features = {"item": tpuinput.FeatureSpec(tpuinput.TableSpec("items", 1024, 8))}
        >>> plan = tpuinput.Plan(features, tpuinput.Topology(1, 4, 4), global_batch_size=64)
        >>> table = np.zeros((1024, 8), np.float32)
        >>> table[1024 // 16] = 7  # Id 1 is the first row of the second of 16 SparseCores.
        >>> one_cpu = tpuinput.Plan(features, tpuinput.Topology(1, 1), global_batch_size=64)
        >>> with ocp.CheckpointManager(Path("run").resolve()) as manager:
        ...     _ = manager.save(0, args=tpuinput.jax.Save({"items": table}, plan))
        ...     manager.wait_until_finished()
        ...     tree = manager.restore(0, args=tpuinput.jax.Restore({"items": table}, one_cpu))
        >>> tree["items"][:3, 0].tolist()  # Without SparseCores, the rows are in id order.
        [0.0, 7.0, 0.0]
    """

    tree: Any = dataclasses.field(repr=False)
    plan: Plan
    _: dataclasses.KW_ONLY
    tables: Mapping[str, str | None] | None = None
    donate: bool = False
    renamed: Mapping[str, str] | None = None
    partial_restore: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.renamed, Mapping | None):
            raise SpecError(f"renamed must be {{path: path}}, not {reprlib.repr(self.renamed)}.")
        check_has_devices(leaves_of(self.tree, self.plan, self.tables))
