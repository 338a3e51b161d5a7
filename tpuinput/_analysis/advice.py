"""What a profile suggests changing, with the numbers behind it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from tpuinput._analysis.tallies import MOST_REPLICATED_BYTES, FeatureTally
from tpuinput._analysis.words import count_of, percent, size_of
from tpuinput._batch.id_batch import Array
from tpuinput._config.model import Config, sources_of
from tpuinput._plan.memory import table_bytes
from tpuinput._plan.plan import Plan, view_of
from tpuinput._plan.stack import members_of
from tpuinput._spec.checks import quoted

_MOST_OF_A_KIND = 3
_ENOUGH_BATCHES = 20
_HOT_SHARE = 0.25
_OVERSIZED = 4  # Times the largest id.
_NOTABLE_LOSS = 0.01
_NOTABLE_UNKNOWN = 0.1
_Ranked = tuple[float, str]  # How much it matters among those of its kind, and the text.
_NOTABLE_SKEW = 2


def advise(config: Config, plan: Plan, result: dict[str, Any]) -> list[str]:
    advice = [*_on_sample(result), *_on_fit(plan, result), *_on_replication(result)]
    kinds = {
        "with values that may be nulls or padding": _on_odd_words,
        "with one very common id": _on_hot_ids,
        "with a table far larger than their ids": _on_table_sizes,
        "with ids lost, or none at all": _on_losses,
    }
    for others, kind in kinds.items():
        ranked = [text for _, text in sorted(kind(config, plan, result), key=lambda item: -item[0])]
        advice += ranked[:_MOST_OF_A_KIND]
        if len(ranked) > _MOST_OF_A_KIND:
            advice[-1] += f" There are {len(ranked) - _MOST_OF_A_KIND} more {others}."
    return advice


def _on_sample(result: dict[str, Any]) -> Iterator[str]:
    if unseen := result["total_rows"] - result["rows"]:
        yield (
            f"The sample left out {count_of(unseen, 'row')} of {result['total_rows']:,}. "
            "A bad id, a longer row or a burst of one id among them can still stop the job. "
            "Leave out --sample to check them all."
        )


def worth_replicating(
    config: Config, plan: Plan, features: Mapping[str, FeatureTally]
) -> dict[str, Any] | None:
    """Returns the least `replicate_below` for the small tables with notable skew, and its cost."""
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
                    p: w for p, w in widths.items() if w > 1 or config.sources[p].is_multivalent
                },
                "to_unstack": [name for names in listed for name in names if name in chosen],
            }
    return None


def _on_replication(result: dict[str, Any]) -> Iterator[str]:
    if found := result["replicate"]:
        lengths = ", ".join(f"{width} for {path}" for path, width in found["max_lengths"].items())
        to_unstack = quoted(found["to_unstack"])
        yield (
            f"replicate_below = {found['below']} copies "
            f"{count_of(len(found['tables']), 'small table')} to every core. "
            f"That removes skews of up to {found['skew']:.0f}, and costs "
            f"{size_of(found['bytes_per_core'])} a core, and that again for each optimizer slot."
            + (f" Also set max_length: at least {lengths}." if lengths else "")
            + (f" Take {to_unstack} out of stacking." if found["to_unstack"] else "")
            + " Then profile again."
        )


def _on_fit(plan: Plan, result: dict[str, Any]) -> Iterator[str]:
    if not result["limits"]:
        return
    size = plan.per_host_batch_size
    if result["rows"] < _ENOUGH_BATCHES * size:
        yield (
            f"These limits rest on {count_of(result['rows'], 'row')}, and a host's batch has "
            f"{size:,}. Profile at least {_ENOUGH_BATCHES * size:,} rows before a launch."
        )
    held_out = result["held_out"]
    # A burst matters only where file order, and no shuffle, sets a limit.
    stacks = (result["stacks"][name] for name in held_out["overflowing_batches_by_stack"])
    if any(s["file_order"][key] >= need for s in stacks for key, need in s["shuffled"].items()):
        enough = math.ceil(100 * ((1 + result["headroom"]) * held_out["worst_need_over_limit"] - 1))
        yield (
            "In file order, a few batches need far more than the rest. The limits hold them, but "
            "new files may have larger bursts. Unseen, these would have needed "
            f'--headroom={enough / 100:g}; or set on_overflow = "split".'
        )


def _on_odd_words(config: Config, plan: Plan, result: dict[str, Any]) -> Iterator[_Ranked]:
    for source in sources_of(config):
        path, odd = source.path, result["features"][source.path]["odd_words"]
        spaced = [word for word in odd if word != word.strip()]
        if nulls := [word for word in odd if word not in spaced]:
            way_out = f"set missing = ['{nulls[0]}'] under [data]"
            text = f"{path} reads {nulls[0]} as an ordinary value. If it means no value, {way_out}."
            yield odd[nulls[0]], text
        if spaced:
            text = (
                f"{path} has values with spaces at an end, such as {spaced[0][:40]!r}, and spaces "
                "count. If they are only layout, leave strip_spaces out of [data]."
            )
            yield odd[spaced[0]], text


def _on_hot_ids(config: Config, plan: Plan, result: dict[str, Any]) -> Iterator[_Ranked]:
    rows = result["rows"]
    senders = plan.topology.cores_per_host * plan.topology.sparsecores_per_core
    for name, stack in result["stacks"].items():
        for member in members_of(plan.stacks[name]):
            feature = result["features"][member.path]
            count = feature["commonest_id_count"]
            if count < max(_HOT_SHARE * feature["ids"], 10):
                continue
            # All uses of one id fall in one partition, where a row's uses merge unless a sequence.
            per_row = count / rows if member.spec.sequence else min(count / rows, 1)
            entries = per_row * min(plan.per_host_batch_size // senders, rows)
            if entries >= stack["max_ids_per_partition"] / 2:
                share, limit = count / feature["ids"], result["limits"][name]
                where = "its stack's" if name == feature["table"] else f'stack "{name}"\'s'
                text = (
                    f"One id ({feature['commonest_id']}) is {percent(share)} of {member.path} and "
                    f"sets {where} limit of {limit['max_ids_per_partition']:,} ids a partition."
                )
                if not (source := (config.prepared_from or config).sources[member.path]).cross:
                    way = "set padding_id" if source.reads_integers else "list it under missing"
                    text += f' If it means "no value", leave those cells empty or {way}.'
                yield share, text


def _on_table_sizes(config: Config, plan: Plan, result: dict[str, Any]) -> Iterator[_Ranked]:
    largest: dict[str, int] = {}
    folded = set()  # A hashed or wrapped id changes with the table's size.
    for source in sources_of(config):
        feature = result["features"][source.path]
        if not source.reads_integers or feature["invalid_ids"] or feature["wrapped_ids"]:
            folded.add(feature["table"])
        if feature["ids"]:
            largest[feature["table"]] = max(feature["max_id"], largest.get(feature["table"], 0))
    for name, most in largest.items():
        table = view_of(plan).tables[name]
        times = table.vocabulary_size / max(most, 1)
        if name not in folded and times >= _OVERSIZED and table.vocabulary_size > 64:
            saved = 4 * table.dim * (table.vocabulary_size - most - 1)
            text = (
                f'Table "{name}" is {times:,.0f} times the largest id seen ({most:,}). If no '
                f"larger id can come, vocabulary_size = {most + 1} saves {size_of(saved)}."
            )
            yield saved, text


def _on_losses(config: Config, plan: Plan, result: dict[str, Any]) -> Iterator[_Ranked]:
    for source in sources_of(config):
        path, spec, feature = source.path, source.spec, result["features"][source.path]
        dropped = feature["invalid_ids"] if spec.on_invalid == "drop" else 0
        cut = feature["truncated_ids"] if spec.truncate != "error" else 0
        total = feature["ids"] + dropped + cut
        if not total and not source.cross and not feature["invalid_ids"]:
            yield 1, f"{path} has no id in any row. Is {quoted(source.columns)} the right column?"
        unknown = feature.get("unknown_share", 0)
        if unknown >= _NOTABLE_UNKNOWN and not result["problems"]:
            text = (
                f"{percent(unknown)} of {path}'s values are not in its vocabulary. Unless they are "
                "meant to be left out, `tpuinput vocabulary --extend` adds them."
            )
            yield unknown, text
        for lost, cause in (
            (dropped, f'on_invalid = "drop" with vocabulary_size = {spec.table.vocabulary_size}'),
            (cut, f"max_length = {spec.max_length}"),
        ):
            if lost and lost >= _NOTABLE_LOSS * total:
                share = lost / total
                yield share, f"{path} loses {percent(share)} of its ids ({lost:,}) to {cause}."
