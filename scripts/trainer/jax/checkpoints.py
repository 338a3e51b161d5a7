"""Checkpoints through Orbax: the arrays as they lie on the devices, and where each table is."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import NamedSharding, PartitionSpec

from trainer.checkpoint import record as records
from trainer.checkpoint.record import Record
from trainer.jax.model import PADDING, Model, State
from trainer.jax.tables import Place


class Folder:
    """A run's checkpoints. Every process makes the same calls."""

    def __init__(self, path: str, mesh: Any) -> None:
        self._path, self._mesh = epath.Path(path).resolve(), mesh
        self._checkpointer = ocp.Checkpointer(ocp.CompositeCheckpointHandler())
        self._read: list[tuple[State, dict[str, Place]]] = []

    def newest(self) -> tuple[str, Record] | None:
        """Reads the newest whole checkpoint, if there is any, and returns its path and record."""
        paths = [str(self._step_path(step)) for step in self._steps()]
        # Orbax and TensorStore raise many kinds of error for a damaged file, even plain Exception.
        return records.newest_whole(paths, self._read_whole, (Exception,))

    def state_for(self, model: Model) -> State:
        """Returns what `newest` read, laid out for the model, whose tables may be larger."""
        state, places = self._read.pop()
        shapes = [array.shape for array in state["weights"]["tables"]]
        if (places, shapes) == (model.layout.places, model.layout.shapes):
            return jax.device_put(state, model.shardings)

        def rows_of(key: str, arrays: list[Any], name: str, ids: Any) -> Any:
            place, array = places[name], arrays[places[name].array]
            rows = array[place.rows_of(ids.clip(max=place.size - 1), len(array)), : place.dim]
            if place.size == model.layout.places[name].size:
                return rows
            fresh = model.first_rows(name, ids) if key == "weights" else PADDING[key]
            return jnp.where(ids[:, None] < place.size, rows, fresh)

        def moved(state: State) -> State:
            def tables(key: str) -> list[Any]:
                return model.layout.filled(
                    functools.partial(rows_of, key, state[key]["tables"]), PADDING[key]
                )

            return {key: own | {"tables": tables(key)} for key, own in state.items()}

        return jax.jit(moved, out_shardings=model.shardings)(state)

    def save(self, record: Record, state: State, places: dict[str, Place]) -> str:
        """Writes a checkpoint and returns its path. Cut short, it leaves the last one newest."""
        about = {"record": record.to_dict(), "places": places}
        parts = {"state": ocp.args.StandardSave(state), "about": ocp.args.JsonSave(about)}
        path = self._step_path(record.step)
        self._checkpointer.save(path, ocp.args.Composite(**parts), force=True)
        if jax.process_index() == 0:
            for step in [step for step in self._steps() if step <= record.step][: -records.KEPT]:
                self._step_path(step).rmtree()
        return str(path)

    def _step_path(self, step: int) -> Any:
        return self._path / f"jax-{step}"

    def _steps(self) -> list[int]:
        names = [entry.name for entry in self._path.iterdir()] if self._path.exists() else []
        return records.steps_in(str(self._path), names, "jax")

    def _read_whole(self, path: str) -> Record:
        def restored(**parts: Any) -> Any:
            return self._checkpointer.restore(path, ocp.args.Composite(**parts))

        def spread(array: Any) -> Any:
            axes = None if array.shape[0] % self._mesh.size else self._mesh.axis_names
            sharding = NamedSharding(self._mesh, PartitionSpec(axes))
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        about = restored(about=ocp.args.JsonRestore()).about
        record = Record.from_dict(about["record"])
        stored = ocp.StandardCheckpointHandler().metadata(epath.Path(path) / "state").tree
        state = restored(state=ocp.args.StandardRestore(jax.tree.map(spread, stored))).state
        self._read = [(state, {name: Place(*at) for name, at in about["places"].items()})]
        return record
