"""`build_statistics`: writes a config's statistics file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tpuinput._config.histories.views import as_stored
from tpuinput._config.loading import load_with
from tpuinput._config.model import sources_of, statistics_of, with_sources
from tpuinput._config.statistics import numerals_among, with_figures
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage.documents import Files, PathLike, check_writable, exists, write_document
from tpuinput._storage.places import Place, shown

if TYPE_CHECKING:
    from pyarrow import fs


def build_statistics(
    config_path: PathLike,
    files: Files,
    *,
    overwrite: bool = False,
    num_threads: int | None = None,
    runner: str | None = None,
    beam_flags: Sequence[str] = (),
    filesystem: "fs.FileSystem | None" = None,
) -> dict[str, Any]:
    """Measures the files in one pass, and writes the file that the config names as `statistics`.

    It holds the mean and the standard deviation of each dense column, and the quantiles that
    features ask for. Missing values are left out. Means and deviations are exact. Quantiles are
    exact up to 8,192 values; beyond that they come from a random sketch, and so vary a little from
    run to run.

    Args:
        config_path: The config's path or URI. It cannot be loaded until its statistics exist.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        overwrite: Whether to replace an existing file, which changes the features.
        num_threads: The threads that read. By default one for each CPU, up to 64.
        runner: The name of an Apache Beam runner. None measures in this process.
        beam_flags: The flags of its pipelines.
        filesystem: A `pyarrow.fs.FileSystem` that holds the files, in place of a URI.

    Returns:
        The figures, as `tpuinput statistics --json` prints them.
    """
    # Arrow comes with these, and `import tpuinput` must not load it.
    from tpuinput._analysis.offline import measuring
    from tpuinput._analysis.runners.choice import beam_runner
    from tpuinput._order.corpus import Corpus

    config = as_stored(load_with(config_path, lambda vocabulary: vocabulary))
    # No word is looked up, so the vocabularies need not exist yet.
    config = with_sources(config, (replace(one, vocabulary=None) for one in sources_of(config)))
    if not (target := statistics_of(config)):
        raise SpecError(
            'The config names no file. Add statistics = "statistics.json" under [data].'
        )
    if not (config.data.dense or measuring.cut_columns(config)):
        raise SpecError("There is nothing to measure: no dense column, and no feature's quantiles.")
    check_writable(target.path)
    corpus = Corpus(config, files, filesystem, num_threads)
    inputs = [config_path, *corpus.input_names()]
    inputs += [one.path for one in config.vocabularies.values()]
    if Place.of(target.path).real in {Place.of(one).real for one in inputs}:
        raise SpecError(f"{target.name} is also an input. Give statistics a file of its own.")
    if exists(target.path) and not overwrite:
        raise SpecError(
            f"{shown(target.path)} exists. Pass --overwrite to replace it, which spoils any model "
            "that was trained on it."
        )

    found = measuring.measure(corpus, beam_runner(runner, beam_flags))
    dense = {name: found.moments(name) for name in config.data.dense}
    quantiles: dict[str, dict[int, list[float]]] = {}
    for source in sources_of(config):
        if count := source.quantiles:
            name = source.columns[0]
            quantiles.setdefault(name, {})[count] = found.quantiles(name, count)
    scaled = (k for k, how in zip(dense, config.data.transforms, strict=True) if how == "standard")
    empty = [name for name in scaled if not any(dense[name].values)]
    for name in empty + [name for name, one in quantiles.items() if not all(one.values())]:
        raise BatchError(f'Column "{name}" has no value in any row. Is it the right column?')
    missing = numerals_among(config.data.missing)
    figures = replace(target, missing=missing, dense=dense, quantiles=quantiles).document()
    written = with_figures(target, figures)
    write_document(target.path, written.text())
    return {
        "rows": found.rows - found.bad.count,
        **found.bad.results(),
        "file": target.name,
        "digest": written.digest,
        "dense": figures["dense"],
        "quantiles": figures["quantiles"],
        "rank_error": measuring.RANK_ERROR,
    }
