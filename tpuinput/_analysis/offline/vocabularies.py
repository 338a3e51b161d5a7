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
    """Counts each table's values over all its features, and writes the config's vocabulary files.

    Beside each goes a file of the counts, for `Config.sampling_probabilities`.

    The order of the lines balances the SparseCores. The same rows give the same files, whatever
    their order, the threads or the workers. No file is replaced until all have been written.

    Args:
        config_path: The config's path or URI. It cannot be loaded until its vocabularies exist.
        files: A path, glob, folder, URI or table in memory, or a list of them.
        extend: Whether to keep the ids of existing files, and add new values after them.
        overwrite: Whether to replace existing files, which changes the ids.
        tpu: The slice to balance for, in place of the config's. It also balances smaller ones.
        num_threads: The threads that read. By default one for each CPU, up to 64.
        runner: The name of an Apache Beam runner. None counts in this process.
        beam_flags: The flags of its pipelines.
        filesystem: A `pyarrow.fs.FileSystem` that holds the files, in place of a URI.

    Returns:
        The figures, as `tpuinput vocabulary --json` prints them.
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
            "or --overwrite to replace it, which spoils any table that was trained on it."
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
