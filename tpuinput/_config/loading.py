"""Reads and checks a config file."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tpuinput._config import data_section, feature_sections
from tpuinput._config.data_section import DATA_KEYS
from tpuinput._config.feature_sections import Keys, Tables, place_of
from tpuinput._config.histories import section as history_section
from tpuinput._config.model import (
    Config,
    Data,
    FeatureSource,
    History,
    histories_of,
    sources_of,
    statistics_of,
)
from tpuinput._config.statistics import Statistics, read_statistics, with_figures
from tpuinput._config.syntax import (
    ORIGIN,
    TOP_KEYS,
    TomlValue,
    parse_toml,
    section_of,
    switch_of,
    text_of,
)
from tpuinput._config.vocabulary import Vocabulary, with_contents
from tpuinput._plan.plan import LAYOUTS, OVERFLOW_MODES, FrozenMap
from tpuinput._plan.stacking import explicit_groups
from tpuinput._spec.checks import one_of, whole_number
from tpuinput._spec.errors import SpecError, within
from tpuinput._spec.specs import TableSpec, flatten_features, tables_of
from tpuinput._spec.topology import Topology
from tpuinput._storage.documents import PathLike, check_version, exists, read_document
from tpuinput._storage.places import Place, shown

VERSION = 2  # Only `prepare` needs it: its ids follow the second rules for values.
MAX_CONFIG_BYTES = 4 * 2**20

_VOCABULARY_KEYS = ("vocabulary", "oov_buckets", "min_count", "max_size", "verbatim")
_TABLE_KEYS = ("vocabulary_size", "dim", "combiner", *_VOCABULARY_KEYS)

_Fill = Callable[[Vocabulary], Vocabulary]


def load_config(path: PathLike) -> Config:
    """Reads and checks a TOML config, with the vocabularies and statistics that it names.

    Those files are found relative to the config's folder. Side tables are read at their first use.
    A loaded config keeps what it read, so load it again after one of these files has changed.

    Args:
        path: The config's path or URI. The file may have up to 4 MiB and 32 levels, in UTF-8,
            UTF-16 or Latin-1.

    Returns:
        The `Config`.

    Raises:
        SpecError: The file cannot be read, is not TOML, or has an unknown key or a wrong value. Or
            a vocabulary or statistics file is missing or in another format. For an unknown key, the
            message suggests the nearest known one.

    Example:
        >>> import tpuinput
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> config.tpu, config.data.label, sorted(config.features)
        ('v5p-8', 'rating', ['movie', 'user'])
    """
    config = load_with(path, with_contents)
    if not (_needs_statistics(config) and (named := statistics_of(config))):
        return replace(config, _statistics=None)
    with within(shown(path)):
        return _with_statistics(config, read_statistics(named))


def load_with(path: PathLike, fill: _Fill) -> Config:
    """Loads a config for a tool that writes the files it names.

    `fill` reads each vocabulary's file, or does without. Any statistics file is only named.
    """
    text = read_document(path, "config", MAX_CONFIG_BYTES)
    with within(shown(path)):
        return _config(parse_toml(text), Place.of(path).parent, fill)


def as_config(config: Config | PathLike) -> Config:
    return config if isinstance(config, Config) else load_config(config)


def _config(top: dict[str, Any], folder: Place, fill: _Fill) -> Config:
    check_version("config", top.get("version", VERSION), VERSION)
    section_of(top, TOP_KEYS)
    sizes = {k: whole_number(k, top[k]) for k in ("global_batch_size", "num_hosts") if k in top}
    if "tpu" in top:
        Topology.from_name(top["tpu"], num_hosts=sizes.get("num_hosts"))
    one_of("on_overflow", top.setdefault("on_overflow", "error"), OVERFLOW_MODES)
    one_of("layout", top.setdefault("layout", "sliced"), LAYOUTS)
    with within("[data]"):
        section = dict(section_of(top.get("data", {}), [*DATA_KEYS, "dense_widths"]))
        widths, data = section.pop("dense_widths", None), data_section.data_of(section)
        widths = None if widths is None else data_section.widths_of(widths, data)
    with within("[features]"):
        groups = section_of(top.get("features") or {})
    sections = dict(feature_sections.sections_in(groups))
    tables = _tables(top.get("tables", {}), sections, folder, fill)
    if not sections:
        raise SpecError('There are no features. Add a [features.NAME] with table = "TABLE".')
    histories = history_section.histories_in(top.get("histories", {}))
    nest, sources = _features(sections, tables, data, histories)
    _check_padding_ids(sections, sources, folder)
    structure, specs = flatten_features(nest)

    stacking = top.get("stacking")
    if stacking not in (None, "auto"):
        # With SparseCores dims are padded, which is the most that any TPU lets stack.
        used = tables_of(structure.paths, specs)
        stacking = FrozenMap(explicit_groups(stacking, used, Topology(1, 1, 1)))
    named = None
    if data.statistics:
        named = Statistics(data.statistics, folder.resolve(section["statistics"]).full)
    config = Config(
        top.get("tpu"),
        sizes.get("num_hosts"),
        sizes.get("global_batch_size"),
        stacking,
        top["on_overflow"],
        top["layout"],
        data,
        structure,
        tuple(sources[path] for path in structure.paths),
        whole_number("replicate_below", top.get("replicate_below", 0), minimum=0),
        widths,
        _vocabularies=tuple((name, words) for name, (_, words) in tables.items() if words),
        _joins=data_section.joins_in(top.get("joins", {}), folder),
        _statistics=named,
        _histories=histories,
    )
    history_section.check_uses(config, is_prepared=ORIGIN in top)
    data_section.check_columns(config)
    if (user := _needs_statistics(config)) and not named:
        raise SpecError(
            f'{user} needs statistics. Add statistics = "statistics.json" under [data], and run '
            "`tpuinput statistics CONFIG FILE...`."
        )
    if ORIGIN in top:
        with within(f"[{ORIGIN}]"):
            origin = _origin(top[ORIGIN], config, folder, top.get("version", 1))
        if data.split_by and set(data.split_by) != set(origin.data.split_by):
            way_out = "Set it in the raw config, and prepare again."
            raise SpecError(f"split_by was fixed by tpuinput prepare. {way_out}")
        _check_prepared_padding_ids(config, origin)
        return replace(config, prepared_from=origin)
    return config


def _needs_statistics(config: Config) -> str:
    """Returns the first setting that needs them, or ""."""
    users = [f'quantiles of feature "{one.path}"' for one in sources_of(config) if one.quantiles]
    users += ['dense_transform = "standard"'] * ("standard" in config.data.transforms)
    return next(iter(users), "")


def _with_statistics(config: Config, statistics: Statistics) -> Config:
    """Takes the boundaries from it, and any dense widths. It must have each mean that is used."""
    statistics.check_missing(config.data.missing)
    sources = tuple(
        replace(one, boundaries=statistics.boundaries(one.columns[0], one.quantiles))
        if one.quantiles
        else one
        for one in sources_of(config)
    )
    for name, transform in zip(config.data.dense, config.data.transforms, strict=True):
        if transform == "standard":
            statistics.moments(name)
    widths, dense = config.dense_widths, config.data.dense
    if widths is None and statistics.dense.keys() >= set(dense):
        widths = tuple(len(statistics.dense[name].mean) for name in dense)
    return replace(config, _sources=sources, _dense_widths=widths, _statistics=statistics)


def _origin(section: TomlValue, config: Config, folder: Place, version: int) -> Config:
    """The model's features and tables, as the raw rows spell them. It opens no other file."""
    empty: dict[str, Any] = {"data": {}, "joins": {}, "tables": {}, "features": {}}
    empty |= {"histories": {}, "dense_widths": [], "statistics": {}}
    stored = empty | section_of(section, list(empty))
    data = data_section.data_of({"rules_version": version} | section_of(stored["data"], DATA_KEYS))
    histories = history_section.histories_in(stored["histories"])
    if histories != histories_of(config):
        raise SpecError(
            "[histories] was fixed by tpuinput prepare. Change it in the raw config, and prepare "
            "again."
        )
    sections, tables, vocabularies = {}, {}, {}
    for feature in sources_of(config):
        table, spelled = feature.spec.table, section_of(stored["features"]).get(feature.path)
        if words := section_of(section_of(stored["tables"]).get(table.name, {})):
            size = whole_number("size", words.get("size"), minimum=0)
            digest = text_of("digest", words.get("digest", ""))
            vocabularies[table.name] = replace(_vocabulary(words, folder), size=size, digest=digest)
        if spelled is None:
            raise SpecError(f'It has no feature "{feature.path}". Run tpuinput prepare again.')
        tables[table.name] = table, vocabularies.get(table.name)
        sections[tuple(feature.path.split("/"))] = section_of(spelled) | {"table": table.name}
    if not isinstance(stored["dense_widths"], list):
        raise SpecError("dense_widths must be a list.")
    origin = replace(
        config,
        data=data,
        _sources=tuple(history_section.sources_in(sections, tables, data, histories).values()),
        _dense_widths=tuple(whole_number("dense_widths", one) for one in stored["dense_widths"]),
        _vocabularies=tuple(vocabularies.items()),
        _joins=data_section.joins_in(stored["joins"], folder),
        _statistics=None,
    )
    if not _needs_statistics(origin):
        return origin
    figures = with_figures(Statistics(f"[{ORIGIN}.statistics]", ""), stored["statistics"])
    return _with_statistics(origin, figures)


def _features(
    sections: dict[Keys, dict[str, Any]], tables: Tables, data: Data, histories: tuple[History, ...]
) -> tuple[dict[str, Any], dict[str, FeatureSource]]:
    """Returns a nest of specs, and the features by path."""
    nest: dict[str, Any] = {}
    sources = history_section.sources_in(sections, tables, data, histories)
    for keys in sections:
        group = nest
        for name in keys[:-1]:
            group = group.setdefault(name, {})
        group[keys[-1]] = sources["/".join(keys)].spec
    return nest, sources


def _check_padding_ids(
    sections: dict[Keys, dict[str, Any]], sources: dict[str, FeatureSource], folder: Place
) -> None:
    for keys, section in sections.items():
        source = sources["/".join(keys)]
        with within(place_of(keys)):
            is_confirmed = feature_sections.confirms_padding_id(section)
            is_refused = not is_confirmed and feature_sections.removes_real_words(source)
            # An export's model was trained with the setting, so serving must apply it too.
            if is_refused and not exists(folder / "export.json"):
                raise feature_sections.padding_id_error(source)


def _check_prepared_padding_ids(config: Config, origin: Config) -> None:
    """Prepared ids are plain integers, so only the raw config shows where they came from."""
    for source in sources_of(config):
        spec, raw = source.of_event.spec, origin.sources[source.path]
        if feature_sections.pads_inside_table(spec) and not raw.reads_integers:
            raise SpecError(
                f'feature "{source.path}": padding_id = {spec.padding_id} would silently remove '
                "real values, since prepared data has no padding inside the table. Put back what "
                "tpuinput prepare wrote. To remove a value, list it under padding or missing in "
                "the raw config, and prepare again."
            )


def _tables(
    sections: TomlValue, features: dict[Keys, dict[str, Any]], folder: Place, fill: _Fill
) -> Tables:
    needs: dict[str, list[int | None]] = {}
    for keys, section in features.items():
        with within(place_of(keys)):
            rows = feature_sections.ids_given(section)
        needs.setdefault(str(section.get("table")), []).append(rows)
    # A table of buckets and time parts alone needs no vocabulary_size.
    sizes = {name: max(filter(None, rows)) for name, rows in needs.items() if all(rows)}
    with within("[tables]"):
        named = section_of(sections)
    return {name: _table(name, one, sizes.get(name), folder, fill) for name, one in named.items()}


def _table(
    name: str, section: TomlValue, known_size: int | None, folder: Place, fill: _Fill
) -> tuple[TableSpec, Vocabulary | None]:
    with within(f"[tables.{name}]"):
        settings, vocabulary = dict(section_of(section, _TABLE_KEYS)), None
        if given := {key: settings.pop(key) for key in _VOCABULARY_KEYS if key in settings}:
            vocabulary = fill(_vocabulary(given, folder))
            rows = vocabulary.oov_buckets + vocabulary.size
            size = settings.setdefault("vocabulary_size", max(rows, 1))
            if whole_number("vocabulary_size", size) < rows:
                raise SpecError(f"The vocabulary needs {rows} rows. Leave vocabulary_size out.")
            settings["vocabulary_digest"] = f"{vocabulary.oov_buckets}+{vocabulary.digest}"
        elif known_size:
            settings.setdefault("vocabulary_size", known_size)
        for key in ("vocabulary_size", "dim"):
            if key not in settings:
                raise SpecError(f"{key} is missing.")
    return TableSpec(name, **settings), vocabulary


def _vocabulary(section: dict[str, TomlValue], folder: Place) -> Vocabulary:
    if "vocabulary" not in section:
        raise SpecError(f'{next(iter(section))} is for a table with vocabulary = "FILE".')
    name, most = text_of("vocabulary", section["vocabulary"]), section.get("max_size")
    return Vocabulary(
        shown(name),
        folder.resolve(name).full,
        whole_number("oov_buckets", section.get("oov_buckets", 1), minimum=0),
        whole_number("min_count", section.get("min_count", 1)),
        None if most is None else whole_number("max_size", most),
        verbatim=switch_of("verbatim", section.get("verbatim", False)),
    )
