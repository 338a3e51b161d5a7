import pytest
from pyarrow import fs

from tests.samples import one_feature, xs_of
from tpuinput import SpecError
from tpuinput._storage import places

NAMES = ["d/a.csv", "d/b.csv", "d/deep/c.csv", "d/e.txt", "odd [1] %20.csv"]


@pytest.fixture
def config(tmp_path, monkeypatch):
    (tmp_path / "d/deep").mkdir(parents=True)
    (tmp_path / "empty").mkdir()
    for number, name in enumerate([*NAMES, "d/_SUCCESS", "d/.a.csv.crc"]):
        (tmp_path / name).write_text(f"x\n{number}\n")
    monkeypatch.chdir(tmp_path)
    return one_feature(tmp_path)


@pytest.mark.parametrize(
    ("files", "numbers"),
    [
        ("d", [0, 1, 2, 3]),
        ("./d/", [0, 1, 2, 3]),
        ("d/*.csv", [0, 1]),
        ("*/[b-e].???", [1, 3]),
        ("d/**/*.csv", [0, 1, 2]),
        ("d/**", [0, 1, 2, 3]),
        ("d/**/*", [0, 1, 2, 3]),
        (["d/e.txt", "d/a.csv"], [3, 0]),
        ({"d/e.txt", "d/a.csv"}, [0, 3]),
        (NAMES[4], [4]),
    ],
    ids=range(10),
)
def test_globs_and_folders(config, files, numbers):
    assert xs_of(config, files) == [[number] for number in numbers]


def test_a_file_that_is_listed_twice_is_read_twice_with_a_warning(config):
    with pytest.warns(UserWarning, match='"d/b.csv" more than once'):
        assert xs_of(config, ["d/*.csv", "./d/b.csv"]) == [[0], [1], [1]]


def test_a_file_uri(config, tmp_path):
    assert xs_of(config, f"file://{tmp_path}/d/?.csv") == [[0], [1]]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("none.csv", "none.csv does not exist"),
        (["d", "d/*.gz"], r"d/\*.gz matches no file"),
        ("empty", "holds no data files"),
        ("/dev/null", "pipe or a device"),
        ([], "files is empty"),
        (3, "must be paths"),
        ("nowhere://a/b", "cannot be opened"),
    ],
)
def test_what_names_no_file_is_refused(config, files, message):
    with pytest.raises(SpecError, match=message):
        xs_of(config, files)


def test_remote_files_go_through_an_arrow_file_system(config, monkeypatch):
    store, asked = fs._MockFileSystem(), []
    store.create_dir("bucket/day")
    for number in (2, 1):
        with store.open_output_stream(f"bucket/day/{number}.csv.gz") as file:
            file.write(b"x\n%d\n" % number)
    assert xs_of(config, "bucket/day", filesystem=store) == [[1], [2]]

    # Arrow gives a bucket's URI as its file system and the bucket's name.
    monkeypatch.setattr(places, "_system_at", lambda uri: asked.append(uri) or (store, "bucket"))
    assert xs_of(config, "store://bucket/d*/?.csv.gz?region=x") == [[1], [2]]
    with pytest.raises(SpecError, match=r"^store://bucket/night does not exist"):
        xs_of(config, "store://name:word@bucket/night")
    assert set(asked) == {"store://bucket/?region=x", "store://name:word@bucket/"}
