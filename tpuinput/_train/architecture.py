"""What both frameworks build: embeddings, and above them a dense model, called the tower.

The built-in tower is one cross layer and then dense layers. --model gives another.
"""

import dataclasses

from tpuinput import Config, Plan
from tpuinput._plan.plan import view_of
from tpuinput._train.job.job import Job

INITIAL_STDDEV = 0.05  # Of the tables and the cross layer.
TOWER_ACCUMULATOR = 0.1
# Gradients are means over the global batch, so a table's are tiny. From Adagrad's usual 0.1, the
# tables would hardly move.
TABLE_ACCUMULATOR = 1e-4
# At a ReLU's kink, a rounding error flips a gradient, and 1 and 8 replicas drift apart.
ACTIVATION = "swish"
_MAX_CROSS_RANK = 128


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that decides a model. For each label it gives a logit, or the label itself."""

    plan: Plan
    binary: tuple[bool, ...]  # For each label.
    hidden_units: tuple[int, ...]
    learning_rate: float
    seed: int
    num_dense: int
    weighted: bool = False  # Whether batches have sample weights.
    model: str | None = None  # --model

    @classmethod
    def of(cls, job: Job) -> "Architecture":
        return cls(
            job.plan,
            job.binary,
            job.hidden_units,
            job.options.learning_rate,
            job.options.seed,
            sum(job.widths),
            bool(job.config.data.sample_weight),
            job.options.model,
        )

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, ...]]:
        """By feature, the shape of one row's vectors."""
        view = view_of(self.plan)
        return {
            path: (spec.max_length or 1, spec.table.dim) if spec.sequence else (spec.table.dim,)
            for path, spec in zip(view.paths, view.specs, strict=True)
        }

    @property
    def model_arguments(self) -> dict[str, int | dict[str, tuple[int, ...]]]:
        """What the class or function of --model may ask for."""
        return {
            "num_outputs": len(self.binary),
            "num_dense": self.num_dense,
            "embedding_shapes": self.embedding_shapes,
        }


def cross_rank(width: int) -> int | None:
    """Returns the rank of the cross layer's matrix, or None for a full one."""
    return _MAX_CROSS_RANK if width > 2 * _MAX_CROSS_RANK else None


def score_names(config: Config) -> list[str]:
    """Returns the name of each label's score."""
    labels = config.data.labels
    return [f"{label}/score" for label in labels] if labels[1:] else ["score"]
