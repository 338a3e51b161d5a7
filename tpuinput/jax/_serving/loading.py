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
    r"""Loads an export of `tpuinput train --framework=jax`, as a function that scores raw columns.

    The result gives the same scores as `--predict`, and needs no TensorFlow. `load_model` reads
    every file and compiles every shape before it returns, so the folder may then be changed or
    deleted.

    An export of `--model` holds that model as programs of `jax.export`, and loads without the
    model's code. The programs are for CPUs, GPUs and TPUs, and we have run them only on CPUs. If an
    operation cannot be lowered for all three, they are for CPUs and run there. The model is called
    with `training=False`, and `inputs["mask"]` is False on padding rows. A model that mixes rows at
    inference must use that mask, and its scores depend on which rows share a request.

    `load_model` never imports a module that the export names. A program holds no Python, but it can
    call any kernel in jaxlib, so load only exports that you trust. Keep the model's code, because
    `model` is needed in these cases:

    - JAX cannot read the programs. It reads them for about six months after the release that wrote
      them, and an older JAX may not read them at all.
    - `--export` warned that it could not store the programs, as when the model calls back into
      Python.
    - `export.json` has `format_version` 1, which has no programs.

    An export of format 1 also has no config, so pass the one that it was trained with, unchanged.
    `load_model` uses the export's vocabularies and `rules_version = 1`, and refuses other tables,
    sizes or combiners. Format 1 does not record a feature's `column` or `parse`, so those cannot be
    checked. If a dense column has several numbers, add `dense_widths` under `[data]`. Exporting the
    checkpoint again gives format 2, which needs none of this.

    Args:
        folder: The export's path or URI.
        config: Only for an export of format 1: the config that it was trained with, or its path.
        model: The class or function that `--model` named, or that flag's text, such as
            `"transformer:Transformer"`. The model is then built from this code and `tower.npz`, and
            the programs are not read.

    Returns:
        The model. Call it with a request's columns.

    Raises:
        SpecError: The export is missing, damaged, newer than this release or from TensorFlow.
            Tables have no checksum, so only their shapes and types are checked. Or `config` or
            `model` is needed but missing, given but not needed, or does not match the export.

    Example:
        >>> import subprocess, sys, tpuinput.jax
        >>> from pathlib import Path
        >>> _ = Path("ratings.csv").write_text("userId,movieId,rating\n" + "1,2,4.5\n" * 40)
        >>> flags = "--framework=jax --epochs=1 --global_batch_size=16 --export=ranker"
        >>> command = f"-m tpuinput train configs/movielens.toml ratings.csv {flags}".split()
        >>> _ = subprocess.run([sys.executable, *command], check=True, capture_output=True)
        >>> model = tpuinput.jax.load_model("ranker")
        >>> sorted(model.columns), model.labels
        (['movieId', 'userId'], ('rating',))
        >>> model({"userId": [1, 1, 7], "movieId": [2, 3, 2]}).shape
        (3,)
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
