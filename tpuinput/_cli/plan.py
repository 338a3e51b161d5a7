"""`tpuinput plan`: how the batch and the tables are split, and the memory per chip."""

import dataclasses
from typing import Any

from absl import flags

from tpuinput._analysis.words import count_of, in_natural_order, percent, size_of
from tpuinput._cli import output
from tpuinput._cli.output import Table
from tpuinput._cli.target import Target, define_memory_flags, load_target
from tpuinput._config.limits_file import load_limits
from tpuinput._plan.memory import (
    buffer_bytes,
    memory_of,
    padding_bytes,
    replicated_tables,
    stack_bytes,
    table_bytes,
)
from tpuinput._plan.plan import Plan
from tpuinput._plan.stack import members_of
from tpuinput._spec.topology import num_sparsecores, parse_tpu

define_flags = define_memory_flags
_HOSTS_SHOWN = 4

HELP = output.CommandHelp(
    about="""
Shows how a job would be split over a TPU, with no data, framework or TPU.

It prints which rows of a step go to each host and core, each stack with its padding, and the memory
that the tables take on a chip. A stack is a group of tables that the TPU looks up as one.
""",
    notes="""
Exit codes: 0 for success, 1 for a bad config or limits file, 2 for a wrong command line.
""",
    example="""
tpuinput plan configs/movielens.toml --tpu=v5p-16 --optimizer=adagrad
""",
)


def run(options: flags.FlagValues, path: str) -> int:
    target = load_target(options, path)
    if options.limits:
        target = target._replace(plan=load_limits(target.plan, *options.limits))
    result = _describe(target, options.optimizer)
    if options.json:
        output.show_json(result)
    else:
        _show(target, result)
    return 0


def _describe(target: Target, optimizer: str) -> dict[str, Any]:
    plan, memory = target.plan, memory_of(target.plan, target.tpu, optimizer)
    return {
        "tpu": target.tpu,
        "chips": parse_tpu(target.tpu)[1],
        "topology": dataclasses.asdict(plan.topology),
        "global_batch_size": plan.global_batch_size,
        "per_host_batch_size": plan.per_host_batch_size,
        "per_core_batch_size": plan.per_core_batch_size,
        "layout": plan.layout,
        "on_overflow": plan.on_overflow,
        "stacks": {
            name: {
                "tables": [table.name for table in stack.tables],
                "features": [member.path for member in members_of(stack)],
                "combiner": stack.combiner,
                "vocabulary_size": sum(table.vocabulary_size for table in stack.tables),
                "padded_vocabulary_size": stack.padded_vocabulary_size,
                "padded_dim": stack.padded_dim,
                "bytes": stack_bytes(stack),
                "padding_bytes": padding_bytes(stack),
            }
            for name, stack in in_natural_order(plan.stacks).items()
        },
        "replicated": {table.name: table_bytes(table) for table in replicated_tables(plan)},
        "limits": {name: dataclasses.asdict(limits) for name, limits in plan.limits.items()},
        "memory": {
            "optimizer": optimizer,
            "table_bytes_per_chip": memory.tables,
            "optimizer_bytes_per_chip": memory.optimizer,
            "hbm_bytes_per_chip": memory.capacity,
            "buffer_bytes_per_core": buffer_bytes(plan),
        },
    }


def _show(target: Target, result: dict[str, Any]) -> None:
    plan, topology = target.plan, target.plan.topology
    levels = [("host", topology.num_hosts), ("core", topology.num_cores)]
    if topology.sparsecores_per_core:
        levels.append(("SparseCore", num_sparsecores(topology)))
    output.show_text(
        f"{target.tpu}: {count_of(result['chips'], 'chip')}; "
        + ", ".join(count_of(count, level) for level, count in levels)
        + f". Each step takes {count_of(plan.global_batch_size, 'row')}."
    )
    split = [(f"a {level}", f"{plan.global_batch_size // count:,}") for level, count in levels]
    output.show_table(Table("Batch", ("for", "rows"), split))
    output.show_table(_rows_by_core(plan))

    stacks = result["stacks"]
    rows = [
        (
            name,
            f"{len(stack['tables']):,}",
            f"{stack['vocabulary_size']:,}",
            f"{stack['padded_vocabulary_size']:,}",
            str(stack["padded_dim"]),
            size_of(stack["bytes"]),
            percent(stack["padding_bytes"] / stack["bytes"]),
        )
        for name, stack in stacks.items()
    ]
    headings = ("stack", "tables", "rows", "padded rows", "padded dim", "size", "padding")
    output.show_table(Table("Stacks", headings, rows))
    joined = {name: stack["tables"] for name, stack in stacks.items() if len(stack["tables"]) > 1}
    output.show_list("Stacked tables", (f"{k}: {', '.join(v)}" for k, v in joined.items()))
    copies = (f"{name}: {size_of(size)} a core" for name, size in result["replicated"].items())
    output.show_list("Tables copied to every core", copies)

    memory = result["memory"]
    used = memory["table_bytes_per_chip"] + memory["optimizer_bytes_per_chip"]
    capacity = memory["hbm_bytes_per_chip"]
    lines = [
        f"The {'stacks' if result['replicated'] else 'tables'} take "
        f"{size_of(sum(stack['bytes'] for stack in stacks.values()))}, of which "
        f"{size_of(sum(stack['padding_bytes'] for stack in stacks.values()))} is padding.",
        f"With {memory['optimizer']}, that is {size_of(used)} a chip: {percent(used / capacity)} "
        f"of its {size_of(capacity)}.{' They do not fit.' if used > capacity else ''}",
    ]
    if memory["buffer_bytes_per_core"]:
        lines.append(f"Each step sends a core {size_of(memory['buffer_bytes_per_core'])} of ids.")
    output.show_list("Memory", lines)


def _rows_by_core(plan: Plan) -> Table:
    hosts, cores = plan.topology.num_hosts, plan.topology.cores_per_host

    def shown(count: int) -> list[int | None]:
        return [*range(count)] if count <= _HOSTS_SHOWN else [0, 1, None, count - 1]

    def cell(host: int | None, core: int | None) -> str:
        if host is None or core is None:
            return "..."
        first = (host * cores + core) * plan.per_core_batch_size
        return f"{first}-{first + plan.per_core_batch_size - 1}"

    def label(level: str, index: int | None) -> str:
        return "..." if index is None else f"{level} {index}"

    rows = [[label("host", h), *(cell(h, c) for c in shown(cores))] for h in shown(hosts)]
    return Table("Rows of a step", ["", *(label("core", c) for c in shown(cores))], rows)
