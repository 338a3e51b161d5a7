"""A loaded config: a job's features, and where in the data each one is."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tpuinput._batch.id_batch import Array
from tpuinput._config.counts import shares_of
from tpuinput._config.statistics import Statistics
from tpuinput._config.vocabulary import Vocabulary
from tpuinput._plan.plan import FrozenMap, Plan, view_of
from tpuinput._plan.stacking import Stacking
from tpuinput._spec.checks import suggest
from tpuinput._spec.errors import SpecError
from tpuinput._spec.nest import Structure
from tpuinput._spec.specs import FeatureSpec
from tpuinput._spec.topology import Topology

PARSES = ("int", "hex", "hash", "vocabulary", "int64_bytes")
TIME_PARTS = {"hour": 24, "weekday": 7, "day": 31, "month": 12}  # With the ids that each has.
TIME_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}  # In a second.
SEQUENCE_TYPES = ("int64", "float32")
SPLIT_COLUMN = "split/place"  # In prepared data.


@dataclass(frozen=True)
class Data:
    """The `[data]` section. None is a key that the config leaves out."""

    columns: tuple[str, ...] | None = None
    label: str | tuple[str, ...] | None = None
    dense: tuple[str, ...] = ()
    dense_transform: str | Mapping[str, str] = "none"
    delimiter: str | None = None
    encoding: str | None = None
    decimal: str = "."
    missing: tuple[str, ...] = ()
    skip_lines: int = 0
    quoting: bool | None = None
    strip_spaces: bool | str | None = None  # Text comes from `value_rules` alone.
    short_lines: str | None = None
    empty_lines: str | None = None
    hash_floats: str | None = None
    sample_weight: str | None = None
    keep: tuple[str, ...] = ()
    batched_records: bool | None = None
    backslash_escapes: bool | None = None
    header: bool | None = None
    partitions: tuple[str, ...] = ()
    hash_booleans: str | None = None
    optional: tuple[str, ...] = ()
    split_by: tuple[str, ...] = ()
    rules_version: int = 2  # It is 1 in a checkpoint up to format 2, and a prepared folder of 1.
    on_bad_row: str = "error"
    max_bad_rows: float | None = None
    time: str | None = None
    time_unit: str | None = None
    statistics: str | None = None
    sequences: tuple[str, ...] = ()
    sequence_types: Mapping[str, str] | None = None  # Once rows have been seen, it has them all.

    @property
    def skips_bad_rows(self) -> bool:
        """Whether a row that cannot be parsed is masked and counted."""
        return self.on_bad_row == "skip"

    @property
    def labels(self) -> tuple[str, ...]:
        """The label's columns, whether there is none, one or a list."""
        return _names(self.label)

    @property
    def transforms(self) -> tuple[str, ...]:
        """The transform of each dense column."""
        given = self.dense_transform
        return tuple(given if isinstance(given, str) else given.get(k, "none") for k in self.dense)


def value_rules(data: Data, *, is_text: bool) -> Data:
    """Returns the settings that cells are read by, which differ only under the first rules.

    Those kept spaces, but for text files in which most rows had them. Which it was is not stored,
    so there a hashed word with spaces is an "error" until the config says.
    """
    if data.rules_version > 1:
        return data
    spaces = "error" if data.strip_spaces is None else data.strip_spaces and "cells"
    return replace(
        data,
        strip_spaces=is_text and spaces,
        missing=data.missing * is_text,
        hash_floats=data.hash_floats or "as_written",
        hash_booleans=data.hash_booleans or "as_written",
    )


def missing_cell(data: Data) -> str:
    """Returns the pattern of what `missing` matched under the first rules: whole cells of text."""
    spaces = r"\s*" * bool(data.strip_spaces)
    return f"{spaces}(?:{'|'.join(map(re.escape, data.missing))}){spaces}"


def _names(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value or ()


@dataclass(frozen=True)
class FeatureSource:
    """Where one feature's ids are, and how they are written."""

    path: str
    spec: FeatureSpec
    column: str | tuple[str, ...]  # A cross has none.
    parse: str  # One of `PARSES`, or for a derived feature "buckets", "time" or "cross".
    separator: str  # Empty for one id a cell.
    weights: str | None
    padding: str | None = None
    lists: bool = True
    vocabulary: Vocabulary | None = None  # That of its table.
    has_steps: bool = False  # Whether it is a sequence in a feature list. Only the files tell.
    boundaries: tuple[float, ...] = ()  # Each is a float32. Under `quantiles`, the statistics'.
    quantiles: int | None = None
    time_part: str | None = None
    time_unit: str | None = None
    cross: tuple[str, ...] = ()  # The paths of other features.
    crosses_lists: bool = False  # Whether one of those is multivalent.
    # A feature of a history has the log's own names in `column` and `weights`. `event_spec` cleans
    # each event's ids, and `spec` then describes a row's whole history.
    history: str | None = None
    event_spec: FeatureSpec | None = None
    crosses_history: bool = False  # Whether it crosses a history's features with the row's own.

    @property
    def of_event(self) -> "FeatureSource":
        """For a feature of a history, the ordinary feature that gives one event's ids."""
        if self.event_spec is None:
            return self
        return replace(self, spec=self.event_spec, history=None, event_spec=None)

    def named(self, column: str) -> str:
        """Returns the config's name for one of its columns: "seen.movieId" for "movieId"."""
        return f"{self.history}.{column}" if self.history else column

    @property
    def columns(self) -> tuple[str, ...]:
        """The ids' columns, whether there is one or a list."""
        return _names(self.column)

    @property
    def is_multivalent(self) -> bool:
        """Whether the config itself says that a row may have several ids."""
        has_lists = bool(self.separator or self.columns[1:]) or self.parse == "int64_bytes"
        return has_lists or self.crosses_lists or bool(self.history)

    @property
    def is_weighted(self) -> bool:
        """Whether its ids come with weights. An empty step or event is an id of weight 0."""
        return bool(self.weights or self.has_steps or (self.history and self.spec.sequence))

    @property
    def reads_integers(self) -> bool:
        """Whether the cells are the ids themselves, and so may be outside the table."""
        return self.parse in ("int", "hex", "int64_bytes")

    @property
    def reads_words(self) -> bool:
        """Whether ids come from words, by a hash or a vocabulary."""
        return self.parse in ("hash", "vocabulary")


@dataclass(frozen=True)
class Join:
    """A `[joins.NAME]` section. Its files are listed when they are first read."""

    name: str
    files: tuple[str, ...] = field(compare=False)  # As the config gives them, less credentials.
    paths: tuple[str, ...] = field(repr=False)  # In full.
    keys: tuple[str, ...]  # Columns of the rows.
    side_keys: tuple[str, ...]  # The side table's column for each.
    layout: Data  # Only the keys that say how its files are laid out.
    # What its first use listed and read. The config keeps using that if the files change.
    held: dict[str, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    def own_name(self, column: str) -> str:
        """Returns the side table's name for a column: "genres" for "movies.genres"."""
        return column.removeprefix(f"{self.name}.")

    def __getstate__(self) -> dict[str, Any]:
        """A copy reads the files again, and keeps only what tells it that they are the same."""
        return vars(self) | {"held": {k: one for k, one in self.held.items() if k == "digests"}}


@dataclass(frozen=True)
class History:
    """A `[histories.NAME]` section."""

    name: str
    by: tuple[str, ...]
    length: int
    min_length: int
    where: Mapping[str, tuple[str | int | float, ...]]  # By column, the values that count.

    def own_name(self, column: str) -> str:
        """Returns the log's name for a column: "movies.year" for "seen.movies.year"."""
        return column.removeprefix(f"{self.name}.")

    @property
    def events_needed(self) -> int:
        """How far back a row must look."""
        return max(self.length, self.min_length)


@dataclass(frozen=True)
class Config:
    """A job's features and settings. `load_config` creates it.

    It is frozen, hashable and picklable. An unpickled copy reads its side tables again, and refuses
    any that have changed.

    Attributes:
        tpu: The TPU slice that the file names, such as `"v5p-8"`, or None.
        num_hosts: That slice's number of hosts, or None if the file leaves it to the name.
        global_batch_size: The number of rows in one step over all hosts, or None.
        stacking: Which tables share a stack: None, `"auto"`, or table names by stack.
        on_overflow: What `pack` does with a batch that exceeds the limits: `"error"`, `"drop"` or
            `"split"`.
        layout: The format of the buffers that `pack` writes: `"sliced"` or `"contiguous"`.
        replicate_below: A table with fewer rows than this is copied to every core, and not sharded.
        data: The `[data]` section, with an attribute for each key, such as `label` and `dense`.
        prepared_from: For a config that `prepare` wrote, the config of the raw data, or None.

    Example:
        >>> import tpuinput
        >>> config = tpuinput.load_config("configs/movielens.toml")
        >>> config.features["user"].table.vocabulary_size
        611
        >>> config.sources["movie"].column, config.sources["movie"].parse
        ('movieId', 'hash')
    """

    tpu: str | None
    num_hosts: int | None
    global_batch_size: int | None
    stacking: Stacking
    on_overflow: str
    layout: str
    data: Data
    _structure: Structure
    _sources: tuple[FeatureSource, ...]
    replicate_below: int = 0
    _dense_widths: tuple[int, ...] | None = None
    _vocabularies: tuple[tuple[str, Vocabulary], ...] = ()
    prepared_from: "Config | None" = None
    _binary_labels: tuple[str, ...] = ()
    _joins: tuple[Join, ...] = ()
    _statistics: Statistics | None = None
    _histories: tuple[History, ...] = ()
    _other_columns: tuple[tuple[str, str], ...] = ()  # Extra columns, each with what reads it.
    _float_sequences: bool = False
    _splits_by_keys: bool = False
    _inferred_floats: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (origin := state.get("prepared_from")) and "rules_version" not in vars(origin.data):
            state["prepared_from"] = replace(origin, data=replace(origin.data, rules_version=1))
        vars(self).update(state)

    @property
    def dense_widths(self) -> tuple[int, ...] | None:
        """How many numbers each dense column has, or None if the files' first rows decide."""
        return self._dense_widths

    @property
    def features(self) -> dict[str, Any]:
        """A `FeatureSpec` for each feature by name, in dicts nested as the file nests them."""
        features: dict[str, Any] = self._structure.unflatten(s.spec for s in self._sources)
        return features

    @property
    def sources(self) -> dict[str, FeatureSource]:
        """Where each feature is in the data, by path, such as `"user/history"`.

        Each value has the feature's `spec` and `vocabulary`, and an attribute for each of its keys,
        such as `column`, `parse`, `separator` and `weights`. With `quantiles`, `boundaries` has the
        values from the statistics file.
        """
        return {source.path: source for source in self._sources}

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        """Each vocabulary by table, with its `name`, `path`, `oov_buckets`, `size` and `digest`."""
        return dict(self._vocabularies)

    def sampling_probabilities(self, table: str) -> Array:
        """Returns each id's share of the occurrences that `tpuinput vocabulary` counted.

        A retrieval model that uses a batch's other items as negatives subtracts the logarithm of
        these from its scores, which is known as the logQ correction.

        Args:
            table: The name of a table that has a vocabulary.

        Returns:
            float32 `[vocabulary_size]`, with a sum of 1. An id that no counted row had gets 0.

        Raises:
            SpecError: The table has no vocabulary, or no counts were written for its current one.

        Example:
            >>> import pyarrow, tpuinput
            >>> path = "configs/movielens_vocabulary.toml"
            >>> rows = pyarrow.table(dict(userId=[7, 7, 7, 8], movieId=[1] * 4, rating=[5] * 4))
            >>> _ = tpuinput.build_vocabularies(path, rows)
            >>> tpuinput.load_config(path).sampling_probabilities("users").tolist()
            [0.0, 0.75, 0.25]
        """
        raw = self.prepared_from or self
        users = {one.spec.table.name: one for one in sources_of(raw) if one.vocabulary}
        if table not in users:
            raise SpecError(
                f'There is no table "{table}" with a vocabulary, and only such a table\'s values '
                f"are counted.{suggest(table, users)}"
            )
        return shares_of(raw.vocabularies[table], users[table].spec.table.vocabulary_size)

    def plan(
        self,
        tpu: str | None = None,
        *,
        num_hosts: int | None = None,
        topology: Topology | None = None,
        global_batch_size: int | None = None,
        **options: Any,
    ) -> Plan:
        """Returns the `Plan` for these features. Each argument overrides the file's setting.

        Args:
            tpu: A TPU slice, such as `"v5p-32"`.
            num_hosts: The slice's number of hosts, where its name does not determine that.
            topology: A `Topology`, in place of `tpu` and `num_hosts`.
            global_batch_size: The number of rows in one step, over all hosts.
            **options: Other arguments of `Plan`: `limits`, `stacking`, `on_overflow`, `layout` and
                `replicate_below`.

        Returns:
            The plan. It has no limits unless you pass them; `profile` or `load_limits` adds them.

        Raises:
            SpecError: Neither the file nor the arguments give a TPU or a batch size, or a feature
                with several ids a row has a replicated table and no `max_length`.
            ShapeError: The batch does not divide evenly over the cores.

        Example:
            >>> import tpuinput
            >>> config = tpuinput.load_config("configs/movielens.toml")
            >>> config.plan().per_core_batch_size
            256
            >>> config.plan("v6e-16", global_batch_size=4096).per_host_batch_size
            1024
        """
        if topology is None:
            name = self.tpu if tpu is None else tpu
            if name is None:
                raise SpecError('No TPU is named. Put tpu = "v5p-8" in the config, or pass tpu.')
            if num_hosts is None and name == self.tpu:
                num_hosts = self.num_hosts
            topology = Topology.from_name(name, num_hosts=num_hosts)
        elif tpu is not None or num_hosts is not None:
            raise SpecError("Pass a tpu name or a topology, not both.")
        if global_batch_size is None:
            global_batch_size = self.global_batch_size
        if global_batch_size is None:
            raise SpecError("There is no global_batch_size. Put one in the config, or pass it.")
        keys = ("stacking", "on_overflow", "layout", "replicate_below")
        settings = {key: getattr(self, key) for key in keys} | options
        plan = Plan(self.features, topology, global_batch_size=global_batch_size, **settings)
        for leaf, path, _ in view_of(plan).replicated:
            if self._sources[leaf].is_multivalent and not self._sources[leaf].spec.max_length:
                raise SpecError(
                    f'feature "{path}" has rows of any length, and a table under replicate_below '
                    "needs a fixed width. Give it a max_length, with truncate if a row or a "
                    "request may be longer; or lower replicate_below.",
                    path=path,
                )
        return plan


def sources_of(config: Config) -> tuple[FeatureSource, ...]:
    """Returns each feature's source, in leaf order."""
    return config._sources  # noqa: SLF001


def vocabularies_of(config: Config) -> dict[str, Vocabulary]:
    """Returns by table the vocabularies that features look their words up in."""
    return {one.spec.table.name: one.vocabulary for one in sources_of(config) if one.vocabulary}


def with_sources(config: Config, sources: Iterable[FeatureSource]) -> Config:
    return replace(config, _sources=tuple(sources))


def joins_of(config: Config) -> tuple[Join, ...]:
    return config._joins  # noqa: SLF001


def with_joins(config: Config, joins: Iterable[Join]) -> Config:
    return replace(config, _joins=tuple(joins))


def histories_of(config: Config) -> tuple[History, ...]:
    return config._histories  # noqa: SLF001


def with_histories(config: Config, histories: Iterable[History]) -> Config:
    return replace(config, _histories=tuple(histories))


def is_raw_log(config: Config) -> bool:
    """Tells whether it cuts histories from files that were not prepared."""
    return bool(histories_of(config)) and not config.prepared_from


def is_prepared_log(config: Config) -> bool:
    return bool(histories_of(config) and config.prepared_from)


def other_columns(config: Config) -> dict[str, str]:
    """Returns the columns that are read beside the config's own, each with its user in words."""
    return dict(config._other_columns)  # noqa: SLF001


def with_other_columns(config: Config, users: Mapping[str, str]) -> Config:
    return replace(config, _other_columns=tuple(users.items()))


def detached(config: Config) -> Config:
    """Returns an equal config that holds no side table, for a cache to keep."""
    if config.prepared_from:
        config = replace(config, prepared_from=detached(config.prepared_from))
    return with_joins(config, map(replace, joins_of(config)))


def statistics_of(config: Config) -> Statistics | None:
    """Returns the statistics file, if a feature or a dense column needs it."""
    return config._statistics  # noqa: SLF001


def dense_widths(config: Config) -> tuple[int, ...]:
    """Returns the numbers that each dense column has in a row."""
    return config._dense_widths or (1,) * len(config.data.dense)  # noqa: SLF001


def with_dense_widths(config: Config, widths: tuple[int, ...]) -> Config:
    return replace(config, _dense_widths=widths)


def binary_labels(config: Config) -> tuple[str, ...]:
    """Returns the label columns in which a value outside 0 to 1 is bad. The trainer sets them."""
    return config._binary_labels  # noqa: SLF001


def with_binary_labels(config: Config, labels: Iterable[str]) -> Config:
    return replace(config, _binary_labels=tuple(labels))


def with_sequence_types(config: Config, found: Mapping[str, str]) -> Config:
    """Gives these inferred types to the sequences for which the config states none."""
    data, stated = config.data, config.data.sequence_types or {}
    types = {k: kind for k, kind in found.items() if k in data.sequences and k not in stated}
    floats = (*inferred_floats(config), *(k for k, kind in types.items() if kind == "float32"))
    data = replace(data, sequence_types=FrozenMap({**types, **stated}) or None)
    return replace(config, data=data, _inferred_floats=floats)


def inferred_floats(config: Config) -> tuple[str, ...]:
    """Returns the sequences that are float32 by inference, and not by the user's choice."""
    return config._inferred_floats  # noqa: SLF001


def has_float_sequences(config: Config) -> bool:
    """Tells whether batches have `"sequences"` as the trainer's models take them."""
    return config._float_sequences  # noqa: SLF001


def with_float_sequences(config: Config) -> Config:
    return replace(config, _float_sequences=True) if config.data.sequences else config


def splits_by_keys(config: Config) -> bool:
    """Tells whether `split_by` reads its columns as a history's `by` does."""
    return config._splits_by_keys  # noqa: SLF001


def with_split_by_keys(config: Config) -> Config:
    return replace(config, _splits_by_keys=True)


def structure_of(config: Config) -> Structure:
    return config._structure  # noqa: SLF001


def check_plan_of(config: Config, plan: Plan) -> None:
    """Refuses a plan whose features are not the config's."""
    planned = dict(zip(view_of(plan).paths, view_of(plan).specs, strict=True))
    configured = {source.path: source.spec for source in sources_of(config)}
    for path in configured | planned:
        if planned.get(path) != configured.get(path):
            raise SpecError(
                f'feature "{path}" is not the same in the plan as in the config. Make the plan '
                "with config.plan().",
                path=path,
            )
