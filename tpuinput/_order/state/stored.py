"""A reader's state: writes it, and reads it into the schedule of the rows that remain."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpuinput._config.model import statistics_of, vocabularies_of
from tpuinput._order import manifest
from tpuinput._order.corpus import Corpus
from tpuinput._order.entry_points import EntryPoint
from tpuinput._order.manifest import FileEntry
from tpuinput._order.parts import Part, PartLayout, ReadSettings
from tpuinput._order.remaining import RowsTaken
from tpuinput._order.schedule import Finished, Period, Schedule
from tpuinput._order.state.migration import schedule_of_old_state
from tpuinput._spec.checks import whole_number
from tpuinput._spec.errors import Error, SpecError
from tpuinput._storage.documents import check_version
from tpuinput._storage.files import File

STATE_VERSION = 4
_MOST_HOSTS = 2**20


class Resumed(NamedTuple):
    schedule: Schedule
    entries: dict[File, FileEntry]  # For `manifest.check_counts`, once the rows are counted.


def state_at(schedule: Schedule, step: int, seed: int) -> dict[str, Any]:
    step, settings = _count("step", step), schedule.settings
    if step < schedule.first_step:
        raise SpecError(
            f"step counts from the start of the epoch. This reader resumed at step "
            f"{schedule.first_step}, and so has no state for step {step}."
        )
    files, rows, begun = schedule.progress(step)
    state: dict[str, Any] = {"version": STATE_VERSION, "step": step}
    state |= {"shuffle": True} if settings.shuffle else {}
    state |= {"shuffle_buffer_size": settings.window, "seed": seed}
    state |= {"order_by": list(settings.order_by)} if settings.order_by else {}
    state |= {"files": schedule.manifest, "finished": [files, rows]}
    state["begun"] = [
        {
            "parts": [_stored(part, schedule.first_file_of[part]) for part in period.parts],
            "taken": list(map(list, period.history)),
        }
        for period in begun
    ]
    if begun and not schedule.needs_count:
        row, part = begun[0].history[0].each, begun[0].parts[0]
        state["seek"] = list(part.corpus.entry_points.before(row - row % (part.layout.window or 1)))
        state["read_by"] = _row_settings(schedule.corpus)
    if vocabularies := vocabularies_of(schedule.corpus.given_config):
        words = {name: [x.oov_buckets, x.size, x.digest] for name, x in vocabularies.items()}
        state["vocabularies"] = words
    if statistics := statistics_of(schedule.corpus.given_config):
        state["statistics"] = statistics.digest
    return state


def is_seeded(state: Mapping[str, Any]) -> bool:
    """Tells whether a state's reader shuffled at all. If not, its seed is stored as 0."""
    return bool(state.get("shuffle") or state.get("shuffle_buffer_size"))


def _row_settings(corpus: Corpus) -> dict[str, Any]:
    """Returns the settings that decide which lines are rows, for files that are not counted."""
    data = corpus.given_config.data
    found = {"skip_lines": data.skip_lines, "header": data.header, "empty_lines": data.empty_lines}
    return {key: value for key, value in found.items() if value is not None}


def _stored(part: Part, first_file: int) -> list[int]:
    return [first_file, len(part.corpus.files), part.corpus.most_seek_points, *part.layout]


def resumed(state: object, corpus: Corpus, settings: ReadSettings, seed: int) -> Resumed:
    """Checks a state against the arguments and the files. It may not count the rows yet."""
    if not isinstance(state, Mapping):
        raise SpecError(f"state must be the dict from get_state, not {state!r:.60}.")
    if "reader" in state:
        raise SpecError("This is the state of a feed. Give it to `feed`, or pass a reader's.")
    check_version("reader state", state.get("version"), STATE_VERSION)
    try:
        _check_order(state, settings, seed)
        if state["version"] < 3:
            return Resumed(schedule_of_old_state(state, corpus, settings), {})
        _check_row_settings(state.get("read_by", {}), corpus)
        _check_vocabularies(state.get("vocabularies", {}), corpus)
        _check_statistics(state.get("statistics"), corpus)
        return _from_dict(state, corpus, settings)
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, zlib.error) as error:
        raise SpecError(
            f"The state is damaged ({error!r:.100}). Pass it as get_state gave it."
        ) from None


def _check_order(state: Mapping[str, Any], settings: ReadSettings, seed: int) -> None:
    pairs: dict[str, tuple[object, object]] = {
        "order_by": (list(state.get("order_by", [])) or None, list(settings.order_by) or None),
        "shuffle": (state.get("shuffle", False), settings.shuffle),
    }
    # Begun files keep their window, so its size may change.
    if not settings.shuffle and bool(state["shuffle_buffer_size"]) != bool(settings.window):
        pairs["shuffle_buffer_size"] = state["shuffle_buffer_size"], settings.window
    for key, (then, now) in (pairs | {"seed": (state["seed"], seed)}).items():
        if then != now:
            raise SpecError(
                f"The state was saved with {key}={then!r:.40}, and now it is {now!r}. Pass the "
                "same value, or start the epoch again."
            )


def _check_row_settings(stored: Mapping[str, Any], corpus: Corpus) -> None:
    for key, then in stored.items():
        if (now := _row_settings(corpus).get(key)) != then:
            raise SpecError(
                f"The state was saved with {key} = {then!r:.40} under [data], and now it is "
                f"{now!r}, which changes the rows. Change it back, or start the epoch again."
            )


def _check_vocabularies(stored: Mapping[str, Any], corpus: Corpus) -> None:
    vocabularies = vocabularies_of(corpus.given_config)
    for table in sorted(stored.keys() | vocabularies.keys()):
        now, (buckets, size, digest) = vocabularies.get(table), stored.get(table, (None, 0, ""))
        is_alike = now and now.oov_buckets == buckets
        if not (now and is_alike and (now.digest == digest or now.starts_with(size, digest))):
            raise SpecError(
                f'The vocabulary of table "{table}" has changed since the state was saved, so the '
                "ids would differ. Put it back; it may only grow, as under `tpuinput vocabulary "
                "--extend`. Or start the epoch again."
            )


def _check_statistics(digest: str | None, corpus: Corpus) -> None:
    if digest and (now := statistics_of(corpus.given_config)) and now.digest != digest:
        raise SpecError(
            f"{now.name} has changed since the state was saved, so the features would differ. Put "
            "it back, or start the epoch again."
        )


def _from_dict(state: Mapping[str, Any], corpus: Corpus, settings: ReadSettings) -> Resumed:
    entries = manifest.decoded(state["files"])
    files, joined = manifest.matched(entries, corpus)
    finished, finished_rows = state["finished"]
    finished = whole_number("finished", finished, minimum=0, maximum=len(files))
    unread, begun = dict(enumerate(files[finished:], finished)), []
    for period in state["begun"]:
        parts = []
        for first, count, most, hosts, window, dropped, *later in period["parts"]:
            members = [unread.pop(number) for number in range(first, first + max(count, 1))]
            most = whole_number("seek points", most) if settings.shuffle else None
            layout = PartLayout(_hosts(hosts), _count("window", window), _count("rows", dropped))
            subset = corpus.subset(members, most)
            if state["version"] == 3:
                layout = layout.before_version_4(subset, settings)
            else:
                layout = layout._replace(old_cuts=_count("old_cuts", later[0]))
            parts.append(Part(subset, settings, layout))
        history = [
            RowsTaken(_hosts(hosts), _count("rows", rows), _count("rows", each))
            for hosts, rows, each in period["taken"]
        ]
        begun.append(Period(parts, history))
    if "seek" in state:
        known = begun[0].parts[0].corpus.entry_points
        known.add(EntryPoint(*(_count("seek", number) for number in state["seek"])))
        known.note_rows(begun[0].history[0].each)
    uncounted = [entry._replace(counted="") for entry in entries[:finished]]
    done = Finished(uncounted, _count("rows", finished_rows))
    step = _count("step", state["step"])
    schedule = Schedule(corpus, settings, [*unread.values(), *joined], begun, done, step)
    return Resumed(schedule, dict(zip(files, entries, strict=True)))


def _count(name: str, value: Any) -> int:
    return whole_number(name, value, minimum=0, maximum=2**53)


def _hosts(value: Any) -> int:
    return whole_number("hosts", value, maximum=_MOST_HOSTS)
