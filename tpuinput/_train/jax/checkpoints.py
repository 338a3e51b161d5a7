"""The trainer's checkpoints: its record, and its state through `tpuinput.jax.Save`."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_tpu_embedding.sparsecore.lib.nn.embedding import EmbeddingVariables
from jax_tpu_embedding.sparsecore.lib.nn.embedding_spec import AdagradSlotVariables

import tpuinput.jax
from tpuinput import BatchError, Plan, ShapeError, SpecError
from tpuinput._train import user_model
from tpuinput._train.checkpoint import record as records
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.jax.earlier_formats import StateByPlace
from tpuinput._train.jax.model import PADDING, JaxRankingModel, State
from tpuinput._train.jax.tables import table_shardings
from tpuinput.jax._checkpoint.arrays import store_at
from tpuinput.jax._checkpoint.layout import TableLayout
from tpuinput.jax._checkpoint.leaves import leaves_of
from tpuinput.jax._checkpoint.manifest import CheckpointManifest, verified, with_checksum

_TOWER = {"tower": None}  # A layer of the user's may have the name or the shape of a table.


class JaxCheckpoints:
    """A run's checkpoints. Every process makes the same calls."""

    def __init__(self, path: str, mesh: Mesh) -> None:
        self._path, self._mesh = epath.Path(path).resolve(), mesh
        self._found: list[_StateById | StateByPlace] = []

    def newest(self, plan: Plan | None = None) -> FoundCheckpoint | None:
        """Given the model's plan, it reads the state too, and so passes over a damaged one."""
        paths = [str(self._step_path(step)) for step in self._steps()]
        # Orbax and TensorStore raise many kinds of error for a damaged file, even plain Exception.
        return records.newest_whole(paths, functools.partial(self._read, plan), (Exception,))

    def state_for(self, model: JaxRankingModel) -> State:
        """Returns the state of what `newest` found, for the model, whose tables may be larger."""
        return self._found.pop().state_for(model)

    def save(self, record: RunRecord, state: State, plan: Plan) -> str:
        """Writes a checkpoint and returns its path. Cut short, it leaves the last one newest."""
        parts = ocp.args.Composite(
            state=tpuinput.jax.Save(_tree_of(state, plan), plan, tables=_TOWER),
            about=ocp.args.JsonSave(with_checksum({"record": record.to_dict()})),
        )
        path = self._step_path(record.step)
        ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(path, parts, force=True)
        if jax.process_index() == 0:
            for step in [step for step in self._steps() if step <= record.step][: -records.KEPT]:
                self._step_path(step).rmtree()
        return str(path)

    def _step_path(self, step: int) -> epath.Path:
        return self._path / f"jax-{step}"

    def _steps(self) -> list[int]:
        names = [entry.name for entry in self._path.iterdir()] if self._path.exists() else []
        return records.steps_in(str(self._path), names, "jax")

    def _read(self, plan: Plan | None, path: str) -> RunRecord:
        about = _restored(path, "about", ocp.args.JsonRestore())
        is_old = "places" in about
        record = RunRecord.from_dict((about if is_old else verified(about))["record"])
        if is_old:
            self._found = [StateByPlace(path, self._mesh, about["places"])]
            return record
        try:
            self._found = [_StateById(path, self._mesh, plan)]
        except BatchError as error:  # One of our own errors would end the search.
            raise OSError(error.value) from None
        return record


def _restored(path: str, item: str, args: ocp.args.CheckpointArgs) -> Any:
    checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
    return checkpointer.restore(path, ocp.args.Composite(**{item: args}))[item]


def _tree_of(state: State, plan: Plan) -> dict[str, Any]:
    """Returns the state with each array under its name, as `Save` and `Restore` look for it."""
    arrays = zip(
        TableLayout.of(plan).names, *(state[key]["tables"] for key in PADDING), strict=True
    )
    return {
        "tables": {k: EmbeddingVariables(v, AdagradSlotVariables(slot)) for k, v, slot in arrays},
        "tower": {key: state[key]["tower"] for key in PADDING},
    }


class _StateById:
    """A checkpoint's state. It is read before there is a model, which follows from the record."""

    def __init__(self, path: str, mesh: Mesh, plan: Plan | None) -> None:
        self._path, self._mesh = path, mesh
        self._manifest = CheckpointManifest.read(store_at(str(epath.Path(path) / "state")))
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
        return dict(_restored(self._path, "state", tpuinput.jax.Restore(tree, plan, tables=_TOWER)))

    def state_for(self, model: JaxRankingModel) -> State:
        plan = model.job.plan
        if self._layout != model.layout:
            self._tree.clear()
        tree = self._tree or self._tree_for(plan)
        abstract = _tree_of(model.abstract_state(), plan)
        leaves = [leaf for leaf in leaves_of(abstract, plan, _TOWER) if not leaf.places]
        stored = {f"tower/{path}": array for path, array in tree["tower"].items()}
        if {leaf.path: leaf.shape for leaf in leaves} != jax.tree.map(jnp.shape, stored):
            raise user_model.changed_variables(model.job.options.model, self._path)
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
