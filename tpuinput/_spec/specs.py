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
    """An embedding table.

    Attributes:
        name: Tells the table from the others. Features share a table by naming the same one.
        vocabulary_size: The number of rows. Valid ids are 0 to `vocabulary_size - 1`.
        dim: The length of one row.
        combiner: How the vectors of a sample's ids become one. `"sum"` adds them, each times its
            weight; `"mean"` divides that by the sum of the weights, and `"sqrtn"` by the root of
            the sum of their squares.
        vocabulary_digest: Set by a config, for a table with a vocabulary file. Limits files record
            it, since the order of the values decides each SparseCore's load.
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
    """One input of ids, and the rules that clean it.

    Cleaning removes `padding_id`, then applies `on_invalid`, then `truncate`.

    Attributes:
        table: The table the ids are looked up in.
        max_length: The most ids a row may keep, or None for any number.
        sequence: Whether the result is one vector a position, `[batch, max_length, dim]`, and not
            one vector a row. Needs `max_length`.
        truncate: What happens to a row with more than `max_length` ids: `"error"`,
            `"keep_first"` or `"keep_last"`.
        padding_id: An id that stands for no id. It may lie outside the table, as -1 does.
        on_invalid: What happens to an id outside the table: `"error"`, `"drop"`, or `"mod"` to
            take its remainder by the table's size.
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
            raise SpecError(f'truncate="{self.truncate}" needs max_length: the ids a row keeps.')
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
