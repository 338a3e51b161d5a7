"""A tower as a function of its exported variables, built from its code in Flax."""

import flax.linen as nn
import jax
from flax import nnx

from tpuinput._console import UsageError
from tpuinput._model.architecture import TowerSizes
from tpuinput._model.export_folder import ExportFolder
from tpuinput._model.user_model import UserModel, flag_of
from tpuinput._spec.errors import SpecError
from tpuinput.jax._serving import compiled
from tpuinput.jax._serving.compiled import CompiledTower, NamedVariables, TowerFunction
from tpuinput.jax._serving.config import unsuited
from tpuinput.jax._tower import FlaxTower, TowerInputs, Variables


def by_name(variables: Variables) -> NamedVariables:
    """Returns the leaves in order, with names like `Dense_0/kernel` or `batch_stats/...`."""
    paths = {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(variables)
    }
    # A layer may have a collection's name, as in "params/state/mean" beside "state/mean".
    names = (path if (name := path.removeprefix("params/")) in paths else name for path in paths)
    return dict(zip(names, paths.values(), strict=True))


def serving_function(tower: FlaxTower, like: Variables) -> TowerFunction:
    """Returns the tower, not training, as a function of what `by_name` gives for such variables."""
    names, structure = list(by_name(like)), jax.tree.structure(like)

    def outputs(named: NamedVariables, inputs: TowerInputs) -> jax.Array:
        variables = structure.unflatten(named[name] for name in names)
        return tower.apply(variables, inputs, jax.random.key(0), training=False)[0]

    return outputs


def tower_from_code(
    export: ExportFolder, sizes: TowerSizes, model: UserModel | None
) -> CompiledTower:
    """With no `model` it is the built-in one."""
    if isinstance(model, nn.Module | nnx.Module):
        raise SpecError(
            f"model is an instance of {type(model).__name__}. Pass the class or the function that "
            f"--model={export.model} named, and load_model calls it."
        )
    try:
        tower = FlaxTower(sizes, export.hidden_units, model)
    except UsageError as error:
        raise SpecError(f"model takes the text of --model. {error}") from None
    like, stored = jax.eval_shape(tower.init, jax.random.key(0)), export.arrays(export.tower)
    if difference := compiled.first_difference(stored, expected := by_name(like)):
        if model is None:
            raise unsuited(export, difference)
        raise SpecError(
            f'"{export.place}" has other variables than {flag_of(model)}: {difference}. Pass '
            f"{export.model} as it was in training{'' if export.config else ', with its config'}."
        )
    by_rows = dict.fromkeys(compiled.PADDED_ROWS, serving_function(tower, like))
    return CompiledTower(by_rows, compiled.as_expected(stored, expected), sizes)
