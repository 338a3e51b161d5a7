"""`tpuinput vocabulary`: counts the values, and writes the vocabulary files."""

from typing import Any

from absl import flags

from tpuinput._analysis.offline.counting import HOLD_OUT_EVERY
from tpuinput._analysis.offline.vocabularies import build_vocabularies
from tpuinput._analysis.words import count_of, percent
from tpuinput._cli import output
from tpuinput._cli.target import define_runner_flags

HELP = output.CommandHelp(
    about="""
Gives each value in your data its own row of a table, where hashing would make some share one.

It counts the values of each table that has vocabulary = "FILE" in the config. It writes FILE, with
one value a line, and their counts to FILE.counts. No file is replaced until all have been written.
""",
    notes="""
Columns of the result:
  values, added   The lines of the vocabulary, and how many of them this run added.
  unknown         The share of the data's values that are not in the vocabulary.
  skew            The load of the busiest SparseCore over the mean load, so 1 is even. In brackets
                  is the skew that a vocabulary sorted by count would have.
  held out        Both figures for every fifth row, under a vocabulary of the other rows. They show
                  what to expect of new data.

Exit codes: 0 for success, 1 for bad input, 2 for a wrong command line.
""",
    example="""
tpuinput vocabulary configs/movielens_vocabulary.toml ratings.csv --tpu=v5p-128
""",
)


def define_flags(options: flags.FlagValues) -> None:
    del options.global_batch_size, options.num_hosts
    options["tpu"].help = (
        "The TPU type, such as v5p-128, over whose SparseCores the ids are balanced. Smaller "
        "slices are then balanced too, so give the largest that you may use. Default: the config's."
    )
    what = (
        "Keeps every existing id and adds the new values after them, so that a trained table stays "
        "valid. It is safe to repeat, since rows that it has already counted are skipped."
    )
    flags.DEFINE_bool("extend", False, what, options)
    what = "Replaces existing vocabulary files. The ids change, so old checkpoints no longer match."
    flags.DEFINE_bool("overwrite", False, what, options)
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
    headings = ("table", "values", "added", "unknown", "skew", "new data: unknown", "skew")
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
        f"figures for new data are estimates: they test one row in {HOLD_OUT_EVERY} against a "
        "vocabulary of the other rows."
    )
    for name, table in tables.items():
        share = max(table["unknown_share"] or 0, table["held_out"]["unknown_share"] or 0)
        if table["oov_buckets"] and share * shards > table["oov_buckets"] and not options.extend:
            output.show_text(
                f'Unknown values of "{name}" crowd a few SparseCores. To spread them, give it '
                f"oov_buckets = {shards}, and run this again with --overwrite."
            )
    return 0
