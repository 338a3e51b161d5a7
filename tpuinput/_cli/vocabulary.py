"""`tpuinput vocabulary`: counts the values, and writes the vocabulary files."""

from typing import Any

from absl import flags

from tpuinput._analysis.offline.counting import HOLD_OUT_EVERY
from tpuinput._analysis.offline.vocabularies import build_vocabularies
from tpuinput._analysis.words import count_of, percent
from tpuinput._cli import output
from tpuinput._cli.target import define_runner_flags


def define_flags(options: flags.FlagValues) -> None:
    del options.global_batch_size, options.num_hosts
    flags.DEFINE_bool("extend", False, "Keeps every existing id, and adds new values.", options)
    flags.DEFINE_bool("overwrite", False, "Replaces existing files, and so their ids.", options)
    define_runner_flags(options)


def run(options: flags.FlagValues, path: str, *files: str) -> int:
    keys = ("extend", "overwrite", "tpu", "runner", "beam_flags")
    result = build_vocabularies(path, files, **{key: options[key].value for key in keys})
    if options.json:
        output.show_json(result)
        return 0

    def figures(table: dict[str, Any]) -> tuple[str, str]:
        unknown = "-" if table["unknown_share"] is None else percent(table["unknown_share"])
        skew = f"{table['skew']:.2f} ({table['skew_by_count']:.2f})" if table["skew"] else "-"
        return unknown, skew

    tables = result["tables"]
    rows = [
        (
            name,
            f"{table['size']:,}",
            f"{table['added']:,}",
            *figures(table),
            *figures(table["held_out"]),
        )
        for name, table in tables.items()
    ]
    headings = ("table", "values", "added", "unknown", "skew", "held out: unknown", "skew")
    output.show_table(output.Table("Vocabularies", headings, rows))
    balance = "No TPU with SparseCores is named, so the commonest values come first."
    if shards := result["sparsecores"]:
        balance = (
            f"The skew is the load of the busiest of {result['tpu']}'s {shards} SparseCores over "
            "the mean; in brackets, with the commonest values first."
        )
    output.show_text()
    output.show_text(
        f"Counted {count_of(result['rows'], 'row')}.{output.skipped_rows(result)} {balance} The "
        f"held-out figures are for one row in {HOLD_OUT_EVERY}, under a vocabulary of the others."
    )
    for name, table in tables.items():
        share = max(table["unknown_share"] or 0, table["held_out"]["unknown_share"] or 0)
        if table["oov_buckets"] and share * shards > table["oov_buckets"] and not options.extend:
            output.show_text(
                f'Unknown values of "{name}" crowd a few SparseCores. To spread them, give it '
                f"oov_buckets = {shards}, and run this again with --overwrite."
            )
    return 0
