"""One run of `prepare`: it writes the shards, fits limits on them, and puts the folder in place."""

import dataclasses
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pyarrow import fs

from tpuinput._analysis.derived.sample import doubts_about
from tpuinput._analysis.prepared import additions, periods, prepared_config, same_meaning
from tpuinput._analysis.prepared.additions import Additions
from tpuinput._analysis.prepared.inputs import Inputs, sort_inputs
from tpuinput._analysis.prepared.log_shards import LogSharding, check_histories
from tpuinput._analysis.prepared.names import CONFIG_FILE, DATA_FOLDER, LIMITS_FILE, MAX_SHARDS
from tpuinput._analysis.prepared.shards import Sharding, WrittenShard, shards_needed
from tpuinput._analysis.runners import pieces
from tpuinput._analysis.runners.runner import LocalRunner, Runner
from tpuinput._analysis.survey import Survey, affordable_rows, survey
from tpuinput._config.columns import default_split
from tpuinput._config.limits_file import save_limits
from tpuinput._config.loading import MAX_CONFIG_BYTES, load_config
from tpuinput._config.model import Config, histories_of
from tpuinput._order.corpus import Corpus
from tpuinput._parse.bad_rows import BadRows
from tpuinput._parse.histories import grouping
from tpuinput._parse.histories.renewal import lookups_digest
from tpuinput._parse.joins.copies import used_cells
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import BatchError, SpecError
from tpuinput._storage import locks, objects
from tpuinput._storage.documents import Files, exists, read_document
from tpuinput._storage.drafts import drafted_folder
from tpuinput._storage.listing import Listing
from tpuinput._storage.places import Place

_SAMPLE = 100_000


class _Written(NamedTuple):
    shards: int
    by_shard: dict[int, WrittenShard]
    bad: BadRows


@dataclasses.dataclass(frozen=True)
class Preparation:
    """It has the arguments of `prepare`, checked."""

    target: Place
    plan: Plan
    tpu: str | None
    format: str
    seed: int
    shards: int | None
    seconds: int  # Of a period, or 0.
    steps: int
    headroom: float
    cluster: Runner | None

    def run(
        self, config: Config, files: Files, filesystem: fs.FileSystem | None, threads: int | None
    ) -> dict[str, Any]:
        has_split, config = bool(config.data.split_by), self._checked(config)
        read = partial(Corpus, files=files, filesystem=filesystem, num_threads=threads)
        if not self.seconds or not exists(self.target / additions.FILE):
            # A new folder appears whole, and of two runs that make it the later is refused.
            return self._run(config, has_split, read, Additions(self.seconds, self.format), None)
        with locks.locked(self.target) as confirm_lock:
            earlier = additions.found_in(self.target, self.seconds, self.format)
            return self._run(config, has_split, read, earlier, confirm_lock)

    def _run(
        self,
        config: Config,
        has_split: bool,
        read: Callable[[Config], Corpus],
        earlier: Additions,
        confirm_lock: Callable[[], None] | None,
    ) -> dict[str, Any]:
        if then := earlier.runs and load_config((self.target / CONFIG_FILE).full).prepared_from:
            config = same_meaning.with_shapes_of(then, config)
        corpus, inputs = read(config), Inputs({}, {})
        if then:
            same_meaning.check_same_meaning(then, corpus.config, self.target)
        if self.seconds:
            added = {key: one for run in earlier.runs for key, one in run.files.items()}
            if not (inputs := sort_inputs(corpus, added)).new:
                if not then:
                    raise corpus.empty()
                return self._figures(_Written(0, {}, BadRows(config.data)), {}, 0)
            corpus = Corpus(
                corpus.config, Listing([*inputs.new.values()]), None, corpus.num_threads
            )
        side_tables = used_cells(config.prepared_from or config)
        for doubt in doubts_about(corpus):
            warnings.warn(doubt, stacklevel=4)
        top = {"tpu": self.tpu, "num_hosts": self.plan.topology.num_hosts}
        top["global_batch_size"] = self.plan.global_batch_size
        names = {join: name for join, (name, _) in side_tables.items()}
        if then:
            same_meaning.check_same_events(then, names, self.target)
        text = prepared_config.text_of(corpus.config, top, self.format, names, has_split=has_split)
        copies = dict([*side_tables.values(), *prepared_config.vocabulary_files(config)])
        if then and confirm_lock:
            return self._add(corpus, text, copies, earlier, inputs, confirm_lock)
        return self._create(corpus, text, copies, earlier, inputs)

    def _checked(self, config: Config) -> Config:
        """Returns the config that the files are read with."""
        raw = config.prepared_from
        if raw and (self.seconds or histories_of(config)):
            raise SpecError(
                "Periods and histories need each row's time, which prepared data does not keep. "
                "Prepare the raw files, with the raw config."
            )
        if histories_of(config):
            check_histories(config, self.format)
        # Each row's side of a holdout is stored, since the ids no longer tell its raw values.
        split_by = raw.data.split_by if raw else config.data.split_by or default_split(config)
        config = replace(config, data=replace(config.data, split_by=split_by))
        return periods.with_time(config) if self.seconds else config

    def _create(
        self,
        corpus: Corpus,
        text: str,
        copies: Mapping[str, bytes],
        earlier: Additions,
        inputs: Inputs,
    ) -> dict[str, Any]:
        with drafted_folder(self.target, CONFIG_FILE) as draft:
            data = draft / DATA_FOLDER
            written = self._write(corpus, text, draft, data, data, earlier)
            for number, history in enumerate(histories_of(corpus.config)):
                if not any(one.events[number] for one in written.by_shard.values()):
                    raise grouping.no_events(history)
            if not any(one.rows for one in written.by_shard.values()):
                raise grouping.no_rows_left(histories_of(corpus.config))
            found = self._measured(corpus, text, [data.full], is_whole=True)
            with objects.naming(self.target, " cannot be written"):
                if self.seconds:
                    now = self._with_run(earlier, corpus, inputs, written)
                    objects.put(draft / additions.FILE, now.text().encode())
                _put_settings(draft, text, copies, found)
        return self._figures(written, found.results, len(inputs.new))

    def _add(
        self,
        corpus: Corpus,
        text: str,
        copies: Mapping[str, bytes],
        earlier: Additions,
        inputs: Inputs,
        confirm_lock: Callable[[], None],
    ) -> dict[str, Any]:
        target, data = self.target, self.target / DATA_FOLDER
        with additions.adding(data, earlier) as draft:
            written = self._write(corpus, text, draft, draft, data, earlier)
            rows = [(at / path).full for at in (data, draft) for path in additions.row_files(at)]
            found = self._measured(corpus, text, rows, is_whole=False)
            now = self._with_run(earlier, corpus, inputs, written)
            confirm_lock()
            additions.check_alone(target, earlier)
            old_text = read_document((target / CONFIG_FILE).full, "config", MAX_CONFIG_BYTES)
            with objects.naming(target, " cannot be written"):
                _put_settings(target, text, copies, found)
            files = sum(one.files for one in written.by_shard.values())
            additions.publish(target, data, draft, now, files)
        additions.remove_old_copies(target, text, old_text)  # A running job may have the old one.
        return self._figures(written, found.results, len(inputs.new))

    def _with_run(
        self, earlier: Additions, corpus: Corpus, inputs: Inputs, written: _Written
    ) -> Additions:
        files = inputs.added(self.cluster or LocalRunner(corpus.num_threads, None))
        return earlier.after(files, inputs.stamps, written.shards, written.by_shard)

    def _write(
        self,
        corpus: Corpus,
        text: str,
        scratch: Place,
        folder: Place,
        stores: Place,
        earlier: Additions,
    ) -> _Written:
        config, stored = corpus.config, corpus.as_stored()
        on_disk = scratch.path if scratch.is_local else None
        work = self.cluster or LocalRunner(corpus.num_threads, on_disk)
        rows = pieces.count_rows(stored, work, scratch)
        tasks = pieces.pieces_of(stored)
        sample = partial(next, tasks[0].blocks(config))
        with work.shared(config) as shared:
            if self.seconds:
                counts = periods.rows_by_period(shared, self.seconds, work, tasks)
            common = rows, 1, self.seed, self.format, folder
            timed = *common, self.seconds, len(earlier.runs)
            sharding = Sharding(shared, *common)
            if histories_of(config):
                known, lookups = [x.stores for x in earlier.runs], lookups_digest(_config_in(text))
                sharding = LogSharding(shared, *timed, stores, known, lookups)
                held = max((one.store_bytes for one in earlier.runs), default=0)
                wanted = self.shards or replace(sharding, config=config).shards_needed(
                    sample(), held
                )
            else:
                wanted = self.shards or shards_needed(config, sample(), rows)
            shards = min(wanted, rows, MAX_SHARDS)
            if self.seconds and histories_of(config):
                periods.check_files(sum(min(count, shards) for count in counts.values()))
            elif self.seconds:
                each = tuple(-(-count * shards // rows) for count in counts.values())
                sharding, shards = (
                    periods.PeriodSharding(shared, *timed, (*counts,), each),
                    sum(each),
                )
            return _Written(shards, *replace(sharding, shards=shards).write(work, tasks))

    def _measured(self, corpus: Corpus, text: str, files: list[str], *, is_whole: bool) -> Survey:
        """Reads the shards back as a job will. Histories and a growing folder are sampled."""
        prepared = _config_in(text)
        raw, has_histories = corpus.given_config, bool(histories_of(prepared))
        prepared = replace(prepared, prepared_from=raw.prepared_from or raw)
        output, plan = Corpus(prepared, files, None, corpus.num_threads), prepared.plan()
        sample = None if is_whole and not has_histories else affordable_rows(prepared, plan)
        surveyed = partial(survey, steps=self.steps, headroom=self.headroom)
        found = surveyed(output, plan, sample=sample, runner=self.cluster)
        if problems := found.results["problems"]:
            if not has_histories:  # The raw rows can say more.
                problems = (
                    surveyed(corpus, self.plan, sample=_SAMPLE).results["problems"] or problems
                )
            raise BatchError("\n".join(problems))
        return found

    def _figures(self, written: _Written, found: Mapping[str, Any], files: int) -> dict[str, Any]:
        shards = written.by_shard.values()
        figures = {
            "rows": sum(one.rows for one in shards),
            **written.bad.results(),
            "shards": sum(one.files for one in shards),
            "format": self.format,
            "bytes": sum(one.file_bytes for one in shards),
            "limits": found.get("limits", {}),
        }
        if short := sum(one.taken - one.rows for one in shards):
            figures["short_histories"] = short
        if found and found["rows"] < found["total_rows"]:
            figures["limits_sample"] = found["rows"]
        if self.seconds:
            figures["periods"] = sorted({period for one in shards for period in one.periods})
            figures["new_files"] = files
        return figures


def _config_in(text: str) -> Config:
    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, CONFIG_FILE)).write_text(text, "utf-8")
        return load_config(path)


def _put_settings(folder: Place, text: str, copies: Mapping[str, bytes], found: Survey) -> None:
    for name, content in copies.items():
        objects.put(folder / name, content)
    if found.packing:
        with tempfile.TemporaryDirectory() as scratch:
            save_limits(found.plan, limits := Path(scratch, LIMITS_FILE))
            objects.put(folder / LIMITS_FILE, limits.read_bytes())
    objects.put(folder / CONFIG_FILE, text.encode())
