"""Adds new files to a folder of periods, and leaves what it has as it is.

`additions.json` lists each run's input files and stores of events. It is written last, so whatever
it does not list is left over from a run that was killed, and the next run removes that.
"""

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple

from tpuinput._analysis.prepared.log_shards import EarlierStores
from tpuinput._analysis.prepared.prepared_config import VOCABULARIES
from tpuinput._analysis.prepared.shards import WrittenShard
from tpuinput._config import counts, model, writing
from tpuinput._config.columns import used_joins
from tpuinput._config.data_section import LAYOUT_KEYS
from tpuinput._config.model import Config, FeatureSource
from tpuinput._order.corpus import Corpus
from tpuinput._order.periods import natural_key
from tpuinput._order.workers import thread_pool
from tpuinput._parse.histories import store_files
from tpuinput._parse.joins import copies
from tpuinput._plan.plan import FrozenMap
from tpuinput._spec.errors import Error, SpecError, within
from tpuinput._storage import drafts, objects
from tpuinput._storage.documents import check_version, exists, read_document
from tpuinput._storage.files import File
from tpuinput._storage.listing import list_beside
from tpuinput._storage.places import Place

VERSION = 1
FILE = "additions.json"
_MAX_BYTES = 2**30
_SAMPLES = 16  # Of `Corpus.digest`. Stored digests depend on it.
_ROWS_NAME = re.compile(r"period=[^/]*/part-(\d+)-[^/]*")
_FREE_KEYS = {*LAYOUT_KEYS, "on_bad_row", "max_bad_rows", "batched_records", "missing"}
_ADVICE = "Change it back, or prepare all the files again in a new folder."


class Addition(NamedTuple):
    files: dict[str, str]  # Each input's name, by what tells its content.
    stores: EarlierStores
    store_bytes: int  # Of all its stores, as readers hold them.


class Additions(NamedTuple):
    seconds: int  # Of a period.
    format: str
    runs: Sequence[Addition] = ()

    def text(self) -> str:
        runs = [
            {"files": x.files, "shards": x.stores.shards, "stores": x.stores.names}
            | {"store_bytes": x.store_bytes}
            for x in self.runs
        ]
        top = {"version": VERSION, "period_seconds": self.seconds, "format": self.format}
        return json.dumps(top | {"additions": runs}, indent=1)

    def after(
        self, files: dict[str, str], shards: int, written: Mapping[int, WrittenShard]
    ) -> "Additions":
        stores = EarlierStores(shards, {n: one.store for n, one in written.items() if one.store})
        size = sum(one.store_bytes for one in written.values())
        return self._replace(runs=[*self.runs, Addition(files, stores, size)])

    def new_files(self, corpus: Corpus) -> dict[str, File]:
        """Returns those that no run has added, by what tells their content wherever they are."""
        with thread_pool(corpus.files_at_once) as pool:
            digests = list(pool.map(lambda file: corpus.digest(file, _SAMPLES), corpus.files))
        added, found = {k: name for run in self.runs for k, name in run.files.items()}, {}
        names = set(added.values())
        for file, digest in zip(corpus.files, digests, strict=True):
            folders = (f"{key}={value}" for key, value in file.partitions.items())
            key = " ".join([str(file.size), f"{digest:08x}", *folders])
            if key not in added and file.path and file.path in names:
                raise SpecError(
                    f"{file.name} has changed since it was added to this folder, and adding it "
                    "again could repeat its rows. If all its rows are new, give it a new name. "
                    "Otherwise put the old one back, and write the new rows to a file of their own."
                )
            while key in found:  # Two files of one run may have the same content.
                key += "+"
            found[key] = file
        return {key: file for key, file in found.items() if key not in added}


def found_in(folder: Place, seconds: int, format: str) -> Additions:
    """Returns what earlier runs have added, which may be nothing."""
    if not exists(place := folder / FILE):
        return Additions(seconds, format)
    text = read_document(place.full, "list of additions", _MAX_BYTES)
    with within(str(place)):
        try:
            found = _additions(json.loads(text))
        except Error:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise SpecError(f"It is damaged ({error!r:.100}). Put it back as it was.") from None
    if found.seconds != seconds:
        raise SpecError(f"{folder} has periods of {found.seconds} seconds. {_ADVICE}")
    if found.format != format:
        raise SpecError(f'{folder} has the format "{found.format}". {_ADVICE}')
    return found


def period_seconds_of(rows: File) -> int:
    """Returns the length of the period of a file of rows, or 0 if its folder does not say."""
    if found := re.fullmatch(rf"(?s)(.*/)[^/]+/{_ROWS_NAME.pattern}", rows.path):
        with suppress(FileNotFoundError, LookupError, TypeError, ValueError):
            file = list_beside(rows, found[1] + FILE)
            return int(json.loads(file.sample(file.size))["period_seconds"])
    return 0


def _additions(top: dict[str, Any]) -> Additions:
    check_version("list of additions", top["version"], VERSION)
    runs = []
    for run in top["additions"]:
        names = {int(shard): str(name) for shard, name in run["stores"].items()}
        stores = EarlierStores(int(run["shards"]), names)
        runs.append(Addition(dict(run["files"]), stores, int(run["store_bytes"])))
    return Additions(top["period_seconds"], top["format"], runs)


def with_shapes_of(then: Config, config: Config) -> Config:
    """What the first run's rows have told holds for every later run."""
    stored = (then.data.sequence_types or {}).items()
    types = {name: kind for name, kind in stored if name in config.data.sequences}
    types |= config.data.sequence_types or {}
    config = replace(config, data=replace(config.data, sequence_types=FrozenMap(types) or None))
    is_open = config.dense_widths is None and config.data.dense == then.data.dense
    return model.with_dense_widths(config, model.dense_widths(then)) if is_open else config


def check_same_meaning(then: Config, now: Config, folder: Place) -> None:
    """Refuses a config under which the folder's rows would have had other ids or numbers."""
    old, new = _meaning(then), _meaning(now)
    for path in then.sources.keys() & now.sources.keys():
        place = f'feature "{path}"'
        new[place] = _as_before(then.sources[path], now.sources[path], old[place], new[place])
    if set(then.data.missing) <= set(now.data.missing):
        new["[data]"]["missing"] = old["[data]"]["missing"]
    for place in sorted(old | new, reverse=True):  # A feature can change the default split_by.
        before, after = old.get(place, {}), new.get(place, {})
        for key in (key for key in before | after if before.get(key) != after.get(key)):
            was, is_now = (repr(one[key]) if key in one else "unset" for one in (before, after))
            raise SpecError(
                f"{folder} was prepared with another config. In {place}, {key} was {was}, and now "
                f"it is {is_now}. {_ADVICE}"
            )


def _meaning(config: Config) -> dict[str, dict[str, Any]]:
    data = {k: one for k, one in writing.data_keys(config.data).items() if k not in _FREE_KEYS}
    data |= {"missing": config.data.missing, "dense_widths": model.dense_widths(config)}
    if statistics := model.statistics_of(config):
        data["statistics"] = statistics.digest
    found = {"[data]": data}
    found |= {f"[histories.{k}]": one for k, one in writing.history_keys(config).items()}
    found |= {f"[joins.{x.name}]": {"key": (x.keys, x.side_keys)} for x in used_joins(config)}
    for path, source in config.sources.items():
        table, words = source.spec.table, source.vocabulary
        keys = {"table": table.name, "vocabulary_size": table.vocabulary_size}
        keys |= {"oov_buckets": words.oov_buckets, "vocabulary": words.digest} if words else {}
        found[f'feature "{path}"'] = writing.feature_keys(source) | keys
    return found


def _as_before(
    then: FeatureSource, now: FeatureSource, old: dict[str, Any], new: dict[str, Any]
) -> dict[str, Any]:
    """Undoes in a feature's keys the changes that leave each earlier row as it is."""
    free, words = [], then.vocabulary
    if words and now.vocabulary and now.vocabulary.starts_with(words.size, words.digest):
        free += ["vocabulary", "vocabulary_size"]
    if then.reads_integers and old["on_invalid"] == "error":  # Every earlier id was in the table.
        free += ["vocabulary_size"] * (new["vocabulary_size"] > old["vocabulary_size"])
        is_outside = not 0 <= new.get("padding_id", -1) < old["vocabulary_size"]
        free += ["padding_id"] * ("padding_id" not in old and is_outside)
    free += ["on_invalid"] * (old["on_invalid"] == "error")
    if old["truncate"] == "error" and new.get("max_length", 2**31) >= old.get("max_length", 2**31):
        free += ["truncate", "max_length"]
    return {k: one for k, one in new.items() if k not in free} | {
        k: old[k] for k in free if k in old
    }


@contextmanager
def adding(data: Place, earlier: Additions) -> Iterator[Place]:
    """Yields a hidden folder inside `data` for the new rows, and removes it at the end."""
    drafts.check_writable_in(data)
    _remove_leftovers(data, earlier)
    draft = data / f"{store_files.DRAFT_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        if draft.is_local:
            os.mkdir(draft.path)
        yield draft
    finally:
        with suppress(OSError):
            objects.remove_folder(draft)


def _remove_leftovers(data: Place, earlier: Additions) -> None:
    stores = {store_files.file_name(x) for run in earlier.runs for x in run.stores.names.values()}

    def is_left_over(path: str) -> bool:
        if rows := _ROWS_NAME.fullmatch(path):
            return int(rows[1]) >= len(earlier.runs)
        return path.startswith(f"{store_files.FOLDER}/") and path not in stores

    with objects.naming(data, " cannot be written"):
        paths = objects.files_in(data)
        objects.for_each(objects.remove, [data / path for path in paths if is_left_over(path)])
        for name in {path.partition("/")[0] for path in paths}:
            if name.startswith(store_files.DRAFT_PREFIX):
                objects.remove_folder(data / name)


def row_files(data: Place) -> list[str]:
    """Returns the files of rows in a folder of periods, in the order of their periods."""
    with objects.naming(data, " cannot be listed"):
        paths = [path for path in objects.files_in(data) if _ROWS_NAME.fullmatch(path)]
    return sorted(paths, key=natural_key)


def publish(target: Place, data: Place, draft: Place, now: Additions, files: int) -> None:
    """Puts the draft's files of rows in place. The folder must have a config that can read them."""

    def place(path: str) -> None:
        if data.is_local:
            os.makedirs((data / path).parent.path, exist_ok=True)
        objects.move(draft / path, data / path)

    with objects.naming(target, " cannot be written"):
        objects.for_each(place, paths := row_files(draft))
        stores = map(store_files.file_name, now.runs[-1].stores.names.values())
        if len(paths) != files or not {*paths, *stores} <= set(objects.files_in(data)):
            raise _not_alone(target)
        objects.put(target / FILE, now.text().encode())


def check_alone(target: Place, earlier: Additions) -> None:
    if found_in(target, earlier.seconds, earlier.format) != earlier:
        raise _not_alone(target)


def _not_alone(target: Place) -> SpecError:
    return SpecError(f"Another run has written in {target} meanwhile. Run this one again after it.")


def remove_old_copies(target: Place, *configs: str) -> None:
    """Removes the vocabularies and side tables that none of these configs names."""
    with suppress(OSError):
        for folder in (VOCABULARIES, copies.FOLDER):
            for name in (f"{folder}/{one}" for one in objects.files_in(target / folder)):
                if not any(name.removesuffix(counts.SUFFIX) in text for text in configs):
                    objects.remove(target / name)
