import io
import os
from collections import Counter

import pyarrow as pa
import pytest
from pyarrow import fs

from tests.samples import ids_in, numbered, one_feature, written
from tpuinput import BatchError, read

pytestmark = pytest.mark.usefixtures("small_blocks")


class Flaky(fs.FSSpecHandler):
    """The local files, over a connection that drops where `fails(offset, size)` says."""

    def __init__(self, fails):
        self.local, self.fails = fs.LocalFileSystem(), fails

    def __eq__(self, other):
        return self is other

    def get_type_name(self):
        return "flaky"

    def get_file_info(self, paths):
        return self.local.get_file_info(paths)

    def open_input_file(self, path):
        fails = self.fails

        class Stream(io.FileIO):
            def read(self, size):
                if fails(self.tell(), size):
                    raise OSError("Connection reset by peer")
                return super().read(size)

        return pa.PythonFile(Stream(path), "r")


@pytest.fixture
def config(tmp_path, impatient):
    return one_feature(tmp_path, size=4000)


def test_a_network_error_is_retried_from_that_place(tmp_path, config, small_ranges):
    files, tries = numbered(tmp_path, [900] * 4), Counter()

    def two_in_three(*read):
        tries[read] += 1
        return tries[read] % 3

    system = fs.PyFileSystem(Flaky(two_in_three))
    ids = ids_in(read(config, files[2], per_host_batch_size=300, filesystem=system))
    assert ids == list(range(1800, 2700))
    assert set(tries.values()) == {3} and any(offset for offset, _ in tries)


@pytest.mark.parametrize("kind", range(4))
def test_a_network_error_that_lasts_is_named_as_one(tmp_path, config, kind):
    path = numbered(tmp_path, [30] * 4)[kind]
    system = fs.PyFileSystem(Flaky(lambda offset, size: offset + size > 60))
    with pytest.raises(BatchError, match=r"could not be read at byte \d+: .*reset.* \(\d tries"):
        list(read(config, path, per_host_batch_size=8, filesystem=system))


@pytest.mark.parametrize("kind", range(4))
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_file_cut_after_it_was_listed_is_an_error(tmp_path, config, kind, share):
    path = numbered(tmp_path, [30] * 4)[kind]
    reader = read(config, path, per_host_batch_size=8)
    os.truncate(path, int(path.stat().st_size * share))
    with pytest.raises(BatchError, match="when it was listed"):
        list(reader)


def test_a_file_cut_while_it_is_read_is_an_error(tmp_path, config):
    path = written(tmp_path, "x\n" + "1\n" * 999)
    next(reader := read(config, path, per_host_batch_size=8, num_threads=1))
    os.truncate(path, 1000)
    with pytest.raises(BatchError, match="had 2000 bytes when it was listed, and now has 1000"):
        list(reader)


def test_like_files_on_two_file_systems_have_their_own_counts(tmp_path, config):
    for name, text, rows in [("a", "x\n1\n2\n", 2), ("b", "x\n123\n", 1)]:
        (tmp_path / name).mkdir()
        os.utime(written(tmp_path / name, text), ns=(10**9, 10**9))
        system = fs.SubTreeFileSystem(str(tmp_path / name), fs.LocalFileSystem())
        assert read(config, "data.csv", per_host_batch_size=1, filesystem=system).num_rows == rows
