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
    r"""Measures the numeric columns, and writes the file that the config names as `statistics`.

    The JSON file holds the mean and the standard deviation of each dense column, for
    `dense_transform = "standard"`, and the boundaries of each feature that has `quantiles`. It
    takes one pass, in memory that does not grow with the rows. The vocabularies need not exist yet.

    Means and deviations are exact. Quantiles are exact up to 8,192 values. Beyond that they come
    from a KLL sketch of Apache DataSketches: 99 times in 100, each boundary's rank is right to
    within 0.05% of the number of values. The sketch is random, so two runs differ slightly.

    - Missing values are left out. A side table's value counts once for each row that matches it.
    - Every row of `files` counts once, whatever a history's `where` says, and even if the trainer
      later holds it out. To keep evaluation rows out of the figures, pass only the training files.
    - Only the measured columns are read. Under `on_bad_row = "skip"`, a row with a bad cell in
      those is skipped.
    - Write the file once, and keep it with the model. Checkpoints and reader states record its
      digest, and refuse other figures. `load_config` refuses the file if the numbers under
      `missing` have changed since it was written.

    Args:
        config_path: The config's path or URI. A `Config` will not do, since a config cannot be
            loaded until its statistics exist.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        overwrite: Whether to replace an existing file, which changes the features' values.
        num_threads: The threads that read. By default there is one for each CPU, up to 64.
        runner: The name of an Apache Beam runner, such as `"DataflowRunner"`. It needs the `beam`
            extra. With None, the work is done in this process.
        beam_flags: Beam's own flags for the runner, such as `["--temp_location=gs://BUCKET/tmp"]`.
        filesystem: A `pyarrow.fs.FileSystem` that holds `files`, in place of a URI.

    Returns:
        The figures that `tpuinput statistics --json` prints.

        - `rows`: the good rows of `files`.
        - `bad_rows`, `bad_row_errors`: how many rows were skipped, and the first five errors.
        - `file`, `digest`: the name and the digest of the file that was written.
        - `dense`: for each column, the number of `values`, the `mean` and the `deviation`. Each is
          a list, with an entry for each position of a vector.
        - `quantiles`: by column and number of buckets, the least value, the quantiles between the
          buckets, and the greatest value.
        - `rank_error`: the sketch's error, as a share of the values.

    Raises:
        SpecError: The config names no file or has nothing to measure, or the file exists and
            `overwrite` is not set.
        BatchError: A column that needs figures has no value in any row, or the input has a bad row
            that may not be skipped.

    Example:
        >>> from pathlib import Path
        >>> import tpuinput
        >>> _ = Path("log.csv").write_text("film,price\n1,2.0\n2,6.0\n")
        >>> _ = Path("job.toml").write_text(
        ...     'data = { dense = ["price"], statistics = "statistics.json" }\n'
        ...     'tables.films = { vocabulary_size = 10, dim = 8 }\n'
        ...     'features.film.table = "films"'
        ... )
        >>> tpuinput.build_statistics("job.toml", "log.csv")["dense"]
        {'price': {'values': [2], 'mean': [4.0], 'deviation': [2.0]}}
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
            f"{shown(target.path)} exists. Pass --overwrite to replace it, which invalidates any "
            "model that was trained on it."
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
