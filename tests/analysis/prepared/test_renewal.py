"""Stored events get the ids of today's vocabularies and side tables, as a request's do."""

import random

import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import WRITERS, saved
from tpuinput import BatchError, SpecError

pytestmark = pytest.mark.filterwarnings("ignore:.*have no match in")
CONFIG = """
global_batch_size = 16
tpu = "v5p-8"
data = { time = "at", dense = ["row"], sequences = ["seen.items.year", "seen.row"] }
joins.items = { files = "items.csv", key = "item" }
histories.seen = { by = "user", length = 5, where = { kind = "view" } }
tables.words = { vocabulary = "words.txt", dim = 8 }
tables.small = { vocabulary_size = 50, dim = 8 }
features.word = { table = "words", column = "seen.word", sequence = true }
features.tags = { table = "words", column = "seen.tags", separator = "|" }
features.year = { table = "small", column = "seen.items.year", sequence = true }
features.item = { table = "small", column = "seen.item", sequence = true }
features.pair = { table = "small", cross = ["word", "item"], sequence = true }
"""
WORDS = "abcdef"


def day_of(draw, day):
    return [
        {
            "row": 20 * day + hour,
            "at": f"2024-01-0{day + 1}T{hour:02}:00",
            "user": draw.randrange(5),
            "kind": draw.choice(["view", "view", "skip"]),
            "word": draw.choice([*WORDS, None]),
            "tags": draw.sample(WORDS, draw.randrange(3)),
            "item": draw.randrange(6),
        }
        for hour in range(20)
    ]


def write_lookups(folder, words, years):
    (folder / "words.txt").write_text("".join(f"{word}\n" for word in words))
    (folder / "items.csv").write_text("item,year\n" + "".join(f"{k},{years[k]}\n" for k in years))


def add(folder, rows, formats=("csv",), **options):
    (logs := folder / "logs").mkdir(exist_ok=True)
    for number, format in enumerate(formats):
        table = pa.Table.from_pylist(rows[number :: len(formats)])
        saved(table, logs, format, f"{rows[0]['row']}-{number}")
    tpuinput.prepare(folder / "job.toml", logs, folder / "ready", period="1d", **options)


def rows_in(config, files):
    found = {}
    for batch in tpuinput.read(config, files, per_host_batch_size=128):
        columns = {k: x.tolist() for k, x in (batch["features"] | batch["sequences"]).items()}
        for place in batch["mask"].nonzero()[0]:
            found[int(batch["dense"][place, 0])] = {k: columns[k][place] for k in columns}
    return found


@pytest.mark.parametrize(
    ("seed", "runner"), [*((seed, None) for seed in range(6)), (6, "FnApiRunner")]
)
def test_earlier_events_get_todays_ids(tmp_path, seed, runner):
    draw, log = random.Random(seed), []
    (tmp_path / "job.toml").write_text(CONFIG)
    for day in range(3):
        words, years = WORDS[: day + 3], {k: draw.randrange(1, 50) for k in range(2 * day + 1)}
        write_lookups(tmp_path, words, years)
        log += (rows := day_of(draw, day))
        add(tmp_path, rows, draw.sample(list(WRITERS), 2), shards=draw.randint(1, 3), runner=runner)
        found = rows_in(tmp_path / "ready/config.toml", tmp_path / "ready/data")
        assert found == rows_in(tmp_path / "job.toml", tmp_path / "logs")
        for row in log:
            before = log[: row["row"]]
            seen = [x for x in before if x["user"] == row["user"] and x["kind"] == "view"][-5:]
            got = found[row["row"]]
            assert got["word"] == [words.find(x["word"] or "-") + 1 for x in seen]
            assert got["tags"] == [words.find(tag) + 1 for x in seen for tag in x["tags"]]
            assert got["year"] == [years.get(x["item"], 0) for x in seen]
            assert got["seen.items.year"][: len(seen)] == got["year"]


@pytest.fixture
def days(tmp_path):
    (tmp_path / "job.toml").write_text(CONFIG)
    write_lookups(tmp_path, "ab", {1: 7})
    return [day_of(random.Random(day), day) for day in range(2)]


def edit(folder, old, new):
    (folder / "job.toml").write_text((folder / "job.toml").read_text().replace(old, new))


def test_a_new_word_under_missing_holds_for_earlier_events(tmp_path, days):
    add(tmp_path, days[0])
    edit(tmp_path, "dense", 'missing = ["c"], dense')
    add(tmp_path, days[1])
    found = rows_in(tmp_path / "ready/config.toml", tmp_path / "ready/data")
    assert found == rows_in(tmp_path / "job.toml", tmp_path / "logs")


def test_a_side_table_that_spoils_an_earlier_event_is_refused(tmp_path, days):
    add(tmp_path, days[0])
    before = rows_in(*(ready := (tmp_path / "ready/config.toml", tmp_path / "ready/data")))
    write_lookups(tmp_path, "ab", {1: 99})
    with pytest.raises(BatchError, match=r"_events.*items\.csv, line 2"):
        add(tmp_path, [row | {"item": 2} for row in days[1]])
    assert rows_in(*ready) == before


def test_hashed_events_are_not_stored_as_words_so_missing_must_stay(tmp_path, days):
    edit(tmp_path, 'table = "words", column = "seen.tags"', 'table = "small", column = "seen.tags"')
    edit(tmp_path, "separator", 'parse = "hash", separator')
    add(tmp_path, days[0])
    (store,) = (tmp_path / "ready/data/_events").iterdir()
    cells = [name for name in pa.ipc.open_file(store).schema.names if "/cells/" in name]
    assert sorted(cells) == ["seen/cells/item", "seen/cells/word"]
    edit(tmp_path, "dense", 'missing = ["c"], dense')
    with pytest.raises(SpecError, match="missing was"):
        add(tmp_path, days[1])


def test_a_side_table_that_chooses_events_must_stay(tmp_path, days):
    edit(tmp_path, 'kind = "view"', '"items.year" = 7')
    add(tmp_path, days[0])
    write_lookups(tmp_path, "ab", {1: 7, 2: 7})
    with pytest.raises(SpecError, match=r'\[joins.items\] has changed.*"items.year"'):
        add(tmp_path, days[1])
    write_lookups(tmp_path, "abc", {1: 7})
    add(tmp_path, days[1])
    found = rows_in(tmp_path / "ready/config.toml", tmp_path / "ready/data")
    assert found == rows_in(tmp_path / "job.toml", tmp_path / "logs")
