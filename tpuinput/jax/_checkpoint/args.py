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
    """Raises if another process fared worse. A host sees only its own rows and its own requests."""
    if jax.process_count() == 1:
        return
    outcome = 0 if error is None else _DAMAGED if isinstance(error, BatchError) else _FAILED
    outcomes = multihost_utils.process_allgather(np.int32(outcome))
    if outcomes.max() > outcome:
        reason = f"process {outcomes.argmax()} cannot restore its rows, and says why."
        if outcomes.max() == _DAMAGED:
            raise damaged(store, reason)
        raise OSError(f"{name_of(store)}: {reason}")


@ocp.args.register_with_handler(TablesHandler, for_save=True)
@dataclasses.dataclass(eq=False)
class Save(ocp.args.CheckpointArgs):  # type: ignore[misc]
    """An Orbax argument that saves a tree, with the rows of the plan's tables stored by id.

    A leaf holds a stack, or a slot of one, if it lies under a key with the stack's name and has its
    shape, as in jax-tpu-embedding's `{stack: EmbeddingVariables}`. A table that is in no stack lies
    under its own name, in the order of its ids. Every process saves, and writes its own rows.

    Attributes:
        tree: Any tree of arrays, PRNG keys, numbers and strings.
        plan: The plan that the tree's tables are laid out by.
        tables: `{path: name}` for arrays that lie elsewhere. A path is a leaf's or a subtree's, as
            in `"params/embed"`. The name is a stack's or an unstacked table's, or None for dense.
        background: Whether an asynchronous save first copies this host's part of the whole tree,
            and returns before it is written. By default it returns afterwards, and copies one
            device's part of one array at a time.

    Raises:
        SpecError: A stack is not in the tree, or a leaf may or may not belong to one.
        ShapeError: The tree was made for another plan.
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

    The plan may have another slice, TPU type, stacking or `replicate_below`, and larger tables. New
    ids keep the tree's values. Where it has none they get 0, or 0.1 in a slot named `accumulator`
    or `sum_of_squares`. Each process reads its own rows. A damaged file raises `BatchError` on all,
    and a store that keeps failing `OSError`.

    Attributes:
        tree: Arrays or `jax.ShapeDtypeStruct`s, whose types, shardings and layouts the result has.
        plan: The plan that the tree's tables are laid out by.
        tables: Where the stacks are in the tree, as for `Save`.
        donate: Whether each of the tree's arrays is deleted once its successor is read, so that
            the devices never hold both trees.
        renamed: `{path in the tree: path in the checkpoint}` for leaves that moved, with `*` in
            the place of a stack's or a table's name.
        partial_restore: Whether the checkpoint may hold more than the tree, such as slots.

    Raises:
        SpecError: A stack is not in the tree, or a leaf may or may not belong to one.
        ShapeError: The tree was made for another plan.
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
