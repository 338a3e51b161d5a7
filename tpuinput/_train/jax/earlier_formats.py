"""Reads the state in checkpoints of formats 2 to 4, which came before `tpuinput.jax.Save`."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tpuinput._model import user_model
from tpuinput._train.jax.model import PADDING, JaxRankingModel, State
from tpuinput.jax._checkpoint.layout import TablePlace


class StateByPlace:
    """A checkpoint's state: the arrays as the devices held them, and each table's place."""

    def __init__(self, path: str, name: str, mesh: Mesh, places: dict[str, list[int]]) -> None:
        def spread(array: ocp.metadata.ArrayMetadata) -> jax.ShapeDtypeStruct:
            divides = array.shape and array.shape[0] % mesh.size == 0
            parts = PartitionSpec(mesh.axis_names) if divides else PartitionSpec()
            sharding = NamedSharding(mesh, parts)
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        self._name, self._places = name, {table: TablePlace(*at) for table, at in places.items()}
        stored = ocp.StandardCheckpointHandler().metadata(epath.Path(path) / "state").tree
        parts = ocp.args.Composite(state=ocp.args.StandardRestore(jax.tree.map(spread, stored)))
        self._state = ocp.Checkpointer(ocp.CompositeCheckpointHandler()).restore(path, parts).state

    def state_for(self, model: JaxRankingModel) -> State:
        towers = (one["weights"]["tower"] for one in (self._state, model.abstract_state()))
        if jax.tree.map(jnp.shape, next(towers)) != jax.tree.map(jnp.shape, next(towers)):
            raise user_model.changed_variables(model.job.options.model, self._name)
        return {
            key: {
                "tables": list(self._moved(model, key)),
                "tower": jax.device_put(self._state[key]["tower"], model.whole),
            }
            for key in PADDING
        }

    def _moved(self, model: JaxRankingModel, key: str) -> Iterator[jax.Array]:
        """Makes the model's arrays one by one, and frees each stored one after its last use."""
        arrays, layout = self._state[key]["tables"], model.layout

        def rows_of(arrays: list[jax.Array], name: str, ids: jax.Array) -> jax.Array:
            place = self._places[name]
            if (array := arrays[place.array]) is None:  # Its rows are in an earlier array.
                return jnp.zeros((len(ids), place.dim))
            rows = array[place.rows_of(ids.clip(max=place.size - 1), len(array)), : place.dim]
            if place.size == layout.places[name].size:
                return rows
            fresh = model.first_rows(name, ids) if key == "weights" else PADDING[key]
            return jnp.where(ids[:, None] < place.size, rows, fresh)

        def moved(index: int, arrays: list[jax.Array]) -> jax.Array:
            return layout.filled(functools.partial(rows_of, arrays), PADDING[key])[index]

        for index, sharding in enumerate(model.shardings[key]["tables"]):
            move = jax.jit(moved, static_argnums=0, out_shardings=sharding)
            yield move(index, arrays).block_until_ready()
            needed = {self._places[k].array for k, at in layout.places.items() if at.array > index}
            arrays[:] = [array if n in needed else None for n, array in enumerate(arrays)]
