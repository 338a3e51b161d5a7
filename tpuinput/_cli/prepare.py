"""`tpuinput prepare`: writes shuffled shards of ids, with their config and limits."""

import shlex

from absl import flags

from tpuinput._analysis.prepared.names import CONFIG_FILE, DATA_FOLDER, LIMITS_FILE
from tpuinput._analysis.prepared.prepare import FORMATS, prepare
from tpuinput._analysis.words import count_of, size_of
from tpuinput._cli import output
from tpuinput._cli.target import define_limit_flags, define_runner_flags
from tpuinput._console import printable
from tpuinput._storage.places import Place

HELP = output.CommandHelp(
    about="""
Parses, cleans and shuffles your data once, so that training only has to read integer ids.

The new folder has the shards in data/, a config.toml that reads them, copies of the vocabularies
and side tables, and for a TPU with SparseCores limits.json. It appears whole or not at all. The
last line of the output is the arguments to give `tpuinput train` or `tpuinput launch`.
""",
    notes="""
The disk needs room for the rows twice, and each thread needs memory for about three shards.

Exit codes: 0 for success, 1 for bad input, 2 for a wrong command line.
""",
    example="""
tpuinput prepare configs/movielens.toml ratings.csv --out=ready
tpuinput check ready/config.toml --limits=ready/limits.json
""",
)


def define_flags(options: flags.FlagValues) -> None:
    what = "Required. The folder or URI to write. It must be new or empty, except with --period."
    flags.DEFINE_string("out", None, what, options)
    flags.mark_flag_as_required("out", options)
    what = (
        "The shards' format: arrow is the fastest to read, parquet is smaller, and TensorFlow on "
        "several TPU hosts needs tfrecord."
    )
    flags.DEFINE_enum("format", "arrow", FORMATS, what, options)
    what = (
        "A length of time, such as 1d, 6h or 30m. The rows go into one folder for each period of "
        "the config's data.time, for `tpuinput train --order_by=period`. A later run with the same "
        "--out adds the files that are new."
    )
    flags.DEFINE_string("period", None, what, options)
    flags.DEFINE_integer("seed", 0, "Decides the order of the rows.", flag_values=options)
    what = "The number of files to write. Default: enough for about 64 MiB each."
    flags.DEFINE_integer("shards", None, what, flag_values=options)
    define_limit_flags(options)
    define_runner_flags(options)


def run(options: flags.FlagValues, path: str, *files: str) -> int:
    result = prepare(path, files, **{key: options[key].value for key in options if key != "json"})
    if options.json:
        output.show_json(result)
        return 0
    folder = Place.of(options.out)
    if result.get("new_files") == 0:
        output.show_text(f"{folder} has all the rows of these files already.")
        return 0
    paths = [str(folder / CONFIG_FILE), str(folder / DATA_FOLDER)]
    paths += [f"--limits={folder / LIMITS_FILE}"] * bool(result["limits"])
    paths += ["--order_by=period"] * bool(options.period)
    notes = output.skipped_rows(result)
    if short := result.get("short_histories"):
        notes += f" min_length left out {count_of(short, 'row')}."
    if options.period:
        notes += f" They span {count_of(len(result['periods']), 'period')}."
    if result["limits"] and (sample := result.get("limits_sample")):
        notes += f" The limits are from a sample of {count_of(sample, 'row')}."
    is_cut = bool(folder.user or folder.options)
    left_out = ", each with the credentials and options of --out" * is_cut
    output.show_text(
        f"Wrote {count_of(result['rows'], 'row')} in {count_of(result['shards'], 'shard')}, "
        f"{size_of(result['bytes'])} in all.{notes} Give `tpuinput train` or "
        f"`launch` these arguments{left_out}:"
    )
    print(printable(shlex.join(paths)))
    return 0
