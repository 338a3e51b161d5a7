"""A plan that orders each stack's samples as a user's jax-tpu-embedding specs do.

A `Plan` orders the features of a stack by their place in the nest. For a table that is not
stacked, jax-tpu-embedding orders them by name. Buffers in the wrong order would give each feature
another feature's vectors.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tpuinput._pack.results import Packed
from tpuinput._plan.plan import FrozenMap, Plan
from tpuinput._plan.stack import Stack, lay_out, members_of
from tpuinput._spec.errors import SpecError


class IncompleteStack(Stack):
    """A stack whose specs leave room for the samples of a feature that the plan lacks."""


@dataclass(frozen=True, init=False, eq=False)
class ReorderedPlan(Plan):
    """The order is a field, so that `dataclasses.replace`, pickles and `==` all keep it."""

    sample_order: tuple[str, ...]  # The features' paths.
    incomplete_stacks: tuple[str, ...]

    def __init__(
        self, *, sample_order: tuple[str, ...], incomplete_stacks: tuple[str, ...], **fields: Any
    ) -> None:
        vars(self).update(sample_order=sample_order, incomplete_stacks=incomplete_stacks)
        super().__init__(**fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        ReorderedPlan.__init__(self, **state)

    @functools.cached_property
    def stacks(self) -> Mapping[str, Stack]:
        ranks, stacks = {path: rank for rank, path in enumerate(self.sample_order)}, {}
        for name, stack in super().stacks.items():
            members = sorted(members_of(stack), key=lambda one: ranks.get(one.path, len(ranks)))
            features = [(member.index, member.path, member.spec) for member in members]
            stacks[name] = lay_out(
                name, stack.tables, features, self.topology, self.per_core_batch_size
            )
            if name in self.incomplete_stacks:
                stacks[name] = IncompleteStack(**vars(stacks[name]))
        return FrozenMap(stacks)


def check_complete(packed: Packed) -> None:
    """Refuses buffers that do not fit the specs that their plan was made from."""
    for stack in getattr(packed, "_stacks", None) or ():  # Buffers made elsewhere have none.
        if type(stack) is IncompleteStack:
            raise SpecError(
                f'stack "{stack.name}": from_feature_specs was given only some of its features, so '
                "a lookup would return the wrong samples' vectors. Pass from_feature_specs all the "
                "features that were stacked or prepared together."
            )
