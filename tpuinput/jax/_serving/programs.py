"""A user's tower as programs of `jax.export`, which run without the user's code.

There is one for each padded size. A single program for any number of rows would refuse models that
call `len` on an input. The variables are arguments, so the programs stay small.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

import jax
import numpy as np

from tpuinput._batch.id_batch import Array
from tpuinput._model.architecture import TowerSizes
from tpuinput._model.export_folder import ExportFolder
from tpuinput._spec.errors import SpecError
from tpuinput.jax._serving import compiled
from tpuinput.jax._serving.compiled import CompiledTower, NamedVariables, TowerFunction
from tpuinput.jax._tower import abstract_inputs

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def serialized(
    function: TowerFunction, variables: NamedVariables, sizes: TowerSizes
) -> dict[str, Array]:
    """Returns each program's bytes by its rows. It raises whatever JAX does if there is none."""
    shapes = {name: jax.ShapeDtypeStruct(one.shape, one.dtype) for name, one in variables.items()}

    def programs_for(platforms: tuple[str, ...]) -> dict[str, Array]:
        export = jax.export.export(jax.jit(function), platforms=platforms)
        each = {rows: export(shapes, abstract_inputs(sizes, rows)) for rows in compiled.PADDED_ROWS}
        return {str(rows): np.frombuffer(one.serialize(), np.uint8) for rows, one in each.items()}

    with _without_source_paths():
        with suppress(Exception):  # Some operations cannot be lowered for every platform.
            return programs_for(PLATFORMS)
        return programs_for(("cpu",))


@contextmanager
def _without_source_paths() -> Iterator[None]:
    """JAX would note in the program the file and the line of each operation."""
    before = jax.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", before)


def tower_from_programs(export: ExportFolder, sizes: TowerSizes) -> CompiledTower:
    stored, variables = export.arrays(export.programs), export.arrays(export.tower)
    with _readable(export):
        programs = {int(k): jax.export.deserialize(bytearray(one)) for k, one in stored.items()}
        rows, program = min(programs.items())
        (expected, inputs), _ = program.in_tree.unflatten(program.in_avals)
    if difference := compiled.first_difference(variables, expected):
        raise export.damaged(difference)
    if jax.tree.map(np.shape, inputs) != jax.tree.map(np.shape, abstract_inputs(sizes, rows)):
        raise export.damaged(f"{export.config} has other features or dense columns than the model")
    runs_here = jax.export.default_export_platform() in program.platforms
    with _readable(export), nullcontext() if runs_here else jax.default_device("cpu"):
        by_rows = {rows: one.call for rows, one in programs.items()}
        return CompiledTower(by_rows, compiled.as_expected(variables, expected), sizes)


@contextmanager
def _readable(export: ExportFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # JAX has no class for a program that is too old or too new.
        reason = f"{type(error).__name__}: {error!s:.300}"
        raise needs_code(
            export, f"JAX {jax.__version__} cannot run its program ({reason})"
        ) from error


def needs_code(export: ExportFolder, why: str) -> SpecError:
    """The model that the export names is not imported: no stored file decides what code runs."""
    return SpecError(
        f'"{export.place}" was trained with --model={export.model}, and {why}. Pass that class or '
        f"function, as in load_model(folder, model={export.model.rpartition(':')[2]})."
    )
