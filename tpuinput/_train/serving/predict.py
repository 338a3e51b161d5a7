"""--predict: a score for each row of files that need no label."""

import contextlib
import fnmatch
import glob
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from tpuinput import BatchError, Config, SpecError, read
from tpuinput._config.columns import needed_columns
from tpuinput._config.histories.views import as_stored
from tpuinput._config.model import (
    histories_of,
    is_raw_log,
    joins_of,
    with_float_sequences,
    with_histories,
)
from tpuinput._console import tell
from tpuinput._model.architecture import score_names, scores_of
from tpuinput._storage import drafts, objects
from tpuinput._storage.places import Place, shown
from tpuinput._train.backend import TrainedModel
from tpuinput._train.job.first_rows import ROWS_SEEN, warn_of_doubts, widths_in
from tpuinput._train.job.job import Job, with_data
from tpuinput._train.serving import kept

_ROWS_OF_GROUP = 2**18


def check(job: Job) -> None:
    """Reads the first rows of the files, and refuses a result that cannot be written."""
    layouts = {job.config.data.columns} if _own_files(job) else set()
    for files in job.options.predict:
        warn_of_doubts(config := _first_rows(job.config, files)[0], [files])
        layouts.add(config.data.columns)
    if is_raw_log(job.config) and len(layouts) > 1:
        raise BatchError(
            "Histories are cut from the data files and those of --predict together, and only some "
            "of these have the label's column. Give it to all, if only as empty cells."
        )
    if both := set(score_names(job.config)) & set(job.config.data.keep):
        raise SpecError(f'The scores\' column is "{min(both)}". Take that out of keep.')
    if job.options.predictions:
        target = Place.of(job.options.predictions)
        sides = [path for join in joins_of(job.config) for path in join.paths]
        inputs = map(Place.of, job.options.predict + job.files + job.options.eval_files + sides)
        with objects.naming(target, " cannot be written"):
            if objects.is_file(target):
                is_taken = any(_matches(pattern, target) for pattern in inputs)
            else:
                is_taken = (
                    os.path.isdir(target.path)
                    if target.is_local
                    else bool(objects.names_in(target))
                )
        if is_taken:
            raise SpecError(f'"{target}" is an input or a folder. Change --predictions.')
        drafts.check_writable(target)


def _own_files(job: Job) -> list[str]:
    return [*job.files, *job.options.eval_files]


def _for_scoring(job: Job, config: Config) -> tuple[Config, list[str] | None]:
    """Returns the config that gives every row as the model takes it, and the `history_files`."""
    if not is_raw_log(config):
        return with_float_sequences(config), None
    config = with_data(config, sequence_types=job.typed_origin.data.sequence_types)
    config = with_histories(config, (replace(one, min_length=0) for one in histories_of(config)))
    return with_float_sequences(config), [*_own_files(job), *job.options.predict]


def _matches(pattern: Place, file: Place) -> bool:
    if pattern.is_local:  # A match may be a link.
        return file.real in map(os.path.realpath, (pattern.path, *glob.glob(pattern.path)))
    return file.real == pattern.real or fnmatch.fnmatchcase(file.real, pattern.real)


def write(trained: TrainedModel, results: IO[bytes]) -> None:
    """Writes each row's `keep` columns and scores, in order. A file is whole, or as it was."""
    target, count = trained.job.options.predictions, 0
    is_parquet = shown(target or "").lower().endswith(".parquet")
    tables = _groups(_scored(trained))
    if not is_parquet:
        tables = map(kept.for_csv, tables)
    first = next(tables)
    with contextlib.ExitStack() as stack:
        sink = str(stack.enter_context(drafts.staged_file(Place.of(target)))) if target else results
        kind = parquet.ParquetWriter if is_parquet else csv.CSVWriter
        writer = stack.enter_context(kind(sink, first.schema))
        for table in itertools.chain([first], tables):
            writer.write_table(kept.like(table, first.schema))
            count += len(table)
    tell(f"scored {count:,} rows")


def _first_rows(config: Config, files: str) -> tuple[Config, Mapping[str, Any]]:
    """Returns the config without what only training reads, and its first batch."""
    data = config.data

    def reading(**changes: Any) -> tuple[Config, Mapping[str, Any]]:
        label = data.label if data.batched_records else None  # There, it counts the rows.
        found = with_data(config, label=label, sample_weight=None, **changes)
        stored = as_stored(found) if is_raw_log(found) else found  # It need not hold the log.
        return found, next(read(stored, files, per_host_batch_size=ROWS_SEEN))

    needed = needed_columns(with_data(config, label=None, sample_weight=None))
    unused = {*data.labels, data.sample_weight} - needed.keys()
    if not data.columns or unused.isdisjoint(data.columns):
        return reading()
    readings, errors = {}, []
    without = {"columns": tuple(name for name in data.columns if name not in unused)}
    strict = {"short_lines": data.short_lines or "error"}  # A padded line would shift its cells.
    for name, changes in (("without", without), ("with", strict)):
        try:
            readings[name] = reading(**changes)
        except BatchError as error:
            errors.append(f"Read {name} the label's column: {error}")
    if not readings:
        raise BatchError("\n".join(errors))
    if data.short_lines == "error" and "with" in readings:
        return readings["with"]
    if len(readings) == 2 and not _are_alike(*(batch for _, batch in readings.values())):
        raise BatchError(
            f"{shown(files)} has no header, and can be read with the label's column or without "
            'it. If it has that column, set short_lines = "error" under [data]. If not, give it a '
            "header."
        )
    return next(iter(readings.values()))


def _are_alike(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    cells = ([each.tolist() for each in batch.get("keep", {}).values()] for batch in (one, other))
    same = one["features"] == other["features"] and np.array_equal(one["dense"], other["dense"])
    return same and next(cells) == next(cells)


def _scored(trained: TrainedModel) -> Iterator[pa.Table]:
    job = trained.job
    starts = [_first_rows(job.config, files) for files in job.options.predict]
    as_text = kept.of_mixed_types(batch for _, batch in starts if "keep" in batch)
    for files, (config, _) in zip(job.options.predict, starts, strict=True):
        if sum(widths := widths_in(config, [files])) != sum(job.widths) or (
            job.origin is job.config and widths != job.widths
        ):
            raise BatchError(
                f"The dense columns of {shown(files)} have {list(widths)} numbers, and the model "
                f"was trained on {list(job.widths)}."
            )
        config, history_files = _for_scoring(job, config)
        for batch, outputs in trained.outputs(config, files, history_files):
            mask = np.asarray(batch["mask"])
            scores = scores_of(outputs, job.binary)[mask]
            cells = {name: column[mask] for name, column in batch.get("keep", {}).items()}
            columns = {name: kept.array_of(one, name in as_text) for name, one in cells.items()}
            yield pa.table(columns | dict(zip(score_names(job.config), scores.T, strict=True)))


def _groups(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Joins batches. The first group fixes the types, so it waits for a value in each column."""
    held, rows, untyped = [], 0, None
    for table in tables:
        held.append(table)
        rows += len(table)
        empty = {field.name for field in table.schema if pa.types.is_null(field.type)}
        untyped = empty if untyped is None else untyped & empty
        if rows >= _ROWS_OF_GROUP and not untyped:
            yield kept.joined(held)
            held, rows = [], 0
    if held:
        yield kept.joined(held)
