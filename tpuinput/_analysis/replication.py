"""Chooses a value of `replicate_below`."""

from collections.abc import Mapping
from typing import Any

from tpuinput._analysis.tallies import MOST_REPLICATED_BYTES, FeatureTally
from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config
from tpuinput._plan.memory import table_bytes
from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import members_of

_NOTABLE_SKEW = 2


def worth_replicating(
    config: Config, plan: Plan, features: Mapping[str, FeatureTally]
) -> dict[str, Any] | None:
    """Returns the least value that takes in each small table with notable skew, and its cost."""
    members = [member for stack in plan.stacks.values() for member in members_of(stack)]
    by_table: dict[str, Array] = {}
    for member in members:
        name = member.spec.table.name
        by_table[name] = by_table.get(name, 0) + features[member.path].loads
    # With few ids, chance alone gives the busiest SparseCore several times the mean.
    skews = {
        name: float(load.max() / load.mean())
        for name, load in by_table.items()
        if len(load) and load.max() > _NOTABLE_SKEW * load.mean() + 4 * load.mean() ** 0.5 + 4
    }
    tables = view_of(plan).tables
    sizes = sorted({tables[name].vocabulary_size for name in skews}, reverse=True)
    for size in sizes:
        chosen = [name for name in by_table if tables[name].vocabulary_size <= size]
        cost = sum(table_bytes(tables[name]) for name in chosen)
        if cost <= MOST_REPLICATED_BYTES and len(chosen) < len(by_table):
            copied = (one for one in members if one.spec.table.name in chosen)
            unbounded = (one.path for one in copied if not one.spec.max_length)
            widths = {path: max(features[path].most["length"], 1) for path in unbounded}
            listed = plan.stacking.values() if isinstance(plan.stacking, Mapping) else ()
            return {
                "below": size + 1,
                "tables": chosen,
                "skew": max(skews.get(name, 1) for name in chosen),
                "bytes_per_core": cost,
                "max_lengths": {
                    p: w for p, w in widths.items() if w > 1 or config.sources[p].separator
                },
                "to_unstack": [name for names in listed for name in names if name in chosen],
            }
    return None
