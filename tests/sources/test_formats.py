import gzip
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import tpuinput
from tests.samples import (
    checked,
    config_of,
    example,
    one_feature,
    rows_of,
    tfrecord,
    written,
    xs_of,
)
from tpuinput import BatchError
from tpuinput._order.corpus import Corpus
from tpuinput._sources import blocks

CONFIG = """
global_batch_size = 32
tpu = "v5p-8"
stacking = "auto"
[data]
label = "y"
dense = ["d"]
[tables]
items = { vocabulary_size = 500, dim = 8 }
words = { vocabulary_size = 70, dim = 8 }
[features]
item = { table = "items", parse = "hex", on_invalid = "mod" }
"user/history" = { table = "items", separator = " ", weights = "w" }
words = { table = "words", parse = "hash", separator = "|" }
"""


def test_csv_parquet_and_tfrecord_give_identical_buffers(tmp_path, small_blocks):
    rng = np.random.default_rng(0)
    rows = [
        {
            "y": [float(rng.integers(2))],
            "d": [float(np.float32(rng.normal()))] * int(rng.integers(2)),
            "item": [b"%08x" % rng.integers(2**32)],
            "user/history": rng.integers(500, size=length).tolist(),
            "w": rng.random(length, np.float32).tolist(),
            "words": [f"é{word}".encode() for word in rng.integers(99, size=rng.integers(3))],
        }
        for length in rng.integers(5, size=100)
    ]

    def cell(values):
        is_text = values and isinstance(values[0], bytes)
        return b"|".join(values).decode() if is_text else " ".join(map(str, values))

    lines = [",".join(rows[0]), *(",".join(map(cell, row.values())) for row in rows)]
    records = tfrecord(example(**row) for row in rows)
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "p", row_group_size=17)
    contents = ["\n".join(lines), records, gzip.compress(records), zlib.compress(records)]
    paths = [tmp_path / "p", *(written(tmp_path, one, str(i)) for i, one in enumerate(contents))]

    config = config_of(tmp_path, CONFIG)
    plan = tpuinput.fit_limits(
        config.plan(), tpuinput.read(config, paths[0], per_host_batch_size=32)
    )

    def arrays(path):
        for batch in tpuinput.read(config, path, per_host_batch_size=32):
            packed = tpuinput.pack(plan, batch["features"], mask=batch["mask"])
            yield from (array.tobytes() for stack in packed.buffers.values() for array in stack)
            yield from (batch[key].tobytes() for key in ("dense", "label", "mask"))

    assert len({tuple(arrays(path)) for path in paths}) == 1
    histories = [row["user/history"] for row in rows_of(config, paths[0])]
    assert histories == [row["user/history"] for row in rows]


def whole_file(name):
    if name.endswith(".parquet"):
        sink = pa.BufferOutputStream()
        parquet.write_table(pa.table({"x": range(20)}), sink)
        return sink.getvalue().to_pybytes()
    if ".tfrecord" in name:
        content = tfrecord([example(x=[1] * 50)])
    else:
        content = "\n".join(["x", *map(str, range(50))]).encode()
    return gzip.compress(content) if name.endswith(".gz") else content


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "a.tfrecord", "a.tfrecord.gz"])
def test_a_file_cut_anywhere_is_an_error(tmp_path, name):
    config, content = one_feature(tmp_path), whole_file(name)
    good = written(tmp_path, content, f"good-{name}")
    assert rows_of(config, good)
    # A TFRecord file of no bytes is one of no records.
    for size in range(name == "a.tfrecord", len(content)):
        cut = written(tmp_path, content[:size], name)
        with pytest.raises(BatchError, match=f"/{name} is truncated or damaged"):
            rows_of(config, cut if size % 16 else [good, cut], 64, num_threads=1)


def test_any_changed_bit_of_a_tfrecord_is_noticed(tmp_path):
    config, content = one_feature(tmp_path), tfrecord([example(x=[1]), example(x=[2])])
    for at in range(len(content)):
        damaged = content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :]
        with pytest.raises(BatchError, match="fails its checksum"):
            rows_of(config, written(tmp_path, damaged, "a.tfrecord"))


def test_a_feature_that_records_lack_is_an_empty_row(tmp_path, small_blocks):
    path = written(tmp_path, tfrecord([example(y=[1])] * 5 + [b"", example(X=[4, -1])]))
    assert xs_of(one_feature(tmp_path, "padding_id=-1"), path) == [[]] * 6 + [[4, -1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (tfrecord([example(xs=[1])]), 'no column "x".* "xs"'),
        (tfrecord([example(x=[1]), b"\xff\xff"]), "record 2 is not a tf.train.Example"),
        (tfrecord([example(x=[1]), example(x=[b"a"])]), "record 2: .* another kind"),
        (tfrecord([example(x=[1]), example(x=[3, 1000])]), r"record 2, .*cell \[3, 1000\]"),
        (checked(struct.pack("<Q", 2**60)), "at most 16 MiB"),
    ],
    ids=range(5),
)
def test_bad_records_are_refused(tmp_path, content, message):
    with pytest.raises(BatchError, match=message):
        rows_of(one_feature(tmp_path), written(tmp_path, content))


@pytest.mark.parametrize("level", range(10))
@pytest.mark.parametrize("name", ["a.tfrecord", "a"])
def test_zlib_records_of_every_level(tmp_path, level, name):
    contents = [tfrecord([example(x=[4]), example(x=[5])]), b""]
    paths = [
        written(tmp_path, zlib.compress(c, level), f"{n}{name}") for n, c in enumerate(contents)
    ]
    assert xs_of(one_feature(tmp_path), paths) == [[4], [5]]


def test_text_that_starts_as_zlib_does_is_text(tmp_path):
    assert xs_of(one_feature(tmp_path), written(tmp_path, "x\x01y\n4\x015\n")) == [[4]]


def test_parquet_blocks_are_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 2**18)
    monkeypatch.setattr("tpuinput._sources.parquet.source._WHOLE_GROUP_BYTES", 2**20)
    ids = pa.ListArray.from_arrays(np.arange(401, dtype=np.int32) * 3000, np.zeros(1_200_000, int))
    for column in (ids, ["a" * 24_000] * 400):  # Both are stored in next to no bytes.
        parquet.write_table(pa.table({"x": column}), tmp_path / "p")
        found = Corpus(one_feature(tmp_path, "parse='hash'"), tmp_path / "p").blocks(0, 400)
        sizes = [block.load()["x"].nbytes for block in found]
        assert sum(sizes) > 9_600_000 and max(sizes) < 1.2 * 2**18
