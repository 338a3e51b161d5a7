"""A `FeatureConfig` that remembers its plan, by which a layer made from our configs is known."""

import dataclasses
from typing import Any

import keras
import keras_rs

from tpuinput._plan.plan import Plan
from tpuinput._spec.specs import FeatureSpec
from tpuinput.keras._keras3.keras_rs import _compat


@dataclasses.dataclass(order=True)
class PlannedFeatureConfig(keras_rs.layers.FeatureConfig):  # type: ignore[misc]
    """The two added fields are not saved, so a saved model loads without tpuinput."""

    plan: Plan = dataclasses.field(compare=False, repr=False)
    spec: FeatureSpec = dataclasses.field(compare=False, repr=False)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return keras_rs.layers.FeatureConfig.from_config(config)

    @property
    def stack(self) -> str | None:
        """The name of the table's stack in the plan, or None for a replicated table."""
        stacks = self.plan.stacks.items()
        return next((name for name, stack in stacks if self.spec.table in stack.tables), None)

    @property
    def has_limits(self) -> bool:
        return self.stack in self.plan.limits


def planned_in(configs: Any) -> list[PlannedFeatureConfig]:
    """Returns those configs of a nest that `to_keras_rs_configs` made."""
    return [one for one in keras.tree.flatten(configs) if isinstance(one, PlannedFeatureConfig)]


def is_planned(layer: Any) -> bool:
    """Tells whether a layer is a `DistributedEmbedding` with any such config."""
    is_embedding = isinstance(layer, keras_rs.layers.DistributedEmbedding)
    return is_embedding and bool(planned_in(_compat.configs_of(layer)))
