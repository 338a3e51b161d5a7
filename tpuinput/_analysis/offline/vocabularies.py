"""`build_vocabularies`: writes a config's vocabulary files."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tpuinput._config.counts import counts_path
from tpuinput._config.histories.views import as_stored
from tpuinput._config.loading import load_with
from tpuinput._config.model import Config, sources_of, vocabularies_of, with_sources
from tpuinput._config.vocabulary import Vocabulary, with_contents
from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import Topology, num_sparsecores
from tpuinput._storage.documents import Files, PathLike, check_writable, exists, write_together
from tpuinput._storage.places import Place, shown

if TYPE_CHECKING:
    from pyarrow import fs


def build_vocabularies(
    config_path: PathLike,
    files: Files,
    *,
    extend: bool = False,
    overwrite: bool = False,
    tpu: str | None = None,
    num_threads: int | None = None,
    runner: str | None = None,
    beam_flags: Sequence[str] = (),
    filesystem: "fs.FileSystem | None" = None,
) -> dict[str, Any]:
    r"""Counts each table's values, and writes the vocabulary files that the config names.

    A vocabulary file is UTF-8 with one value a line. Line `i`, from 0, is id `oov_buckets + i`, and
    unknown values hash into the ids before those, as in Keras's `StringLookup`. The same rows give
    the same lines, whatever their order and the number of threads or workers. No file is replaced
    until all have been stored.

    **What is counted.** A table's values are counted over all its features, before `max_length`
    cuts any row. A value is the text that hashing would see: an integer is its digits in any file
    format, and `0A` and `0a` are two values. A value that a line cannot hold, such as one with a
    line break, stays unknown, with a warning. Every row of `files` counts once, whatever a
    history's `where` says, and even if the trainer later holds it out. To keep evaluation rows out
    of a vocabulary, pass only the training files.

    **Bad rows.** Only the columns that have a vocabulary are read. Under `on_bad_row = "skip"`, a
    bad line or record is skipped, and so is a row with a bad cell in those columns. A row with a
    bad label still counts.

    **Balance.** Id `i` is stored on SparseCore `i % N`, so the order of the lines sets each
    SparseCore's load. Each value, most frequent first, goes to the least loaded SparseCore. No
    order helps where one value outweighs a SparseCore's share; replicate such a table with
    `replicate_below`. If a table expects many unknown values, give it as many `oov_buckets` as
    there are SparseCores.

    **Counts.** The uses of each id go to `FILE.counts`, for `Config.sampling_probabilities`. With
    `extend`, new rows add to those counts, and a vocabulary from another tool gets its first ones.
    It is safe to repeat: all the input rows decide which values are added, but the counts file
    knows each input by its size and samples of its bytes.

    | An input file that | Adds to the counts |
    |---|---|
    | Was counted before, under any name | Nothing |
    | Has grown at its end | Its new rows |
    | Was compressed or converted, and kept its name up to the ending | Nothing |
    | Has other bytes in any other way | All its rows |

    If `files` has every file that was counted before, the counts start again from those files. They
    are then exact even if a file was corrected, or a value has only just reached `min_count`.

    **Memory.** All distinct values are held in this process, also with a `runner`. That takes about
    110 bytes for each short value.

    Args:
        config_path: The config's path or URI. A `Config` will not do, since a config cannot be
            loaded until its vocabularies exist.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        extend: Whether to keep the ids of existing files and add new values after them. Trained
            tables, checkpoints and reader states stay valid.
        overwrite: Whether to replace existing files, which changes the ids.
        tpu: The slice to balance for, in place of the config's. The result also balances every
            smaller slice, so pass the largest that you may use.
        num_threads: The threads that read. By default there is one for each CPU, up to 64.
        runner: The name of an Apache Beam runner, such as `"DataflowRunner"`. It needs the `beam`
            extra. With None, the work is done in this process.
        beam_flags: Beam's own flags for the runner, such as `["--temp_location=gs://BUCKET/tmp"]`.
        filesystem: A `pyarrow.fs.FileSystem` that holds `files`, in place of a URI.

    Returns:
        The figures that `tpuinput vocabulary --json` prints.

        - `rows`: the good rows of `files`.
        - `bad_rows`, `bad_row_errors`: how many rows were skipped, and the first five errors.
        - `tpu`, `sparsecores`: what the lines are balanced for.
        - `tables`: for each table, its `file` and `oov_buckets`; the `size` of the file and the
          values `added`; the `distinct` values and all the `ids` in the input; `unknown_share`;
          `skew`, the busiest SparseCore's load over the mean; and `skew_by_count`, the skew if the
          most frequent values came first. `held_out` has the last three for every fifth row, under
          a vocabulary of the other rows, and shows what new data can expect.

    Raises:
        SpecError: A file exists and neither `extend` nor `overwrite` is set, or both are set; no
            feature has a vocabulary; or a file cannot be written.
        BatchError: The input has no rows, or a bad row that may not be skipped.

    Example:
        >>> from pathlib import Path
        >>> import tpuinput
        >>> _ = Path("log.csv").write_text("film\nAlien\nBrazil\nAlien\n")
        >>> _ = Path("job.toml").write_text(
        ...     'tables.films = { vocabulary = "films.txt", dim = 8 }\n'
        ...     'features.film.table = "films"'
        ... )
        >>> tpuinput.build_vocabularies("job.toml", "log.csv")["tables"]["films"]["added"]
        2
        >>> Path("films.txt").read_text().split()
        ['Alien', 'Brazil']
    """
    # Arrow comes with these, and `import tpuinput` must not load it.
    from tpuinput._analysis.offline import counting, lines
    from tpuinput._analysis.offline.repeats import repeats_in
    from tpuinput._analysis.runners.choice import beam_runner
    from tpuinput._analysis.runners.runner import LocalRunner
    from tpuinput._order.corpus import Corpus

    if extend and overwrite:
        raise SpecError("extend keeps the ids, and overwrite replaces them. Give one.")

    def as_found(vocabulary: Vocabulary) -> Vocabulary:
        check_writable(vocabulary.path)
        if overwrite or not exists(vocabulary.path):
            return vocabulary
        if extend:
            return with_contents(vocabulary)
        raise SpecError(
            f"{shown(vocabulary.path)} exists. Pass --extend to keep its ids and add new values, "
            "or --overwrite to replace it, which invalidates any table trained on it."
        )

    config = _each_event_once(load_with(config_path, as_found))
    vocabularies, tpu = vocabularies_of(config), tpu or config.tpu
    shards = max(num_sparsecores(Topology.from_name(tpu)), 1) if tpu else 1
    corpus = Corpus(config, files, filesystem, num_threads)
    _check_targets(vocabularies, [config_path, *corpus.input_names()])
    cluster = beam_runner(runner, beam_flags)
    counts, rows, bad = counting.count_values(corpus, config, cluster)
    if not rows:
        raise corpus.empty()

    repeats = repeats_in(corpus, vocabularies)
    # Tables have counted the same files unless one was added later, so this is mostly one pass.
    repeated = {one.rows for one in repeats.values() if any(one.rows)}
    recounts = {one: counting.count_new_values(corpus, config, cluster, one) for one in repeated}

    def contents_of(table: str) -> "tuple[dict[str, bytes], lines.Figures]":
        recount = recounts.get(repeats[table].rows)
        new_rows = recount.take(table) if recount else None
        return lines.contents(config, table, counts.take(table), shards, repeats[table], new_rows)

    contents, tables = dict[str, bytes](), {}
    # Each table in hand takes several times its counts' memory.
    local = LocalRunner(min(corpus.num_threads, 2), None)
    found = local.map(contents_of, [*vocabularies])
    for (name, old), (written, figures) in zip(vocabularies.items(), found, strict=True):
        contents |= written
        tables[name] = {"file": old.name, **figures}
    write_together(contents)
    counted = {"rows": rows - bad.count, **bad.results()}
    return counted | {"tpu": tpu, "sparsecores": shards * (shards > 1), "tables": tables}


def _each_event_once(config: Config) -> Config:
    """A history's feature adds no uses to those of a feature with the same table and column."""
    sources, seen = [], set()
    for one in sorted(sources_of(config), key=lambda one: bool(one.history)):
        use = one.spec.table.name, one.columns, one.parse, one.separator
        sources += [] if one.history and use in seen else [one]
        seen.add(use)
    return as_stored(with_sources(config, sources))


def _check_targets(vocabularies: dict[str, Vocabulary], inputs: Sequence[PathLike]) -> None:
    if not vocabularies:
        raise SpecError('No feature uses a vocabulary. Give its table vocabulary = "FILE".')
    taken = {Place.of(one).real for one in inputs}
    for name, vocabulary in vocabularies.items():
        paths = {Place.of(one).real for one in (vocabulary.path, counts_path(vocabulary))}
        if paths & taken:
            raise SpecError(
                f'table "{name}": {vocabulary.name} is also an input, or another table\'s '
                "vocabulary. Give each table a file of its own."
            )
        taken |= paths
