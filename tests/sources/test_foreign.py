"""Files and folders that are not what they might be taken for."""

import io
import json
import lzma
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import orc, parquet

from tests.samples import one_feature, written, xs_of
from tpuinput import BatchError, SpecError


def saved(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def tar(stream):
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0.json"))


FOREIGN = {
    "NumPy's .npy": saved(lambda stream: np.save(stream, np.arange(3))),
    "is ORC": saved(lambda stream: orc.write_table(pa.table({"x": [1]}), stream)),
    "HDF5": b"\x89HDF\r\n\x1a\n\0\0",
    "ArrayRecord": bytes.fromhex("83af70d10d884a3f") + bytes(56),
    "Avro": b"Obj\x01\x04\x16avro.schema",
    "a pickle": pickle.dumps({"x": [1]}),
    "a database": b"SQLite format 3\0",
    "xz": lzma.compress(b"x\n1\n"),
    "tar archive": saved(tar),
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "XML": b'<?xml version="1.0"?>\n<x>1</x>\n',
    "one JSON document": json.dumps([{"x": 1}]).encode(),
    "not JSON Lines": json.dumps({"x": [1]}, indent=2).encode(),
    "Python dicts": b"{'x': 1}\n{'x': 2}\n",
    "libsvm": b"1 3:1 9:0.5\n0 4:1\n",
    "libffm": b"1 0:3:1 1:9:0.5\n",
    "Vowpal": b"1 |user a b |item c\n",
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_format_is_named_even_where_any_text_would_hash(tmp_path, name):
    config = one_feature(tmp_path, "parse='hash'", "columns=['x']")
    with pytest.raises(BatchError, match=name) as caught:
        xs_of(config, written(tmp_path, FOREIGN[name], "data"))
    assert "columns =" not in str(caught.value) and "parse =" not in str(caught.value)


def table(folder, **files):
    for name, ids in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        parquet.write_table(pa.table({"x": ids}), folder / f"{name}.parquet")
    return folder


def logged(folder, name, *lines):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize("pattern", ["", "/*/*.parquet"])
@pytest.mark.parametrize(
    "later",
    [
        {"remove": {"path": "d=1/a.parquet"}},
        {"add": {"path": "d=1/a.parquet", "deletionVector": 1}},
    ],
)
def test_a_delta_table_is_read_only_while_all_its_files_count(tmp_path, pattern, later):
    config, folder = one_feature(tmp_path), table(tmp_path / "t", **{"d=1/a": [1], "d=2/b": [2]})
    added = [{"add": {"path": f"{name}.parquet"}} for name in ("d=1/a", "d=2/b")]
    logged(folder, f"_delta_log/{0:020}.json", *added)
    assert xs_of(config, f"{folder}{pattern}") == [[1], [2]]
    logged(folder, f"_delta_log/{1:020}.json", {"remove": {"path": "d=1/a.parquet"}}, later)
    with pytest.raises(SpecError, match="is a Delta table, whose log removes"):
        xs_of(config, f"{folder}{pattern}")
    assert xs_of(config, [folder / "d=2/b.parquet"]) == [[2]]


def test_iceberg_and_hudi_tables(tmp_path):
    config, folder = one_feature(tmp_path), table(tmp_path / "t", **{"data/a": [1]})
    logged(folder, "metadata/v1.metadata.json", {"snapshots": [{"operation": "append"}]})
    assert xs_of(config, folder / "data") == [[1]]
    logged(folder, "metadata/v2.metadata.json", {"snapshots": [{"operation": "overwrite"}]})
    for path in (folder, folder / "data"):
        with pytest.raises(SpecError, match="an Iceberg table"):
            xs_of(config, path)
    folder = table(tmp_path / "h", a=[1])
    logged(folder, ".hoodie/1.commit")
    logged(folder, ".hoodie/2.commit")
    with pytest.raises(SpecError, match="a Hudi table"):
        xs_of(config, folder)


@pytest.mark.parametrize("name", ["README.md", "README", "dataset_info.json", "notes.txt"])
def test_a_stray_file_is_named_and_a_pattern_leaves_it_out(tmp_path, name):
    config, folder = one_feature(tmp_path), table(tmp_path / "t", a=[1], b=[2])
    written(folder, "About these files\n", name)
    with pytest.raises((BatchError, SpecError), match=f"{name}.*pass a pattern"):
        xs_of(config, folder)
    assert xs_of(config, folder / "*.parquet") == [[1], [2]]
