"""`prepare --period`: its folders, and adding to them."""

import gzip
import json
import os
import shutil

import pyarrow as pa
import pytest

import tpuinput
from tests.parse.derived.tables import read_all
from tests.parse.histories import logs
from tpuinput import SpecError, prepare
from tpuinput._analysis.prepared import additions, inputs, periods
from tpuinput._cli.main import main
from tpuinput._storage import objects

pytestmark = pytest.mark.filterwarnings("ignore:.*have no match in")
CONFIG = """
global_batch_size = 4
tpu = "v5e-4"
data = { time = "at", keep = ["at"] }
tables.words = { vocabulary = "words.txt", dim = 8 }
tables.hashed = { vocabulary_size = 64, dim = 8 }
tables.numbers = { vocabulary_size = 10, dim = 8 }
features.word.table = "words"
features.hashed = { table = "hashed", column = "word", parse = "hash" }
features.number.table = "numbers"
"""
HISTORY = """
histories.seen = { by = "number", length = 4 }
features.past = { table = "words", column = "seen.word", sequence = true }
"""


def write_day(folder, day, words="ab", number=1):
    (folder / "logs").mkdir(exist_ok=True)
    lines = (f"2024-01-{day:02}T{hour:02}:00,{one},{number}\n" for hour, one in enumerate(words))
    (folder / f"logs/{day}.csv").write_text("at,word,number\n" + "".join(lines))


@pytest.fixture(params=["", HISTORY], ids=["rows", "histories"])
def job(tmp_path, request):
    """A folder with a prepared first day, and a second that waits."""
    (tmp_path / "job.toml").write_text(CONFIG + request.param)
    (tmp_path / "words.txt").write_text("a\nb\n")
    write_day(tmp_path, 1)
    add(tmp_path)
    write_day(tmp_path, 2)
    return tmp_path


def add(folder, **options):
    options = {"period": "1d"} | options
    return prepare(folder / "job.toml", folder / "logs", folder / "ready", **options)


def rows_of(folder):
    found = read_all(folder / "ready/config.toml", folder / "ready/data")
    return {time: {k: found[k][n] for k in found} for n, time in enumerate(found["at"])}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(folder, old, new):
    text = (folder / "job.toml").read_text()
    assert old in text
    (folder / "job.toml").write_text(text.replace(old, new))


def grown_and_moved(folder):
    write_day(folder, 1, "aba")
    (folder / "logs/1.csv").rename(folder / "logs/more.csv")


def compressed(path):
    path.with_suffix(".csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


@pytest.mark.parametrize(("period", "seconds"), [("1d", 86400), ("6h", 21600), ("90m", 5400)])
def test_each_row_lies_in_the_folder_of_its_time(tmp_path, period, seconds):
    times = [-1, 0, 5399, 5400, 21600, 86399, 86400, *range(200_000, 200_050)]
    (tmp_path / "job.toml").write_text(CONFIG.replace("keep", 'time_unit = "s", keep'))
    (tmp_path / "words.txt").write_text("a\n")
    log = pa.table({"at": times, "word": ["a"] * len(times), "number": [1] * len(times)})
    found = prepare(tmp_path / "job.toml", log, tmp_path / "ready", period=period, shards=6)
    assert found["periods"] == sorted({time // seconds for time in times})
    for number in found["periods"]:
        rows = read_all(tmp_path / "ready/config.toml", tmp_path / f"ready/data/period={number}")
        assert sorted(rows["at"]) == [time for time in times if time // seconds == number]
    assert len(list(tmp_path.glob(f"ready/data/period={number}/*"))) == 6


def test_only_new_files_are_added_wherever_the_old_ones_are(job, capsys):
    before = contents(job / "ready/data")
    (job / "logs/day=1").mkdir()
    shutil.copy(job / "logs/1.csv", job / "logs/day=1/retried.csv")
    shutil.copy(job / "logs/2.csv", job / "logs/retried.csv")
    with pytest.warns(UserWarning, match=r"retried\.csv is a copy of .*2\.csv"):
        found = add(job)
    write_day(job, 3, words="")
    assert (found["rows"], found["new_files"], found["periods"]) == (2, 1, [19724])
    assert before.items() <= contents(job / "ready/data").items()
    before = contents(job / "ready")
    command = ["prepare", f"{job}/job.toml", f"{job}/logs", f"--out={job}/ready", "--period=1d"]
    assert main(command) == 0
    assert "already" in capsys.readouterr().out
    assert contents(job / "ready") == before
    assert len(rows_of(job)) == 4


def test_tables_and_vocabularies_may_grow(job):
    edit(job, "= 10", "= 12")
    for day, words in ((2, "ca"), (3, "d")):
        write_day(job, day, words, number=11)
        tpuinput.build_vocabularies(job / "job.toml", job / f"logs/{day}.csv", extend=True)
        add(job)
    assert [row["word"] for _, row in sorted(rows_of(job).items())] == [[1], [2], [3], [1], [4]]
    assert len(list(job.glob("ready/vocabularies/*.txt"))) == 2  # The last config's stays.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda job: edit(job, "= 64", "= 65"),
            '"hashed", vocabulary_size was 64, and now it is 65',
        ),
        (lambda job: edit(job, "= 10", "= 9"), "vocabulary_size was 10"),
        (lambda job: edit(job, 'keep = ["at"]', "keep = []"), r"\[data\], keep was .*unset"),
        (lambda job: edit(job, 'features.number.table = "numbers"', ""), '"number"'),
        (lambda job: (job / "words.txt").write_text("b\na\n"), "vocabulary was"),
        (lambda job: write_day(job, 1, "aba"), r"1\.csv has grown since"),
        (lambda job: write_day(job, 1, "ba"), r"1\.csv has other bytes than"),
        (grown_and_moved, r"more\.csv starts with the rows of .*1\.csv"),
        (lambda job: compressed(job / "logs/1.csv"), r"1\.csv\.gz has other bytes than"),
        (lambda job: edit(job, "keep", 'missing = ["1"], keep'), "missing was"),
        (lambda job: (job / "ready/additions.json").write_text("{}"), "damaged"),
        (lambda job: (job / "ready/additions.json").write_text('{"version": 3}'), "Upgrade"),
        (lambda job: {"period": "2d"}, "periods of 86400 seconds"),
        (lambda job: {"format": "parquet"}, 'the format "arrow"'),
        (lambda job: {"period": "1 day"}, "such as 1d"),
        (lambda job: {"period": None}, "not an empty folder"),
    ],
)
def test_what_would_spoil_the_folder_is_refused(job, change, message):
    options = change(job)
    before = contents(job / "ready")
    with pytest.raises(SpecError, match=message):
        add(job, **(options if isinstance(options, dict) else {}))
    assert contents(job / "ready") == before


@pytest.mark.parametrize("rows", [1, 50, 70_000])
def test_a_table_that_has_grown_is_refused(job, rows):
    times = [f"2024-01-03T00:00:00.{row:06}" for row in range(rows + 3)]
    log = pa.table({"at": times, "word": ["a"] * len(times), "number": [1] * len(times)})

    def add_rows(table):
        return prepare(job / "job.toml", table, job / "ready", period="1d")["rows"]

    assert add_rows(log[:rows]) == rows
    with pytest.raises(SpecError, match="the table starts with the rows of an earlier table"):
        add_rows(log)
    assert add_rows(log[rows:]) == 3


def test_the_advice_for_a_bad_id_can_be_followed(job):
    write_day(job, 2, number=-1)
    with pytest.raises(tpuinput.BatchError, match="padding_id"):
        add(job)
    edit(job, '.number.table = "numbers"', '.number = { table = "numbers", padding_id = -1 }')
    assert add(job)["rows"] == 2


def test_a_sequence_of_integers_can_become_one_of_floats(tmp_path):
    config = (CONFIG + HISTORY).replace("keep", 'sequences = ["seen.stars"], keep')
    (tmp_path / "job.toml").write_text(config)
    (tmp_path / "words.txt").write_text("a\n")
    days = [
        pa.table({"at": [f"2024-01-0{day}"], "word": ["a"], "number": [1], "stars": [stars]})
        for day, stars in enumerate([4, 4.5, 1], 1)
    ]
    prepare(tmp_path / "job.toml", days[0], tmp_path / "ready", period="1d")
    with pytest.raises(tpuinput.BatchError, match="set sequence_types"):
        prepare(tmp_path / "job.toml", days, tmp_path / "ready", period="1d")
    edit(tmp_path, "keep", 'sequence_types = { "seen.stars" = "float32" }, keep')
    prepare(tmp_path / "job.toml", days, tmp_path / "ready", period="1d")
    (tmp_path / "latest").symlink_to("ready/data/period=19725")
    for files in ("ready/data", "latest"):
        (batch,) = tpuinput.read(
            tmp_path / "ready/config.toml", tmp_path / files, per_host_batch_size=3
        )
        assert batch["sequences"]["seen.stars"][batch["mask"]][-1].tolist() == [4, 4.5, 0, 0]


def test_a_run_that_died_is_replaced_and_repeats_no_row(job, monkeypatch):
    put = objects.put

    def dying(place, content):
        if place.name == additions.FILE:
            raise KeyboardInterrupt
        put(place, content)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(objects, "put", dying)
        add(job)
    write_day(job, 3)
    assert add(job, shards=3)["rows"] == 4
    assert len(read_all(job / "ready/config.toml", job / "ready/data")["at"]) == 6
    runs = json.loads((job / "ready/additions.json").read_text())["additions"]
    stores = {name for run in runs for name in run["stores"].values()}
    assert {path.stem for path in job.glob("ready/data/_events/*")} == stores


def test_a_run_that_overlaps_another_is_refused_and_nothing_is_lost(job, monkeypatch):
    put = objects.put

    def after_another(place, content):
        if place.name == additions.FILE:  # The rows are in place, and not yet listed.
            monkeypatch.undo()
            with pytest.raises(SpecError, match="Another run is writing"):
                add(job, shards=2)
        put(place, content)

    monkeypatch.setattr(objects, "put", after_another)
    assert add(job)["rows"] == 2 and add(job)["rows"] == 0
    assert len(read_all(job / "ready/config.toml", job / "ready/data")["at"]) == 4


def test_an_edit_between_the_samples_is_found_and_an_untouched_file_is_not_read(job, monkeypatch):
    file, line = job / "logs/2.csv", "2024-01-02T00:00,a,1\n"
    file.write_text("at,word,number\n" + line * 40_000)
    add(job)
    os.utime(file)
    write_day(job, 3)
    assert add(job)["new_files"] == 1
    with monkeypatch.context() as patched:
        patched.setattr(inputs, "checksum_of", None)
        assert add(job)["new_files"] == 0
    times = file.stat()
    file.write_text("at,word,number\n" + line * 6000 + line.replace("a", "b") + line * 33_999)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(SpecError, match=r"2\.csv is an edited version"):
        add(job)


def test_a_table_is_known_by_all_its_values_however_it_is_cut(job):
    def add_words(words, cut):
        log = pa.table({"at": ["2024-01-03"] * 100, "word": words, "number": [1, None] * 50})
        log = pa.concat_tables([log[:cut], log[cut:]])
        return prepare(job / "job.toml", log, job / "ready", period="1d")["rows"]

    assert add_words(["a"] * 100, 0) == 100 and add_words(["a"] * 100, 13) == 0
    with pytest.raises(SpecError, match="edited version of an earlier table"):
        add_words(["a"] * 20 + ["b"] + ["a"] * 79, 0)


def test_too_many_periods_and_no_time_are_refused(job, monkeypatch):
    monkeypatch.setattr(periods, "MAX_PERIODS", 1)
    with pytest.raises(SpecError, match="longer period"):
        prepare(job / "job.toml", job / "logs", job / "other", period="1h")
    edit(job, 'time = "at", ', "")
    with pytest.raises(SpecError, match='time = "timestamp"'):
        prepare(job / "job.toml", job / "logs", job / "other", period="1h")


def test_an_addition_needs_only_the_stores_that_its_histories_reach(tmp_path):
    (tmp_path / "job.toml").write_text(CONFIG + HISTORY)
    (tmp_path / "words.txt").write_text("a\nb\n")
    for day, words in enumerate(["aaa", "bbb", "ab", "a"], 1):
        write_day(tmp_path, day, words)
        add(tmp_path)
    first, *_ = json.loads((tmp_path / "ready/additions.json").read_text())["additions"]
    (tmp_path / f"ready/data/_events/{first['stores']['0']}.arrow").unlink()
    last = read_all(tmp_path / "ready/config.toml", tmp_path / "ready/data/period=19726")
    assert last["past"] == [[2, 2, 1, 2]]


@pytest.mark.parametrize("runner", [None, pytest.param("FnApiRunner", marks=pytest.mark.large)])
def test_days_are_added_and_read_in_a_bucket(tmp_path, gcs, runner):
    config, log = logs.write_config(tmp_path), sorted(logs.random_log(0), key=lambda x: x["time"])
    for file in logs.write_log(tmp_path, log, ["csv", "parquet"]):
        prepare(config, file, gcs.uri("ready"), period="1d", shards=2, steps=100, runner=runner)
    ready = tpuinput.load_config(gcs.uri("ready/config.toml"))
    batches = tpuinput.read(ready, gcs.uri("ready/data"), per_host_batch_size=16, order_by="period")
    assert logs.found_in(ready, batches) == logs.expected(log)
