"""`tpuinput profile`: reads, checks and measures every row, and fits limits."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from absl import flags

from tpuinput._analysis.runners.choice import beam_runner
from tpuinput._analysis.survey import survey
from tpuinput._analysis.words import count_of, percent
from tpuinput._cli import output
from tpuinput._cli.output import Table
from tpuinput._cli.target import define_limit_flags, define_runner_flags, load_target
from tpuinput._config.limits_file import MAX_LIMITS_BYTES, save_limits
from tpuinput._config.model import statistics_of
from tpuinput._console import progress_bar, tell
from tpuinput._order.corpus import Corpus
from tpuinput._pack.pack import check_packable
from tpuinput._spec.errors import SpecError
from tpuinput._storage import objects
from tpuinput._storage.documents import check_writable, exists, write_document
from tpuinput._storage.places import Place, shown

HELP = output.CommandHelp(
    about="""
Finds the bad ids in your data, and fits the limits that a TPU job is compiled for.

A SparseCore has a fixed room for the ids of a step, which the limits set. profile reads the files
once, and fits limits such that the chance of any overflow in --steps steps is under 1%, in file
order or under any shuffle. For a TPU without SparseCores, it only reads and checks.
""",
    notes="""
Columns for each feature:
  ids, empty, lengths,  After cleaning: the number of ids, the share of rows with none, the range
  mean, id range        and the mean of the ids in a row, and the smallest and largest id.
  invalid               Ids that cannot be read, or that are outside the table.
  truncated             Ids past max_length.
  wrapped               The share of ids that on_invalid = "mod" folded into the table.
  unknown               The share of values that are not in the vocabulary.

Columns for each side table:
  rows with no match    The rows whose key is empty or not in the side table, and their share.

Columns for each stack (a group of tables that the TPU looks up as one):
  max ids, max unique   The fitted limits, headroom included. The first two are for a partition: the
  ids, buffer a core    ids that one SparseCore sends to one other in a step.
  in order, shuffled    The ids/unique ids that a partition needs in file order, and in any shuffle.
  buffer full           The share of the buffers that holds ids, over all batches.
  skew                  The load of the busiest SparseCore over the mean load, so 1 is even.

Every fifth batch is also held out, and tested against the needs of the others plus the headroom.
That shows how uneven the files are in file order. It does not test the limits that are written.

Keys of --json:
  rows, total_rows, files, packed_batches, steps
                        Counts. With --sample, rows is less than total_rows.
  bad_rows, bad_row_errors
                        The number of skipped rows, and the first five errors. vocabulary,
                        statistics and prepare have both keys too.
  features.PATH         ids, empty_rows, min_id, max_id, min_length, mean_length, max_length,
                        rows_by_length, invalid_ids, truncated_ids, wrapped_ids, unknown_share,
                        commonest_id, and commonest_id_count, which is a lower bound.
  joins.NAME            unmatched_rows, unmatched_share, and first_unmatched (where that row is).
  limits.STACK          The fields of tpuinput.Limits.
  stacks.STACK          The same fields for the batches that were packed, and under file_order and
                        shuffled for the whole run with no headroom; entries, buffer_fill, skew.
  replicate             Null, or advice for replicate_below: below, tables, skew, bytes_per_core,
                        and the config's other changes, max_lengths and to_unstack.
  held_out              order, batches, overflowing_batches, overflow_rate.
  advice, problems      Sentences.

Exit codes: 0 for success, 1 for bad input, 2 for a wrong command line. After a bad id, profile
still reads to the end, and names each such feature with its first example. It writes no limits.
""",
    example="""
tpuinput profile configs/movielens.toml ratings.csv --tpu=v5p-8 --out=limits.json
""",
)


def define_flags(options: flags.FlagValues) -> None:
    what = "The JSON file for the fitted limits, which check, train and launch take as --limits."
    flags.DEFINE_string("out", None, what, options)
    what = "The HTML file for a report with charts. The page has no scripts and fetches nothing."
    flags.DEFINE_string("report", None, what, options)
    define_limit_flags(options)
    define_runner_flags(options)
    what = (
        "Reads only this many rows, from up to 64 places all over the files. A sample can miss a "
        "burst or a very long row, so `tpuinput check` warns of such limits. Default: all rows."
    )
    flags.DEFINE_integer("sample", None, what, flag_values=options)


def run(options: flags.FlagValues, path: str, *files: str) -> int:
    target = load_target(options, path)
    corpus = Corpus(target.config, files)
    if options.out is not None:
        check_packable(target.plan, needs_limits=False)
    inputs = [path, *corpus.input_names()]
    inputs += [one.path for one in [statistics_of(target.config)] if one]
    _check_targets([options.out, options.report], inputs)

    started = time.monotonic()

    def show_progress(rows: int) -> None:
        rate = rows / max(time.monotonic() - started, 1e-6)
        show(sum(file.bytes_read for file in corpus.files), f"{rows:,} rows, {rate:,.0f} rows/s")

    with progress_bar(sum(file.size for file in corpus.files)) as show:
        result, plan, packing = survey(
            corpus,
            target.plan,
            steps=options.steps,
            headroom=options.headroom,
            sample=options.sample,
            runner=beam_runner(options.runner, options.beam_flags),
            show_progress=show_progress,
        )
    tell(f"Read {count_of(result['rows'], 'row')} in {time.monotonic() - started:.1f} s.")
    result["tpu"] = target.tpu
    summary, tables = _summary(result), _tables(result)
    summary[0] += output.skipped_rows(result)
    if options.out is not None and packing:
        save_limits(plan, options.out)
        tell(f"Wrote the limits to {shown(options.out)}.")
    if options.report is not None:
        from tpuinput._cli.report import render  # Matplotlib is slow to import.

        write_document(options.report, render(shown(path), summary, tables, result, packing))
        tell(f"Wrote the report to {shown(options.report)}.")
    if options.json:
        output.show_json(result)
    else:
        for table in tables:
            output.show_table(table)
        output.show_text()
        for line in summary:
            output.show_text(line)
        output.show_list("Advice", result["advice"])
    sys.stdout.flush()
    for problem in result["problems"]:
        tell(f"error: {problem}")
    return 1 if result["problems"] else 0


def _check_targets(targets: Sequence[str | None], inputs: Sequence[str]) -> None:
    taken = {Place.of(one).real for one in inputs}
    for target in targets:
        if target is not None:
            check_writable(target)
            if (place := Place.of(target)).real in taken:
                raise SpecError(f"{place} is already an input or an output. Name another file.")
            if _may_be_data(place):
                raise SpecError(
                    f"{place} exists, and is no limits file or report. Name a new file, or one "
                    "that ends in .json or .html."
                )
            taken.add(place.real)


def _may_be_data(place: Place) -> bool:
    """With its value forgotten, `--out day_*.csv` takes the first data file for its target."""
    if place.real.lower().endswith((".json", ".html", ".htm")) or not exists(place):
        return False
    with objects.naming(place, " cannot be read"):
        content = objects.get(place, MAX_LIMITS_BYTES)
    return content is None or content[:1] not in (b"", b"{", b"<")


def _summary(result: dict[str, Any]) -> list[str]:
    read = f"{count_of(result['rows'], 'row')} in {count_of(result['files'], 'file')}"
    if result["problems"]:
        return [f"Read {read}. Some ids are bad or unknown, so no limits were fitted."]
    if not result["limits"]:
        return [f"Checked {read}. {result['tpu']} has no SparseCores, so it needs no limits."]
    lines = [
        f"Packed {read} for {result['tpu']}, as {count_of(result['packed_batches'], 'batch')} of "
        f"{result['per_host_batch_size']:,} a host. For data like this, the chance of an overflow "
        f"in {count_of(result['steps'], 'step')} is under 1%, in file order or under any shuffle. "
        f"The limits have {result['headroom']:.0%} headroom beyond that. "
        '"in order" and "shuffled" are the ids/unique ids that a partition needs in each order.'
    ]
    if batches := result["held_out"]["batches"]:
        lines.append(
            f"As a test of how even the files are, {count_of(batches, 'batch')} were compared with "
            f"the rest: {result['held_out']['overflowing_batches']:,} needed more than the rest "
            "plus that headroom."
        )
    return lines


def _tables(result: dict[str, Any]) -> list[Table]:
    def span(least: int | None, most: int | None) -> str:
        return "-" if least is None else str(least) if least == most else f"{least}-{most}"

    wraps = any(feature["wrapped_ids"] for feature in result["features"].values())
    looks_up = any("unknown_share" in feature for feature in result["features"].values())
    features = [
        (
            path,
            f"{feature['ids']:,}",
            percent(feature["empty_rows"] / (result["rows"] - result["bad_rows"])),
            span(feature["min_length"], feature["max_length"]),
            f"{feature['mean_length']:.1f}",
            span(feature["min_id"], feature["max_id"]),
            f"{feature['invalid_ids']:,}",
            f"{feature['truncated_ids']:,}",
            *[percent(min(feature["wrapped_ids"] / max(feature["ids"], 1), 1))] * wraps,
            *[percent(feature["unknown_share"]) if "unknown_share" in feature else "-"] * looks_up,
        )
        for path, feature in result["features"].items()
    ]
    stacks = [
        (
            name,
            *(f"{limit:,}" for limit in result["limits"][name].values()),
            *(
                "{max_ids_per_partition:,}/{max_unique_ids_per_partition:,}".format(**stack[order])
                for order in ("file_order", "shuffled")
            ),
            percent(stack["buffer_fill"]),
            f"{stack['skew']:.1f}" if stack["skew"] else "-",
        )
        for name, stack in result["stacks"].items()
    ]
    by_feature = ("feature", "ids", "empty", "lengths", "mean", "id range", "invalid", "truncated")
    by_stack = (
        "stack",
        "max ids",
        "max unique ids",
        "buffer a core",
        "in order",
        "shuffled",
        "buffer full",
        "skew",
    )
    joins = [
        (name, f"{join['unmatched_rows']:,}", percent(join["unmatched_share"]))
        for name, join in result["joins"].items()
    ]
    tables = [
        Table("Features", by_feature + ("wrapped",) * wraps + ("unknown",) * looks_up, features),
        Table("Joins", ("side table", "rows with no match", "share"), joins),
        Table("Limits", by_stack, stacks),
    ]
    return [table for table in tables if table.rows]
