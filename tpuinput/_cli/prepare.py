"""`tpuinput prepare`: writes shuffled shards of ids, with their config and limits."""

import shlex

from absl import flags

from tpuinput._analysis.offline.prepare import FORMATS, prepare
from tpuinput._analysis.words import count_of, size_of
from tpuinput._cli import output
from tpuinput._cli.target import define_limit_flags, define_runner_flags
from tpuinput._console import printable


def define_flags(options: flags.FlagValues) -> None:
    flags.DEFINE_string("out", None, "The new folder to write. It is required.", options)
    flags.mark_flag_as_required("out", options)
    flags.DEFINE_enum("format", "arrow", FORMATS, "", options)
    options["format"].help = "arrow (default), parquet, or tfrecord for a TensorFlow pod."
    flags.DEFINE_integer("seed", 0, "Decides the order of the rows.", flag_values=options)
    what = "The files to write. By default each has about 64 MiB."
    flags.DEFINE_integer("shards", None, what, flag_values=options)
    define_limit_flags(options)
    define_runner_flags(options)


def run(options: flags.FlagValues, path: str, *files: str) -> int:
    result = prepare(path, files, **{key: options[key].value for key in options if key != "json"})
    if options.json:
        output.show_json(result)
        return 0
    folder = options.out.rstrip("/")
    paths = [f"{folder}/config.toml", f"{folder}/data"]
    paths += [f"--limits={folder}/limits.json"] * bool(result["limits"])
    output.show_text(
        f"Wrote {count_of(result['rows'], 'row')} in {count_of(result['shards'], 'shard')}, "
        f"{size_of(result['bytes'])} in all.{output.skipped_rows(result)} Give `tpuinput train` or "
        "`launch` these arguments:"
    )
    print(printable(shlex.join(paths)))
    return 0
