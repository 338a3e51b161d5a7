"""The op's errors, with blanks for what only the op knows. op/refusals.cc fills them in."""

from collections.abc import Sequence

from tpuinput._plan.stack import Stack, in_leaf_order, members_of
from tpuinput._spec import rules
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.errors import BatchError, CapacityError, Error, ShapeError

_A, _B, _C, _D = (f"\x1f{digit}" for digit in range(4))


def wrong_rows(path: str, rows: object, size: int) -> rules.Parts:
    return [
        *(f'"{path}" has ', rows, " rows, but pack takes a whole host's batch, and "),
        f"per_host_batch_size is {size}. Use tpuinput.tf.batch(dataset, {size}, "
        'remainder="pad") and masked=True, or remainder="drop".',
    ]


def sentences_of(stacks: Sequence[Stack], split: bool) -> list[str]:
    """Returns each key, and then its sentence."""
    said = {
        "setup": "The kernel refused its input. Did another thread write to it?",
        "negative": rules.joined(rules.may_be_padding(_A)),
        "no_table": rules.joined(rules.fits_no_table()),
        "needs_rows": rules.joined(rules.needs_rows(_A)),
        "others": rules.joined(rules.more_outside(_A)),
        "ids": rules.passes_limit("max_ids_per_partition", _A, _B),
        "unique": rules.passes_limit("max_unique_ids_per_partition", _A, _B),
        "buffer": rules.passes_limit(rules.OUR_TERMS.buffer_size, _A, _B),
    }

    def say(key: str, number: int, kind: type[Error], *parts: object) -> None:
        said[f"{key}{number}"] = f"tpuinput.{kind.__name__}: {rules.joined(list(parts))}"

    members = in_leaf_order(stacks)
    size = members[0].per_host_batch_size
    say("rows", len(members), ShapeError, *wrong_rows("the mask", _A, size))
    for leaf, member in enumerate(members):
        spec, place = member.spec, rules.place_in_batch(member.path, _A)
        say("rows", leaf, ShapeError, *wrong_rows(member.path, _A, size))
        say(
            "offsets",
            leaf,
            BatchError,
            *place,
            "its row splits decrease, or point outside the values.",
        )
        say("weight", leaf, BatchError, *place, *rules.infinite_weight(_B))
        say("outside", leaf, BatchError, *place, *rules.outside_table(spec, _B, [_C], [_D]))
        say("long", leaf, BatchError, *place, *rules.too_long(spec, _B, _C))
    for at, stack in enumerate(stacks):
        room = rules.how_to_make_room(split)
        say("overflow", at, CapacityError, rules.overflows(stack.name, _A), " ", room)
        say("gain", at, BatchError, rules.gain_too_large([m.path for m in members_of(stack)]))
        most = f"One SparseCore may take {INT32_MAX} ids, at about 50 bytes of memory each."
        too_large = f'stack "{stack.name}": this batch is too large to pack. {most}'
        say("large", at, CapacityError, too_large, " Use a smaller batch, or fewer ids a row.")
    return [text for pair in said.items() for text in pair]
