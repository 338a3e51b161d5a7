"""Tables and the features that look ids up in them."""

import reprlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, field

from tpuinput._spec import nest
from tpuinput._spec.checks import one_of, whole_number
from tpuinput._spec.errors import SpecError

COMBINERS = ("sum", "mean", "sqrtn")
TRUNCATE_MODES = ("error", "keep_first", "keep_last")
INVALID_MODES = ("error", "drop", "mod")


@dataclass(frozen=True)
class TableSpec:
    """An embedding table: its size, and how the vectors of a row's ids are combined.

    A row's vector is the weighted sum of its ids' vectors, divided as the combiner says:

    | Combiner | Divides the weighted sum by |
    |---|---|
    | `"sum"` | 1 |
    | `"mean"` | the sum of the row's weights |
    | `"sqrtn"` | the square root of the sum of their squares |

    Weights default to 1. An empty row, or a divisor of 0, gives a zero vector.

    Specs are frozen, hashable and picklable. `dataclasses.replace` makes a changed copy.

    Args:
        name: The table's name. Features share a table by using equal specs, and one name must
            not stand for two different tables.
        vocabulary_size: The number of rows in the table, at most 2³¹ - 1. Valid ids are 0 to
            `vocabulary_size - 1`.
        dim: The length of one embedding vector.
        combiner: `"sum"`, `"mean"` or `"sqrtn"`.
        vocabulary_digest: A fingerprint of the table's vocabulary file, which `load_config` sets.
            Limits files record it, because the order of the vocabulary decides each SparseCore's
            load.

    Raises:
        SpecError: The name is empty, a size is not a positive integer, or the combiner is unknown.

    Example:
        >>> import tpuinput
        >>> tpuinput.TableSpec("movies", vocabulary_size=10_000, dim=16)
        TableSpec(name='movies', vocabulary_size=10000, dim=16, combiner='mean')
    """

    name: str
    vocabulary_size: int
    dim: int
    combiner: str = "mean"
    vocabulary_digest: str = field(default="", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise SpecError(f"A table's name must be a non-empty string, not {self.name!r}.")
        for key in ("vocabulary_size", "dim"):
            number = whole_number(f'table "{self.name}": {key}', getattr(self, key))
            object.__setattr__(self, key, number)
        one_of(f'table "{self.name}": combiner', self.combiner, COMBINERS)


@dataclass(frozen=True)
class FeatureSpec:
    """One input of ids: the table that it is looked up in, and the rules that clean it.

    Cleaning has three steps, in this order:

    1. `padding_id` is removed wherever it appears. The ids after it move up, in a sequence too.
    2. `on_invalid` handles the ids outside the table. It sees all 64 bits of each id.
    3. `truncate` handles the rows that still have more than `max_length` ids.

    Args:
        table: The `TableSpec` that the ids are looked up in.
        max_length: The most ids that a row may keep, or None for any number.
        sequence: Whether a lookup gives one vector per position, `[batch, max_length, dim]`,
            instead of one per row, `[batch, dim]`. It needs `max_length`. Each position is
            combined like a row of one id, so only the `"sum"` combiner scales it by its weight.
        truncate: What to do with a row of more than `max_length` ids: `"error"`, `"keep_first"`
            or `"keep_last"`. The last two need `max_length`.
        padding_id: An id that means "no id". It may be outside the table, as -1 is.
        on_invalid: What to do with an id outside `[0, vocabulary_size)`: `"error"`, `"drop"`, or
            `"mod"` to use the id modulo `vocabulary_size`.

    Raises:
        SpecError: An argument has a wrong type or value, or `max_length` is needed and missing.

    Example:
        >>> import tpuinput
        >>> movies = tpuinput.TableSpec("movies", 100, 8)
        >>> history = tpuinput.FeatureSpec(
        ...     movies, padding_id=0, on_invalid="drop", max_length=2, truncate="keep_last"
        ... )
        >>> tpuinput.to_ids(history, [[0, 0, 7], [1, 2, 3, 500]]).tolist()
        [[7], [2, 3]]
    """

    table: TableSpec
    _: KW_ONLY
    max_length: int | None = None
    sequence: bool = False
    truncate: str = "error"
    padding_id: int | None = None
    on_invalid: str = "error"

    def __post_init__(self) -> None:
        if not isinstance(self.table, TableSpec):
            raise SpecError(
                f"A feature's table must be a TableSpec, not {reprlib.repr(self.table)}."
            )
        one_of("truncate", self.truncate, TRUNCATE_MODES)
        one_of("on_invalid", self.on_invalid, INVALID_MODES)
        if self.sequence not in (True, False):
            raise SpecError(f"sequence must be True or False, not {reprlib.repr(self.sequence)}.")
        object.__setattr__(self, "sequence", bool(self.sequence))
        if self.max_length is not None:
            object.__setattr__(self, "max_length", whole_number("max_length", self.max_length))
        elif self.sequence:
            raise SpecError("sequence=True needs max_length: it is the number of positions.")
        elif self.truncate != "error":
            raise SpecError(f'truncate="{self.truncate}" needs max_length, the most ids to keep.')
        if self.padding_id is not None:
            padding = whole_number(
                "padding_id", self.padding_id, minimum=-(2**63), maximum=2**64 - 1
            )
            object.__setattr__(self, "padding_id", padding)


Features = nest.Nest[FeatureSpec]


def samples_per_row(spec: FeatureSpec) -> int:
    """Returns the number of vectors that one row of the feature gives."""
    return spec.max_length if spec.sequence and spec.max_length else 1


def flatten_features(features: Features) -> tuple[nest.Structure, list[FeatureSpec]]:
    """Flattens a nest of `FeatureSpec`, and refuses anything else."""
    structure, specs = nest.flatten(features)
    if not specs:
        raise SpecError("There are no features. Pass a FeatureSpec, or a dict or list of them.")
    for path, spec in zip(structure.paths, specs, strict=True):
        if not isinstance(spec, FeatureSpec):
            hint = " Wrap it: FeatureSpec(table)." if isinstance(spec, TableSpec) else ""
            kind = type(spec).__name__
            if type(spec).__module__.startswith("jax_tpu_embedding"):
                kind = f"jax-tpu-embedding's {kind}"
                hint = " Pass tpuinput.jax.from_feature_specs(specs, tpu).features."
            raise SpecError(f'feature "{path}" must be a FeatureSpec, not {kind}.{hint}')
    path, count = Counter(structure.paths).most_common(1)[0]
    if count > 1:
        raise SpecError(f'{count} features have the path "{path}". Rename one of them.')
    return structure, specs


def tables_of(paths: Iterable[str], specs: Iterable[FeatureSpec]) -> dict[str, TableSpec]:
    """Returns the tables by name, in order of first use. One name must mean one table."""
    first: dict[str, tuple[str, TableSpec]] = {}
    for path, spec in zip(paths, specs, strict=True):
        first_path, table = first.setdefault(spec.table.name, (path, spec.table))
        if table != spec.table:
            raise SpecError(
                f'features "{first_path}" and "{path}" use different tables that are both named '
                f'"{table.name}": {table} and {spec.table}. Share one, or rename one.'
            )
    return {name: table for name, (_, table) in first.items()}
