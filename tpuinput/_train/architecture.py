"""What both frameworks build: embeddings, and above them a dense model, called the tower.

The built-in tower is one cross layer and then dense layers. --model gives another. For each label
a tower gives a logit, or the label itself.
"""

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


def embedding_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    """Returns by feature the shape of one row's vectors."""
    view = view_of(plan)
    return {
        path: (spec.max_length or 1, spec.table.dim) if spec.sequence else (spec.table.dim,)
        for path, spec in zip(view.paths, view.specs, strict=True)
    }


def model_arguments(job: Job) -> dict[str, int | dict[str, tuple[int, ...]]]:
    """Returns what the class or function of --model may ask for."""
    sizes = {"num_outputs": len(job.binary), "num_dense": sum(job.widths)}
    return {**sizes, "embedding_shapes": embedding_shapes(job.plan)}


def cross_rank(width: int) -> int | None:
    """Returns the rank of the cross layer's matrix, or None for a full one."""
    return _MAX_CROSS_RANK if width > 2 * _MAX_CROSS_RANK else None


def score_names(config: Config) -> list[str]:
    labels = config.data.labels
    return [f"{label}/score" for label in labels] if labels[1:] else ["score"]
