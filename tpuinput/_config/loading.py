"""Reads and checks a config file."""

import codecs
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from tpuinput._config import model
from tpuinput._config.model import PARSES, Config, Data, FeatureSource, sources_of
from tpuinput._config.syntax import TomlValue, parse_toml
from tpuinput._config.vocabulary import Vocabulary, with_contents
from tpuinput._plan.plan import LAYOUTS, OVERFLOW_MODES, FrozenMap
from tpuinput._plan.stacking import explicit_groups
from tpuinput._spec.checks import one_of, quoted, suggest, whole_number
from tpuinput._spec.errors import SpecError, within
from tpuinput._spec.nest import MAX_DEPTH
from tpuinput._spec.specs import Features, FeatureSpec, TableSpec, flatten_features, tables_of
from tpuinput._spec.topology import Topology
from tpuinput._storage.documents import PathLike, check_version, read_document
from tpuinput._storage.places import Place, shown

VERSION = 2  # Only `prepare` needs it: its ids follow the second rules for values.
ORIGIN = "prepared_from"
MAX_CONFIG_BYTES = 4 * 2**20

_PLAN_KEYS = ("global_batch_size", "tpu", "num_hosts", "stacking", "on_overflow", "layout")
_TOP_KEYS = ("version", *_PLAN_KEYS, "replicate_below", "data", "tables", "features", ORIGIN)
_VOCABULARY_KEYS = ("vocabulary", "oov_buckets", "min_count", "max_size", "verbatim")
_TABLE_KEYS = ("vocabulary_size", "dim", "combiner", *_VOCABULARY_KEYS)
_SPEC_KEYS = tuple(field.name for field in fields(FeatureSpec))
DATA_KEYS = tuple(field.name for field in fields(Data))
SOURCE_KEYS = ("column", "parse", "separator", "weights", "padding", "lists")

_Tables = Mapping[str, tuple[TableSpec, Vocabulary | None]]


def load_config(path: PathLike) -> Config:
    """Reads and checks a TOML config, at a path or a URI.

    Raises:
        SpecError: The file cannot be read, is no TOML, or holds an unknown key or a wrong value.
    """
    return load_with(path, with_contents)


def load_with(path: PathLike, fill: Callable[[Vocabulary], Vocabulary]) -> Config:
    """Is `load_config`, where `fill` reads each vocabulary's file, or does without."""
    text = read_document(path, "config", MAX_CONFIG_BYTES)
    with within(shown(path)):
        return _config(parse_toml(text), Place.of(path).parent, fill)


def as_config(config: Config | PathLike) -> Config:
    return config if isinstance(config, Config) else load_config(config)


def _section(value: TomlValue, known: Sequence[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SpecError(f"This must be a section of keys, not {reprlib.repr(value)}.")
    for key in value:
        if known and key not in known:
            hint = suggest(key, known)
            if key in _TOP_KEYS:
                hint = " It belongs at the top of the file, above the first [section]."
            raise SpecError(f'There is no key "{key}".{hint} The keys are {quoted(known, 24)}.')
    return value


def _text(key: str, value: TomlValue) -> str:
    if not isinstance(value, str) or not value:
        raise SpecError(f"{key} must be text in quotes, and not empty; found {value!r:.60}.")
    return value


def _texts(key: str, value: TomlValue) -> tuple[str, ...]:
    if not isinstance(value, list):
        raise SpecError(f'{key} must be a list, as in ["a", "b"], not {reprlib.repr(value)}.')
    texts = tuple(_text(f"each of {key}", item) for item in value)
    for name, count in Counter(texts).most_common(1):
        if count > 1:
            raise SpecError(f'{key} lists "{name}" {count} times. Give each name once.')
    return texts


def _one_or_more(key: str, value: TomlValue) -> str | tuple[str, ...]:
    return _texts(key, value) if isinstance(value, list) and value else _text(key, value)


def _switch(key: str, value: TomlValue) -> bool:
    if not isinstance(value, bool):
        raise SpecError(f"{key} must be true or false, not {reprlib.repr(value)}.")
    return value


def _config(top: dict[str, Any], folder: Place, fill: Callable[[Vocabulary], Vocabulary]) -> Config:
    check_version("config", top.get("version", VERSION), VERSION)
    _section(top, _TOP_KEYS)
    sizes = {k: whole_number(k, top[k]) for k in ("global_batch_size", "num_hosts") if k in top}
    if "tpu" in top:
        Topology.from_name(top["tpu"], num_hosts=sizes.get("num_hosts"))
    one_of("on_overflow", top.setdefault("on_overflow", "error"), OVERFLOW_MODES)
    one_of("layout", top.setdefault("layout", "sliced"), LAYOUTS)
    with within("[data]"):
        section = dict(_section(top.get("data", {}), [*DATA_KEYS, "dense_widths"]))
        widths, data = section.pop("dense_widths", None), _data(section)
        if widths is not None:
            widths = _section(widths, data.dense or ["NAME"])
            widths = tuple(whole_number(k, widths.get(k, 1), maximum=2**20) for k in data.dense)
    with within("[tables]"):
        sections = _section(top.get("tables", {}))
    tables = {name: _table(name, section, folder, fill) for name, section in sections.items()}
    if not top.get("features"):
        raise SpecError('There are no features. Add a [features.NAME] with table = "TABLE".')
    sources: dict[str, FeatureSource] = {}
    with within("[features]"):
        groups = _section(top["features"])
    structure, specs = flatten_features(_features(groups, (), tables, sources))

    stacking = top.get("stacking")
    if stacking not in (None, "auto"):
        # With SparseCores dims are padded, which is the most that any TPU lets stack.
        used = tables_of(structure.paths, specs)
        stacking = FrozenMap(explicit_groups(stacking, used, Topology(1, 1, 1)))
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
    )
    listed = {*(data.columns or ()), *data.partitions, *data.optional}
    for name, user in model.needed_columns(config).items():
        if data.columns and not {name, model.position_in(name)[0]} & listed:
            raise SpecError(
                f'[data] columns has no "{name}", for {user}.{suggest(name, data.columns)} '
                "If it comes from the folders' names, list it under partitions."
            )
    if ORIGIN in top:
        with within(f"[{ORIGIN}]"):
            origin = _origin(top[ORIGIN], config, folder, top.get("version", 1))
        if data.split_by and set(data.split_by) != set(origin.data.split_by):
            way_out = "Set it in the first config, and prepare again."
            raise SpecError(f"split_by was fixed by tpuinput prepare. {way_out}")
        return replace(config, prepared_from=origin)
    return config


def _origin(section: TomlValue, config: Config, folder: Place, version: int) -> Config:
    """The model's features and tables, as the raw rows spell them. It opens no vocabulary."""
    empty: dict[str, Any] = {"data": {}, "tables": {}, "features": {}, "dense_widths": []}
    stored = empty | _section(section, list(empty))
    sources, vocabularies = [], {}
    for feature in sources_of(config):
        table, spelled = feature.spec.table, _section(stored["features"]).get(feature.path)
        if words := _section(_section(stored["tables"]).get(table.name, {})):
            size = whole_number("size", words.get("size"), minimum=0)
            digest = _text("digest", words.get("digest", ""))
            vocabularies[table.name] = replace(_vocabulary(words, folder), size=size, digest=digest)
        if spelled is None:
            raise SpecError(f'It has no feature "{feature.path}". Run tpuinput prepare again.')
        tables = {table.name: (table, vocabularies.get(table.name))}
        keys = tuple(feature.path.split("/"))
        sources.append(_source(keys, _section(spelled) | {"table": table.name}, tables))
    if not isinstance(stored["dense_widths"], list):
        raise SpecError("dense_widths must be a list.")
    return replace(
        config,
        data=_data({"rules_version": version} | _section(stored["data"], DATA_KEYS)),
        _sources=tuple(sources),
        _dense_widths=tuple(whole_number("dense_widths", one) for one in stored["dense_widths"]),
        _vocabularies=tuple(vocabularies.items()),
    )


def _data(section: dict[str, Any]) -> Data:
    settings = dict(section)
    choices = {
        "dense_transform": ("none", "log1p"),
        "decimal": (".", ","),
        "short_lines": ("pad", "error"),
        "empty_lines": ("skip", "keep"),
        "hash_floats": ("as_integers", "as_written"),
        "hash_booleans": ("as_integers", "as_written"),
        "on_bad_row": ("error", "skip"),
    }
    for key, value in section.items():
        if key in choices:
            one_of(key, value, choices[key])
        elif key in ("columns", "dense", "missing", "keep", "partitions", "optional", "split_by"):
            settings[key] = _texts(key, value)
        elif key == "label":
            settings[key] = _one_or_more(key, value)
        elif key in ("quoting", "strip_spaces", "batched_records", "backslash_escapes", "header"):
            _switch(key, value)
        elif key == "rules_version":
            whole_number(key, value, maximum=2)
        elif key == "max_bad_rows":
            if type(value) not in (int, float) or not 0 <= value <= 1:
                found = reprlib.repr(value)
                raise SpecError(f"{key} must be a share from 0 to 1, such as 0.01, not {found}.")
        elif key == "skip_lines":
            whole_number(key, value, minimum=0, maximum=1000)
        else:
            _text(key, value)
    data = Data(**settings)
    if data.columns == ():
        raise SpecError("columns is empty. List the file's columns, or leave the key out.")
    if data.delimiter == "\\t":
        raise SpecError('Write a tab in double quotes: delimiter = "\\t".')
    if data.delimiter and re.search('["\r\n\0]', data.delimiter):
        raise SpecError(f"delimiter cannot hold a quote or a line end; found {data.delimiter!r}.")
    try:
        "".encode(data.encoding or "utf-8")
        codecs.getincrementaldecoder(data.encoding or "utf-8")
    except (LookupError, ValueError):
        raise SpecError(
            f'There is no encoding "{data.encoding}". Use a name such as "utf-8" or "shift_jis".'
        ) from None
    return data


def _table(
    name: str, section: TomlValue, folder: Place, fill: Callable[[Vocabulary], Vocabulary]
) -> tuple[TableSpec, Vocabulary | None]:
    with within(f"[tables.{name}]"):
        settings, vocabulary = dict(_section(section, _TABLE_KEYS)), None
        if given := {key: settings.pop(key) for key in _VOCABULARY_KEYS if key in settings}:
            vocabulary = fill(_vocabulary(given, folder))
            rows = vocabulary.oov_buckets + vocabulary.size
            size = settings.setdefault("vocabulary_size", max(rows, 1))
            if whole_number("vocabulary_size", size) < rows:
                raise SpecError(f"The vocabulary needs {rows} rows. Leave vocabulary_size out.")
            settings["vocabulary_digest"] = f"{vocabulary.oov_buckets}+{vocabulary.digest}"
        for key in ("vocabulary_size", "dim"):
            if key not in settings:
                raise SpecError(f"{key} is missing.")
    return TableSpec(name, **settings), vocabulary


def _vocabulary(section: dict[str, TomlValue], folder: Place) -> Vocabulary:
    if "vocabulary" not in section:
        raise SpecError(f'{next(iter(section))} is for a table with vocabulary = "FILE".')
    name, most = _text("vocabulary", section["vocabulary"]), section.get("max_size")
    return Vocabulary(
        shown(name),
        folder.resolve(name).full,
        whole_number("oov_buckets", section.get("oov_buckets", 1), minimum=0),
        whole_number("min_count", section.get("min_count", 1)),
        None if most is None else whole_number("max_size", most),
        verbatim=_switch("verbatim", section.get("verbatim", False)),
    )


def _features(
    group: dict[str, TomlValue],
    parents: tuple[str, ...],
    tables: _Tables,
    sources: dict[str, FeatureSource],
) -> dict[str, Features]:
    """Returns a nest of specs, and adds each feature to `sources`."""
    if len(parents) == MAX_DEPTH:
        raise SpecError(f"Features may be at most {MAX_DEPTH} levels deep.")
    nest: dict[str, Features] = {}
    for name, section in group.items():
        keys = (*parents, name)
        inner = section if isinstance(section, dict) else {}
        if inner and all(isinstance(value, dict) for value in inner.values()):
            nest[name] = _features(inner, keys, tables, sources)
            continue
        with within(f"[features.{'.'.join(keys)}]"):
            source = _source(keys, _section(section, _SPEC_KEYS + SOURCE_KEYS), tables)
            if "padding" not in inner:
                _check_padding_id(source)
        sources[source.path], nest[name] = source, source.spec
    return nest


def _check_padding_id(source: FeatureSource) -> None:
    number, size = source.spec.padding_id, source.spec.table.vocabulary_size
    if source.reads_words and number is not None and 0 <= number < size:
        raise SpecError(
            f"padding_id = {number} would remove whichever words get that id, and keep the word "
            f'"{number}". In its place, give the padding\'s own text: padding = "{number}". If the '
            "id is what you mean, as for a model trained so, add padding = false."
        )


def _source(keys: tuple[str, ...], section: dict[str, Any], tables: _Tables) -> FeatureSource:
    if "table" not in section:
        raise SpecError(f"table is missing. The tables are {quoted(tables) or 'none'}.")
    plain = ["table", "parse", "separator", "weights"]
    plain += ["padding"] * (section.get("padding") is not False)
    texts = {key: _text(key, section[key]) for key in plain if key in section}
    table = texts["table"]
    if table not in tables:
        raise SpecError(
            f'There is no table "{table}".{suggest(table, tables)} '
            f"Add [tables.{table}] with vocabulary_size and dim."
        )
    table_spec, vocabulary = tables[table]
    one_of("parse", texts.setdefault("parse", "vocabulary" if vocabulary else "int"), PARSES)
    if texts["parse"] == "vocabulary" and not vocabulary:
        raise SpecError(f'parse = "vocabulary" needs vocabulary = "FILE" under [tables.{table}].')
    if texts["parse"] == "hash" and vocabulary:
        raise SpecError(f'Hashes would fall on table "{table}"\'s vocabulary. Leave parse out.')
    if re.search("[0-9a-fA-F]" if texts["parse"] == "hex" else "[0-9]", texts.get("separator", "")):
        raise SpecError(f"separator cannot hold a digit; found {texts['separator']!r}.")
    if "padding" in texts and texts["parse"] not in ("hash", "vocabulary"):
        raise SpecError(f'padding is for words. With parse = "{texts["parse"]}", set padding_id.')
    spec = FeatureSpec(table_spec, **{k: section[k] for k in _SPEC_KEYS[1:] if k in section})
    return FeatureSource(
        "/".join(keys),
        spec,
        _one_or_more("column", section.get("column", keys[-1])),
        texts["parse"],
        texts.get("separator", ""),
        texts.get("weights"),
        texts.get("padding"),
        _switch("lists", section.get("lists", True)),
        vocabulary if texts["parse"] == "vocabulary" else None,
    )
