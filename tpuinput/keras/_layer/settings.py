"""The arguments of a `TPUEmbedding`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf
import tf_keras

from tpuinput._pack.pack import check_packable
from tpuinput._plan.limits import Limits
from tpuinput._plan.plan import Plan, view_of
from tpuinput._spec.checks import per_table
from tpuinput._spec.errors import SpecError
from tpuinput._spec.specs import flatten_features, tables_of
from tpuinput._spec.topology import Topology
from tpuinput.keras._layer.optimizers import Optimizer, check_optimizer
from tpuinput.tf._sparsecore.stacks import EmbeddingConfig

Initializer: TypeAlias = Callable[..., tf.Tensor] | str | None


@dataclass(eq=False, kw_only=True)
class Settings:
    """A layer's checked arguments. Keras leaves a plain object alone, but wraps containers."""

    features: Any
    optimizer: Optimizer | Mapping[str, Optimizer]  # As given. `optimizers` has each table's.
    initializer: Initializer | Mapping[str, Initializer]
    limits: Mapping[str, Limits]
    plan: Plan | None
    per_core_batch_size: int | None
    cleaned: bool
    pipeline_execution_with_tensor_core: bool
    sparse_core_embedding_config: EmbeddingConfig | None

    def __post_init__(self) -> None:
        self.structure, self.specs = flatten_features(self.features)
        self.features = self.structure.unflatten(self.specs)  # A copy, with no wrappers of Keras.
        self.tables = tables_of(self.structure.paths, self.specs)
        self.optimizers = per_table("optimizer", self.optimizer, self.tables, optional=())
        for value in self.optimizers.values():
            check_optimizer(value)
        self.initializers = {
            name: tf_keras.initializers.get(value)
            for name, value in per_table("initializer", self.initializer, self.tables).items()
        }
        unstacked = Plan(self.features, Topology(1, 1), global_batch_size=1, limits=self.limits)
        self.limits = dict(unstacked.limits)
        if self.plan is not None:
            self._check_plan(self.plan)

    def check_rules_for_tpu(self) -> None:
        """Refuses settings with which a TPU would look up other ids than a CPU."""
        for path, spec in zip(self.structure.paths, self.specs, strict=True):
            only_refuses = spec.on_invalid == spec.truncate == "error" and spec.padding_id is None
            if not only_refuses and not self.cleaned:
                raise SpecError(
                    f'feature "{path}" has rules that change its ids, and a TPU takes ids as the '
                    "dataset gives them. Apply tpuinput.tf.clean(features) to the dataset, and "
                    "create the layer with cleaned=True."
                )

    def _check_plan(self, plan: Plan) -> None:
        check_packable(plan)
        if (view_of(plan).paths, view_of(plan).specs) != (self.structure.paths, tuple(self.specs)):
            raise SpecError("The plan is for other features than the layer's. Pass plan.features.")
        if self.limits:
            raise SpecError("The plan has the limits. Give the layer plan= or limits=, not both.")
