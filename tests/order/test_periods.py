import pytest

from tests.order.logs import flat, run, write_rows
from tests.samples import ids_in, one_feature
from tpuinput import ShapeError, SpecError, Topology, feed, read

pytestmark = pytest.mark.filterwarnings("ignore:shuffle=True can draw")


@pytest.fixture
def config(tmp_path):
    return one_feature(tmp_path, size=10**6)


@pytest.fixture
def log(tmp_path):
    """A row's id is 100 times its day, and its number in the day."""
    for day, rows in {1: 50, 2: 3, 3: 0, 10: 33}.items():
        for part in range(2):
            ids = range(100 * day + part, 100 * day + rows, 2)
            write_rows(tmp_path / "log" / f"shard={part}" / f"day={day}" / "part.parquet", ids)
    return tmp_path / "log"


@pytest.mark.parametrize("options", [{}, {"shuffle": False}], ids=str)
def test_all_hosts_are_on_the_same_day_at_each_step(config, log, options):
    steps, _ = run(config, log, 2, 4, order_by="day", **options)
    days = [{one // 100 for one in flat([step])} for step in steps]
    assert days == [{1}] * 7 + [{2}] + [{10}] * 5
    assert sorted(flat(steps)) == [*range(100, 150), *range(200, 203), *range(1000, 1033)]
    assert (steps[0][0] == [100, 102, 104, 106]) == bool(options)


def test_a_feed_takes_the_days_in_order_in_each_epoch(config, log):
    ids = ids_in(feed(config, log, config.plan(topology=Topology(1, 1)), order_by="Day", epochs=2))
    assert [one // 100 for one in ids] == ([1] * 50 + [2] * 3 + [10] * 33) * 2
    assert ids[:86] != ids[86:] and sorted(ids[:86]) == sorted(ids[86:])


def test_the_remainder_is_each_days(config, log):
    steps, _ = run(config, log, 2, 4, order_by="day", remainder="drop")
    assert [one // 100 for one in flat(steps)] == [1] * 48 + [10] * 32
    with pytest.raises(ShapeError, match=r"day=2/part\.parquet is 3"):
        read(config, log, per_host_batch_size=2, order_by="day", remainder="error")


@pytest.mark.parametrize(
    "values",
    [
        ["-10", "-2", "0", "1.0", "02", "10"],
        ["2026.1", "2026.9", "2026.10"],
        ["2025-12-31", "2026-2-1", "2026-02-11", "2026-10-01"],
        ["2026-01-01 09%3A00", "2026-01-01 10%3A00", "2026-01-02 00%3A00"],
        ["d2", "d10", "e1"],
    ],
    ids=str,
)
def test_values_come_in_their_natural_order(tmp_path, config, values):
    for number, value in enumerate(values):
        write_rows(tmp_path / "log" / f"day={value}" / "part.csv", [number])
    steps, _ = run(config, tmp_path / "log", 1, 2, order_by="day")
    assert steps == [([number],) for number in range(len(values))]


def test_several_columns_order_one_after_the_other(tmp_path, config):
    for number, (month, day) in enumerate([(2, 9), (2, 28), (10, 1)]):
        write_rows(tmp_path / "log" / f"month={month}" / f"day={day}" / "part.csv", [number])
    assert flat(run(config, tmp_path / "log", 1, 2, order_by=["month", "day"])[0]) == [0, 1, 2]


def test_a_late_file_of_an_earlier_day_comes_first(config, log):
    first, state = run(config, log, 2, 4, None, 10, order_by="day")
    write_rows(log / "shard=0" / "day=1" / "late.parquet", [150])
    rest, state = run(config, log, 3, 2, state, order_by="day")
    assert flat(rest[:1]) == [150] and len(set(flat(first + rest))) == 87
    assert run(config, log, 1, 1, state, order_by="day")[0] == [] and not state["begun"]


@pytest.mark.parametrize(
    ("folder", "order_by", "message"),
    [
        ("date=1", "day", 'such as "day=1", .* has none. Its folders name "date"'),
        ("day=__HIVE_DEFAULT_PARTITION__", "day", 'no value for "day"'),
        ("day=1", 3, "order_by must be a partition column"),
    ],
)
def test_a_file_that_cannot_be_placed_is_refused(tmp_path, config, folder, order_by, message):
    path = write_rows(tmp_path / folder / "part.csv", [1])
    with pytest.raises(SpecError, match=message):
        read(config, path, per_host_batch_size=1, order_by=order_by)


def test_a_state_is_for_one_order(config, log):
    _, state = run(config, log, 1, 4, None, 1, order_by="day")
    with pytest.raises(SpecError, match=r"order_by=\['day'\], and now it is None"):
        run(config, log, 1, 4, state, shuffle=True)


def test_hadoops_folder_markers_are_in_no_period(config, log):
    options = {"per_host_batch_size": 16, "order_by": "day"}
    expected = ids_in(read(config, log, **options))
    for folder in [log / "shard=0", *log.glob("*/day=*")]:
        folder.with_name(f"{folder.name}_$folder$").touch()
    first = next(reader := read(config, log, **options))
    assert ids_in([first, *read(config, log, state=reader.get_state(), **options)]) == expected
