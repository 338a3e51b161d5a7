"""`tpuinput statistics`: measures the numbers, and writes the statistics file."""

from collections.abc import Sequence

from absl import flags

from tpuinput._analysis.offline.statistics import build_statistics
from tpuinput._analysis.words import count_of
from tpuinput._cli import output
from tpuinput._cli.target import define_runner_flags

HELP = output.CommandHelp(
    about="""
Lets you standardize dense columns and bucket numbers by quantile, by measuring them in one pass.

It writes the JSON file that the config names as statistics under [data]. dense_transform =
"standard" and a feature's quantiles need that file. Write it once, and keep it with the model.
""",
    notes="""
Every row of the files counts, including any that --holdout later holds out. Missing values do not.

Exit codes: 0 for success, 1 for bad input, 2 for a wrong command line.
""",
    example="""
echo 'data = { dense = ["timestamp"], dense_transform = "standard", statistics = "stats.json" }
      tables.users = { vocabulary_size = 611, dim = 16 }
      features.userId = { table = "users" }' > job.toml
tpuinput statistics job.toml ratings.csv
""",
)


def define_flags(options: flags.FlagValues) -> None:
    del options.global_batch_size, options.num_hosts, options.tpu
    what = "Replaces an existing file. A checkpoint refuses other figures than it was trained with."
    flags.DEFINE_bool("overwrite", False, what, options)
    define_runner_flags(options)


def run(options: flags.FlagValues, path: str, *files: str) -> int:
    keys = ("overwrite", "runner", "beam_flags")
    result = build_statistics(path, files, **{key: options[key].value for key in keys})
    if options.json:
        output.show_json(result)
        return 0
    dense = [
        (name, f"{sum(one['values']):,}", _span(one["mean"]), _span(one["deviation"]))
        for name, one in result["dense"].items()
    ]
    quantiles = [
        (name, count, f"{values[0]:g}", f"{values[-1]:g}")
        for name, by_count in result["quantiles"].items()
        for count, values in by_count.items()
    ]
    if dense:
        output.show_table(output.Table("Dense", ("column", "values", "mean", "deviation"), dense))
    if quantiles:
        headings = ("column", "buckets", "least", "greatest")
        output.show_table(output.Table("Quantiles", headings, quantiles))
    output.show_text()
    output.show_text(
        f"Measured {count_of(result['rows'], 'row')}, and wrote {result['file']}."
        f"{output.skipped_rows(result)}"
    )
    return 0


def _span(values: Sequence[float]) -> str:
    """A column of vectors has a figure for each position."""
    return " to ".join(dict.fromkeys(f"{end:.4g}" for end in (min(values), max(values))))
