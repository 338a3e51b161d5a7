"""Checkpoints through Orbax: the arrays as they lie on the devices, and where each table is."""

import functools

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuinput._train import user_model
from tpuinput._train.checkpoint import record as records
from tpuinput._train.checkpoint.record import FoundCheckpoint, RunRecord
from tpuinput._train.jax.model import PADDING, JaxRankingModel, State
from tpuinput._train.jax.tables import TablePlace


class JaxCheckpoints:
    """A run's checkpoints. Every process makes the same calls."""

    def __init__(self, path: str, mesh: Mesh) -> None:
        self._path, self._mesh = epath.Path(path).resolve(), mesh
        self._checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        self._read: list[tuple[str, State, dict[str, TablePlace]]] = []

    def newest(self) -> FoundCheckpoint | None:
        paths = [str(self._step_path(step)) for step in self._steps()]
        # Orbax and TensorStore raise many kinds of error for a damaged file, even plain Exception.
        return records.newest_whole(paths, self._read_whole, (Exception,))

    def state_for(self, model: JaxRankingModel) -> State:
        """Returns what `newest` read, laid out for the model, whose tables may be larger."""
        path, state, places = self._read.pop()
        towers = (one["weights"]["tower"] for one in (state, model.abstract_state()))
        if jax.tree.map(jnp.shape, next(towers)) != jax.tree.map(jnp.shape, next(towers)):
            raise user_model.changed_variables(model.job.options.model, path)
        shapes = [array.shape for array in state["weights"]["tables"]]
        if (places, shapes) == (model.layout.places, model.layout.shapes):
            return dict(jax.device_put(state, model.shardings))

        def rows_of(key: str, arrays: list[jax.Array], name: str, ids: jax.Array) -> jax.Array:
            place, array = places[name], arrays[places[name].array]
            rows = array[place.rows_of(ids.clip(max=place.size - 1), len(array)), : place.dim]
            if place.size == model.layout.places[name].size:
                return rows
            fresh = model.first_rows(name, ids) if key == "weights" else PADDING[key]
            return jnp.where(ids[:, None] < place.size, rows, fresh)

        def moved(state: State) -> State:
            for key, part in state.items():  # `jit` passes a copy of the dicts.
                stored = functools.partial(rows_of, key, part["tables"])
                part["tables"] = model.layout.filled(stored, PADDING[key])
            return state

        return dict(jax.jit(moved, out_shardings=model.shardings)(state))

    def save(self, record: RunRecord, state: State, places: dict[str, TablePlace]) -> str:
        """Writes a checkpoint and returns its path. Cut short, it leaves the last one newest."""
        about = {"record": record.to_dict(), "places": places}
        parts = {"state": ocp.args.StandardSave(state), "about": ocp.args.JsonSave(about)}
        path = self._step_path(record.step)
        self._checkpointer.save(path, ocp.args.Composite(**parts), force=True)
        if jax.process_index() == 0:
            for step in [step for step in self._steps() if step <= record.step][: -records.KEPT]:
                self._step_path(step).rmtree()
        return str(path)

    def _step_path(self, step: int) -> epath.Path:
        return self._path / f"jax-{step}"

    def _steps(self) -> list[int]:
        names = [entry.name for entry in self._path.iterdir()] if self._path.exists() else []
        return records.steps_in(str(self._path), names, "jax")

    def _read_whole(self, path: str) -> RunRecord:
        def restored(**parts: ocp.args.CheckpointArgs) -> ocp.args.Composite:
            return self._checkpointer.restore(path, ocp.args.Composite(**parts))

        def spread(array: ocp.metadata.ArrayMetadata) -> jax.ShapeDtypeStruct:
            divides = array.shape and array.shape[0] % self._mesh.size == 0
            parts = PartitionSpec(self._mesh.axis_names) if divides else PartitionSpec()
            sharding = NamedSharding(self._mesh, parts)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        about = restored(about=ocp.args.JsonRestore()).about
        record = RunRecord.from_dict(about["record"])
        stored = ocp.StandardCheckpointHandler().metadata(epath.Path(path) / "state").tree
        state = restored(state=ocp.args.StandardRestore(jax.tree.map(spread, stored))).state
        places = {name: TablePlace(*at) for name, at in about["places"].items()}
        self._read = [(path, state, places)]
        return record
