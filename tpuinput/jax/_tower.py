"""The model above the embeddings, in Flax: the built-in one, or the user's in Linen or NNX."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NotRequired, TypedDict, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

from tpuinput._model import architecture, user_model
from tpuinput._model.architecture import TowerSizes
from tpuinput._model.user_model import UserModel

_NnxPath = tuple[str | int, ...]
Variables = dict[str, dict[str, Any]]  # By collection. Adagrad trains those under "params".


class TowerInputs(TypedDict):
    embeddings: dict[str, jax.Array]
    dense: jax.Array
    mask: jax.Array
    sequences: NotRequired[dict[str, jax.Array]]  # These two come with histories.
    lengths: NotRequired[dict[str, jax.Array]]


def tower_inputs(
    sizes: TowerSizes, embeddings: Mapping[str, Any], batch: Mapping[str, Any]
) -> TowerInputs:
    """JAX sorts a dict's keys, which puts "a-b" before "a/b". A model may go by their order."""
    ordered = {path: embeddings[path] for path in sizes.embedding_shapes}
    inputs = {"embeddings": ordered, "dense": batch["dense"], "mask": batch["mask"]}
    return cast(TowerInputs, inputs | sizes.history_inputs_in(batch))


def abstract_inputs(sizes: TowerSizes, rows: int) -> TowerInputs:
    def of(shape: tuple[int, ...], dtype: str = "float32") -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    embeddings = {path: of(shape) for path, shape in sizes.embedding_shapes.items()}
    others = {"dense": of((sizes.num_dense,)), "mask": of((), "bool")}
    return tower_inputs(sizes, embeddings, others | sizes.history_inputs(of))


class FlaxTower:
    """With no `model` it is the built-in one."""

    def __init__(
        self, sizes: TowerSizes, hidden_units: tuple[int, ...], model: UserModel | None
    ) -> None:
        self._sizes, self._model = sizes, model
        self._module = (
            _users_tower(model, sizes)
            if model is not None
            else _LinenTower(_CrossNetwork(hidden_units, sizes.num_outputs))
        )

    def init(self, key: jax.Array) -> Variables:
        inputs = jax.tree.map(jnp.zeros_like, abstract_inputs(self._sizes, 1))
        inputs["mask"] = jnp.ones(1, bool)
        with user_model.explained(self._model):
            return self._module.init(key, self._in_order(inputs))

    def apply(
        self, variables: Variables, inputs: TowerInputs, key: jax.Array, *, training: bool
    ) -> tuple[jax.Array, Variables]:
        """Returns `[rows, labels]`, and the collections other than "params" as they then are."""
        with user_model.explained(self._model):
            outputs, changed = self._module.apply(variables, self._in_order(inputs), key, training)
        rows, flag = len(inputs["mask"]), user_model.flag_of(self._model or "")
        user_model.check_scores(flag, outputs, rows, self._sizes.num_outputs)
        return outputs.reshape(rows, -1).astype(jnp.float32), changed

    def _in_order(self, inputs: TowerInputs) -> TowerInputs:
        return tower_inputs(self._sizes, inputs["embeddings"], inputs)


def _users_tower(given: UserModel, sizes: TowerSizes) -> "_LinenTower | _NnxTower":
    def create(key: jax.Array) -> nn.Module | nnx.Module:
        return user_model.create(given, sizes.arguments() | {"rngs": nnx.Rngs(key)})

    model = create(jax.random.key(0))
    if isinstance(model, nnx.Module):
        return _NnxTower(create)
    if not isinstance(model, nn.Module):
        raise user_model.wrong_kind(user_model.flag_of(given), model, "a Flax module")
    return _LinenTower(model)


class _CrossNetwork(nn.Module):  # type: ignore[misc]
    hidden_units: tuple[int, ...]
    num_outputs: int

    @nn.compact  # type: ignore[untyped-decorator]
    def __call__(self, inputs: TowerInputs) -> jax.Array:
        vectors = [one.reshape(len(one), -1) for one in inputs["embeddings"].values()]
        crossed = joined = jnp.hstack([*vectors, inputs["dense"]])
        width = joined.shape[-1]
        small = nn.initializers.truncated_normal(architecture.INITIAL_STDDEV)
        if rank := architecture.cross_rank(width):
            crossed = nn.Dense(rank, use_bias=False, kernel_init=small)(crossed)
        values: jax.Array = joined * nn.Dense(width, kernel_init=small)(crossed) + joined
        even = nn.initializers.glorot_uniform()
        for units in self.hidden_units:
            values = getattr(nn, architecture.ACTIVATION)(nn.Dense(units, kernel_init=even)(values))
        values = nn.Dense(self.num_outputs, kernel_init=even)(values)
        return values


def _mode(model: Callable[..., jax.Array], training: bool) -> dict[str, bool]:
    """Returns the argument that tells a model whether it is training, if it takes one."""
    names = inspect.signature(type(model).__call__).parameters
    return {name: training for name in ("training", "train") if name in names}


class _LinenTower:
    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def init(self, key: jax.Array, inputs: TowerInputs) -> Variables:
        made = self._model.init(key, inputs, **_mode(self._model, True))
        variables = {"params": {}, **nn.unbox(made)}
        for name, after in self.apply(variables, inputs, key, True)[1].items():
            if jax.tree.structure(after) != jax.tree.structure(variables[name]):
                del variables[name]  # `sow` appends to it at each call, so it is no state.
        return variables

    def apply(
        self, variables: Variables, inputs: TowerInputs, key: jax.Array, training: bool
    ) -> tuple[jax.Array, Variables]:
        state = [name for name in variables if name != "params"]
        mode = _mode(self._model, training)
        scores, after = self._model.apply(variables, inputs, **mode, rngs=key, mutable=state)
        return scores, after


class _NnxTower:
    """Each trace makes the model anew, with the step's key. The compiler drops its initializers."""

    def __init__(self, create: Callable[[jax.Array], nnx.Module]) -> None:
        self._create = create

    def init(self, key: jax.Array, inputs: TowerInputs) -> Variables:
        return {"params": {}, **_values_in(self._create(key))}

    def apply(
        self, variables: Variables, inputs: TowerInputs, key: jax.Array, training: bool
    ) -> tuple[jax.Array, Variables]:
        model, values = self._create(key), traverse_util.flatten_dict(variables)
        saved = {path: values[_stored(path, node)] for path, node in _arrays_in(model).items()}
        nnx.update(model, traverse_util.unflatten_dict(saved))
        (model.train if training else model.eval)()
        scores = model(inputs, **_mode(model, training))
        return scores, {name: tree for name, tree in _values_in(model).items() if name != "params"}


def _arrays_in(model: nnx.Module) -> dict[_NnxPath, nnx.Variable | jax.Array]:
    """Plain arrays count too, or a random one would be drawn again at each step."""
    return {
        path: node
        for path, node in nnx.iter_graph(model)
        if not isinstance(node, nnx.RngState | nnx.Intermediate)
        if isinstance(node, nnx.Variable | jax.Array | np.ndarray) and jax.tree.leaves(node)
    }


def _stored(path: _NnxPath, node: nnx.Variable | jax.Array) -> tuple[str, ...]:
    return ("params" if isinstance(node, nnx.Param) else "state", *map(str, path))


def _values_in(model: nnx.Module) -> Variables:
    values = {
        _stored(path, node): jnp.asarray(jax.tree.leaves(node)[0])
        for path, node in _arrays_in(model).items()
    }
    return dict(traverse_util.unflatten_dict(values))
