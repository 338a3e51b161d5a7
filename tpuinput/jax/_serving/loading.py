"""Puts an export's config, tables and tower together."""

import reprlib

from tpuinput._config.model import Config, dense_widths
from tpuinput._model.architecture import (
    TowerSizes,
    binary_outputs,
    embedding_shapes,
    sequence_shapes,
)
from tpuinput._model.export_folder import ExportFolder, open_export
from tpuinput._model.user_model import UserModel
from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import Topology
from tpuinput._storage.documents import PathLike
from tpuinput.jax._serving import programs, rebuilding
from tpuinput.jax._serving.compiled import CompiledTower
from tpuinput.jax._serving.config import serving_config
from tpuinput.jax._serving.model import ServedModel


def load_model(
    folder: PathLike, *, config: Config | PathLike | None = None, model: UserModel | None = None
) -> ServedModel:
    """Loads what `tpuinput train --framework=jax --export` wrote, as a function of raw columns.

    The function takes what `tpuinput.parse` takes, with any number of rows, and returns the scores
    of `--predict` as a float32 NumPy array. That is `[rows]` for one label, and `[rows, labels]`
    for several. Its attribute `labels` names those, and `columns` names what a request must bring.
    A history's columns have a list for each row. A bad cell raises `BatchError`.

    All files are read, and all shapes compiled, before `load_model` returns. Threads may share the
    function.

    Args:
        folder: The export's path or URI.
        config: For an export of format 1, which has no config: the one that the model was trained
            with, or its path. The export's vocabularies take the place of the config's.
        model: The class or function that `--model` named, or that flag's text. With it, the model
            is built from this code and the exported variables, and not from the exported program.
            It is needed for format 1, and once JAX no longer reads that program.

    Raises:
        SpecError: The export is missing, damaged, newer than this release or from TensorFlow; or
            `config` or `model` is needed, or does not suit it.
    """
    export = open_export(folder)
    if export.framework != "jax":
        raise SpecError(
            f'"{export.place}" is from --framework={export.framework}, and load_model takes only '
            f'JAX\'s. Use tf.saved_model.load("{export.place / "saved_model"}").'
        )
    _check_model(export, model)
    if config is None and not export.config:
        raise SpecError(
            f'"{export.place}" is an export of format 1, which has no config. Pass the one that it '
            'was trained with, as in load_model(folder, config="job.toml"), or export again.'
        )
    if config is not None and export.config:
        raise SpecError(
            f'"{export.place}" has its own config, so leave config= out. To serve newer side '
            "tables, export again."
        )
    tables = {name: export.table(name) for name in export.tables}
    config, labels = serving_config(export, tables, config)
    binary = binary_outputs(export.task, len(labels))
    plan = config.plan(
        topology=Topology(1, 1), global_batch_size=1, stacking=None, replicate_below=0
    )
    shapes = embedding_shapes(plan), sequence_shapes(config)
    sizes = TowerSizes(len(binary), sum(dense_widths(config)), *shapes)
    return ServedModel(config, tables, _tower_of(export, sizes, model), labels, binary)


def _check_model(export: ExportFolder, model: UserModel | None) -> None:
    if model is not None and not export.model:
        raise SpecError(f'"{export.place}" has the built-in model. Leave model= out.')
    if model is None and export.model and not export.programs:
        raise programs.needs_code(export, "has no program for it")
    if not (model is None or isinstance(model, str) or callable(model)):
        raise SpecError(f"model must be a class, a function or text, not {reprlib.repr(model)}.")


def _tower_of(export: ExportFolder, sizes: TowerSizes, model: UserModel | None) -> CompiledTower:
    if export.model and model is None:
        return programs.tower_from_programs(export, sizes)
    return rebuilding.tower_from_code(export, sizes, model)
