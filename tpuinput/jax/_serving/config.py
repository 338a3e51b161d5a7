"""The config that parses a served model's requests, checked against the export's tables."""

from collections.abc import Mapping
from dataclasses import replace

from tpuinput._batch.id_batch import Array
from tpuinput._config.columns import for_serving
from tpuinput._config.loading import load_config, load_with
from tpuinput._config.model import (
    Config,
    FeatureSource,
    dense_widths,
    joins_of,
    sources_of,
    statistics_of,
    with_dense_widths,
)
from tpuinput._config.vocabulary import Vocabulary, with_contents
from tpuinput._model.export_folder import ExportFolder
from tpuinput._spec.checks import quoted
from tpuinput._spec.errors import SpecError
from tpuinput._storage.documents import PathLike


def serving_config(
    export: ExportFolder, tables: Mapping[str, Array], given: Config | PathLike | None
) -> tuple[Config, tuple[str, ...]]:
    """Returns a config of raw requests, and the model's labels. `given` is for format 1."""
    if given is None:
        config, labels = _own_config(export), export.labels
    else:
        config = given if isinstance(given, Config) else _without_vocabularies(given)
        if not (labels := config.data.labels):
            raise unsuited(export, "the config has no label")
        config = _with_vocabularies(for_serving(config), export, tables)
        # Format 1 predates the second version of the rules for values, and records none.
        config = replace(config, data=replace(config.data, rules_version=1))
    _check_tables(export, config, tables)
    # The widths are fixed here, since the tower is compiled for one shape.
    return with_dense_widths(config, dense_widths(config)), labels


def unsuited(export: ExportFolder, reason: str) -> SpecError:
    """Returns the error for a config that the export's arrays do not fit."""
    if export.config:
        return export.damaged(reason)
    return SpecError(
        f'"{export.place}" does not suit this config: {reason}. Pass the one that it was trained '
        "with. If a dense column has several numbers, give dense_widths under [data]."
    )


def _own_config(export: ExportFolder) -> Config:
    path = export.file(export.config).full
    # For a missing file `load_config` would advise making a new one, which changes the scores.
    named = load_with(path, lambda vocabulary: vocabulary)
    names = [one.name for one in named.vocabularies.values()]
    names += [name for join in joins_of(named) for name in join.files]
    for name in filter(None, [*names, named.data.statistics]):
        export.file(name)
    return load_config(path)


def _without_vocabularies(path: PathLike) -> Config:
    """The config's own files may have changed since the export, or be gone."""
    config = load_with(path, lambda vocabulary: vocabulary)
    return load_config(path) if statistics_of(config) else config


def _with_vocabularies(config: Config, export: ExportFolder, tables: Mapping[str, Array]) -> Config:
    """Puts the export's in the place of the config's, with the sizes that their tables had."""
    words = {}
    for name, table in export.tables.items():
        if table.vocabulary and name in config.vocabularies:
            path = export.file(table.vocabulary).full
            named = Vocabulary(table.vocabulary, path, table.oov_buckets, 1, None, verbatim=True)
            words[name] = with_contents(named)

    def changed(source: FeatureSource) -> FeatureSource:
        if (name := source.spec.table.name) not in words:
            return source
        table = replace(source.spec.table, vocabulary_size=len(tables[name]))
        spec = replace(source.spec, table=table)
        return replace(source, spec=spec, vocabulary=source.vocabulary and words[name])

    sources, every = tuple(map(changed, sources_of(config))), config.vocabularies | words
    return replace(config, _sources=sources, _vocabularies=tuple(every.items()))


def _check_tables(export: ExportFolder, config: Config, tables: Mapping[str, Array]) -> None:
    specs = {source.spec.table.name: source.spec.table for source in sources_of(config)}
    if specs.keys() != tables.keys():
        names = f"the config's tables are {quoted(specs)}, and the exported ones {quoted(tables)}"
        raise unsuited(export, names)
    for name, spec in specs.items():
        stored, rows = export.tables[name], tables[name]
        for key, here, there in (
            ("the shape", [spec.vocabulary_size, spec.dim], list(rows.shape)),
            ("the combiner", spec.combiner, stored.combiner),
            ("a vocabulary", name in config.vocabularies, bool(stored.vocabulary)),
        ):
            if here != there:
                reason = f'table "{name}" has {key} = {here} in the config, and was exported with'
                raise unsuited(export, f"{reason} {there}")
        if words := config.vocabularies.get(name):
            has_changed = stored.vocabulary_digest not in ("", words.digest)
            if has_changed or words.oov_buckets + words.size > len(rows):
                raise export.damaged(f"{stored.vocabulary} has changed")
