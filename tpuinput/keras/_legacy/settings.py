"""The arguments of tf-keras's `TPUEmbedding`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

import tensorflow as tf
import tf_keras

from tpuinput._plan.limits import Limits
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import SpecError
from tpuinput._spec.topology import Topology
from tpuinput.keras._legacy.optimizers import check_optimizer
from tpuinput.keras._shared.settings import Settings
from tpuinput.tf._sparsecore.stacks import EmbeddingConfig

Initializer: TypeAlias = Callable[..., tf.Tensor] | str | None


@dataclass(eq=False, kw_only=True)
class LegacySettings(Settings):
    """Adds the arguments that go to TensorFlow's embedding classes."""

    limits: Mapping[str, Limits]
    pipeline_execution_with_tensor_core: bool
    sparse_core_embedding_config: EmbeddingConfig | None

    def __post_init__(self) -> None:
        super().__post_init__()
        for value in self.optimizers.values():
            check_optimizer(value)
        self.initializers = {k: tf_keras.initializers.get(v) for k, v in self.initializers.items()}
        unstacked = Plan(self.features, Topology(1, 1), global_batch_size=1, limits=self.limits)
        self.limits = dict(unstacked.limits)
        if self.plan is not None and self.limits:
            raise SpecError("The plan has the limits. Give the layer plan= or limits=, not both.")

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
