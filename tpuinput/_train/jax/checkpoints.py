"""The trainer's checkpoints: its record, and its state through `tpuinput.jax.Save`."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.lib.nn.embedding import EmbeddingVariables
from jax_tpu_embedding.sparsecore.lib.nn.embedding_spec import AdagradSlotVariables

import tpuinput.jax
from tpuinput import BatchError, Plan, ShapeError, SpecError
from tpuinput._model import user_model
from tpuinput._storage import objects
from tpuinput._storage.places import Place
from tpuinput._train.checkpoint import copies
from tpuinput._train.checkpoint import record as records
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.jax import commits
from tpuinput._train.jax.earlier_formats import StateByPlace
from tpuinput._train.jax.model import PADDING, JaxRankingModel, State
from tpuinput._train.jax.tables import table_shardings
from tpuinput._train.job.frameworks import direct_path
from tpuinput.jax._checkpoint.args import TablesHandler
from tpuinput.jax._checkpoint.arrays import store_at
from tpuinput.jax._checkpoint.layout import TableLayout
from tpuinput.jax._checkpoint.leaves import leaves_of
from tpuinput.jax._checkpoint.manifest import CheckpointManifest, verified, with_checksum


class JaxCheckpoints:
    """A run's checkpoints. Every process makes the same calls."""

    def __init__(self, path: str, mesh: Mesh) -> None:
        self._run, self._mesh, self._is_chief = Place.of(path), mesh, jax.process_index() == 0
        self._found: list[_StateById | StateByPlace] = []
        self._copy: tempfile.TemporaryDirectory[str] | None = None

    def newest(self, plan: Plan | None = None) -> FoundCheckpoint | None:
        """Given the model's plan, it reads the state too, and so skips a damaged one."""
        with _together(self._run, " cannot be read"):
            folders = commits.committed(self._run, quiet=not self._is_chief)
        return records.newest_whole(folders, functools.partial(self._read, plan))

    def state_for(self, model: JaxRankingModel) -> State:
        """Returns the state of what `newest` found, for the model, whose tables may be larger."""
        with self._copy or contextlib.nullcontext(), objects.naming(self._run, " cannot be read"):
            return self._found.pop().state_for(model)

    def save(self, record: RunRecord, state: State, plan: Plan) -> str:
        """Writes a checkpoint and returns its path. Cut short, it leaves the last one newest."""
        folder = commits.folder_of(self._run, record.step)
        stage = functools.partial(_together, folder, " cannot be written")
        with stage():
            if self._is_chief:
                commits.remove(folder)
        with stage(), copies.writing(folder / commits.STATE) as path:
            tree = _tree_of(state, plan)
            TablesHandler().save(path, tpuinput.jax.Save(tree, plan, tables=_no_tables(tree)))
        with stage():
            if self._is_chief:
                commits.commit(folder, with_checksum({"record": record.to_dict()}))
                commits.remove_old(self._run, record.step)
        return str(folder)

    def _read(self, plan: Plan | None, folder: Place) -> RunRecord:
        with _together(folder, " cannot be read"):
            about = commits.about(folder)
            with records.as_damage(ValueError, LookupError, TypeError):
                is_old = "places" in about
                record = RunRecord.from_dict((about if is_old else verified(about))["record"])
            # Orbax reads the old formats, and does not tell a bucket's failure from damage.
            path = None if is_old and not folder.is_local else direct_path(folder)
            if not path:
                self._copy = copies.downloaded(folder, objects.files_in(folder))
                path = self._copy.name
            state = f"{path}/{commits.STATE}"
            with _damage_of_arrays():
                manifest = None if is_old else CheckpointManifest.read(store_at(state))
        if not manifest:
            with records.as_damage(Exception):  # It raises many kinds, even the plain one.
                self._found = [StateByPlace(path, str(folder), self._mesh, about["places"])]
            return record
        with _damage_of_arrays():
            self._found = [_StateById(state, manifest, folder, self._mesh, plan)]
        return record


@contextlib.contextmanager
def _damage_of_arrays() -> Iterator[None]:
    try:
        yield
    except BatchError as error:
        raise records.DamageError(error.value) from None


@contextlib.contextmanager
def _together(place: Place, what: str) -> Iterator[None]:
    """Waits for every process to end the block. If the storage fails for one, all raise."""
    problem: Exception | None = None
    try:
        with objects.naming(place, what):
            yield
    except (SpecError, records.DamageError) as error:
        problem = error
    has = [isinstance(problem, kind) for kind in (SpecError, records.DamageError)]
    failed, damaged = tpuinput.jax.agree(np.array(has, np.int32) * (jax.process_index() + 1))
    if failed and not has[0]:
        raise SpecError(f"{place}{what} by process {failed - 1}, which says why.")
    if problem or damaged:
        raise problem or records.DamageError(f"process {damaged - 1} says why")


def _tree_of(state: State, plan: Plan) -> dict[str, Any]:
    """Returns the state with each array under its name, as `Save` and `Restore` look for it."""
    arrays = zip(
        TableLayout.of(plan).names, *(state[key]["tables"] for key in PADDING), strict=True
    )
    return {
        "tables": {k: EmbeddingVariables(v, AdagradSlotVariables(slot)) for k, v, slot in arrays},
        "tower": {key: state[key]["tower"] for key in PADDING},
    }


def _no_tables(tree: dict[str, Any]) -> dict[str, None]:
    """A layer of the user's may have the name or the shape of a table."""
    return {"tower": None} if jax.tree.leaves(tree["tower"]) else {}


class _StateById:
    """A checkpoint's state. It is read before there is a model, which follows from the record."""

    def __init__(
        self, path: str, manifest: CheckpointManifest, folder: Place, mesh: Mesh, plan: Plan | None
    ) -> None:
        self._path, self._folder, self._mesh = path, folder, mesh
        self._manifest = manifest
        self._layout = TableLayout.of(plan) if plan else None
        self._tree: dict[str, Any] = {}
        # If the tables have changed, the comparison of the records says so in the user's terms.
        with contextlib.suppress(SpecError, ShapeError):
            self._tree = self._tree_for(plan) if plan else {}

    def _tree_for(self, plan: Plan) -> dict[str, Any]:
        """Reads the tables as the model lays them out, and the tower's variables by their paths."""
        layout, whole = TableLayout.of(plan), NamedSharding(self._mesh, PartitionSpec())
        arrays = zip(layout.shapes, table_shardings(layout, self._mesh), strict=True)
        tables = [jax.ShapeDtypeStruct(shape, "float32", sharding=at) for shape, at in arrays]
        tree = _tree_of({key: {"tables": tables, "tower": None} for key in PADDING}, plan)
        tree["tower"] = {
            path.removeprefix("tower/"): jax.ShapeDtypeStruct(
                dense.array.shape, dense.array.dtype, sharding=whole
            )
            for path, dense in self._manifest.dense.items()
            if dense.array
        }
        wanted = tpuinput.jax.Restore(tree, plan, tables=_no_tables(tree))
        return dict(TablesHandler().restore(self._path, wanted))

    def state_for(self, model: JaxRankingModel) -> State:
        plan = model.job.plan
        if self._layout != model.layout:
            self._tree.clear()
        tree = self._tree or self._tree_for(plan)
        abstract = _tree_of(model.abstract_state(), plan)
        leaves = [one for one in leaves_of(abstract, plan, _no_tables(abstract)) if not one.places]
        stored = {f"tower/{path}": array for path, array in tree["tower"].items()}
        if {leaf.path: leaf.shape for leaf in leaves} != jax.tree.map(jnp.shape, stored):
            raise user_model.changed_variables(model.job.options.model, str(self._folder))
        structure = jax.tree.structure(abstract["tower"])
        tower = structure.unflatten(stored[leaf.path] for leaf in leaves)
        pairs = [jax.tree.leaves(tree["tables"][name]) for name in model.layout.names]
        sizes = {table.name: table.size for table in self._manifest.tables}
        return {
            key: {
                "tables": [
                    _with_new_rows(model, key, index, pair[slot], sizes)
                    for index, pair in enumerate(pairs)
                ],
                "tower": tower[key],
            }
            for slot, key in enumerate(PADDING)
        }


def _with_new_rows(
    model: JaxRankingModel, key: str, index: int, array: jax.Array, sizes: dict[str, int]
) -> jax.Array:
    """Gives the ids that a table has gained their first values, in the array's own memory."""
    places = model.layout.places
    grown = {k: at for k, at in places.items() if at.array == index and at.size > sizes[k]}

    def filled(array: jax.Array) -> jax.Array:
        for name, place in grown.items():
            ids = place.ids_of(len(array))
            fresh = model.first_rows(name, ids.clip(0)) if key == "weights" else PADDING[key]
            is_new = (ids >= sizes[name]) & (ids < place.size)
            rows = jnp.where(is_new[:, None], fresh, array[:, : place.dim])
            array = array.at[:, : place.dim].set(rows)
        return array

    if not grown:
        return array
    sharding = model.shardings[key]["tables"][index]
    return jax.jit(filled, out_shardings=sharding, donate_argnums=0)(array)
