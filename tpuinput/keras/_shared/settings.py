"""The arguments that a `TPUEmbedding` has in both versions of Keras."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tpuinput._pack.pack import check_packable
from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.checks import per_table, quoted, whole_number
from tpuinput._spec.errors import ShapeError, SpecError
from tpuinput._spec.specs import FeatureSpec, flatten_features, tables_of


class NotBuiltError(SpecError, AttributeError):
    """Also an `AttributeError`, because Keras reads every attribute of a layer when it saves."""


@dataclass(eq=False, kw_only=True)
class Settings:
    """A layer's checked arguments. Keras leaves a plain object alone, but wraps containers."""

    features: Any
    optimizer: Any  # As given. `optimizers` has each table's.
    initializer: Any
    plan: Plan | None
    per_core_batch_size: int | None
    cleaned: bool

    def __post_init__(self) -> None:
        if self.per_core_batch_size is not None:
            self.per_core_batch_size = whole_number("per_core_batch_size", self.per_core_batch_size)
        self.cleaned = bool(self.cleaned)
        self.structure, self.specs = flatten_features(self.features)
        self.features = self.structure.unflatten(self.specs)  # A copy, with no wrappers of Keras.
        self.tables = tables_of(self.structure.paths, self.specs)
        self.optimizers = per_table("optimizer", self.optimizer, self.tables, optional=())
        self.initializers = per_table("initializer", self.initializer, self.tables)
        if self.plan is not None:
            check_packable(self.plan)
            view = view_of(self.plan)
            if (view.paths, view.specs) != (self.structure.paths, tuple(self.specs)):
                raise SpecError(
                    "The plan is for other features than the layer's. Pass plan.features."
                )

    def matched(
        self, inputs: Any, weights: Any, *, some: bool
    ) -> list[tuple[str, FeatureSpec, Any, Any]]:
        """Returns each feature's path, spec, ids and weights. With `some`, any may be left out."""
        ids = self.structure.match(inputs, "the layer's input", optional=some)
        gains = self.structure.match(weights, "the weights", optional=True)
        given = list(zip(self.structure.paths, self.specs, ids, gains, strict=True))
        if some and not (given := [feature for feature in given if feature[2] is not None]):
            raise ShapeError(f"The layer's input has none of {quoted(self.structure.paths)}.")
        return given

    def nested(self, paths: Iterable[str], values: Iterable[Any]) -> Any:
        """Returns the values in the structure of the features, without those that have none."""
        by_path = dict(zip(paths, values, strict=True))
        nest = self.structure.unflatten(map(by_path.get, self.structure.paths))
        return nest if len(by_path) == len(self.structure.paths) else _without_gaps(nest)


def _without_gaps(nest: Any) -> Any:
    if not isinstance(nest, dict):
        return nest
    kept = ((key, _without_gaps(value)) for key, value in nest.items())
    return type(nest)((key, value) for key, value in kept if value is not None) or None


def vector_shape(spec: FeatureSpec, rows: Any) -> tuple[Any, ...]:
    """Returns the shape of a feature's vectors."""
    return (rows, *([spec.max_length] if spec.sequence else []), spec.table.dim)
