"""The short cut for stored numbers gives the rows of the parser, or leaves the block to it."""

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.samples import config_of
from tpuinput import BatchError
from tpuinput._config.model import with_binary_labels
from tpuinput._order.corpus import Corpus
from tpuinput._parse.chunks import Chunk
from tpuinput._parse.features import rows_of
from tpuinput._parse.plain.parser import plain_rows
from tpuinput._sources import arrow, blocks

INTEGERS = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
ROWS = 40


def column(rng, dtypes, odd, width=None):
    """Returns a slice of small numbers or lists of them, which may have one odd value or null."""
    shape = rng.choice(["flat", "list", "large", "fixed"][(width or 1) > 1 :])
    width = 1 if shape == "flat" else width or rng.choice([0, 1, 3])
    rows, width = ROWS + 3, width or int(shape == "fixed")
    lengths = np.full(rows, width) if width else rng.integers(4, size=rows)
    values = rng.integers(2, size=lengths.sum()) * (1 if odd is WEIGHTS else 7) * 1.0
    values[rng.integers(len(values))] = rng.choice(odd) if rng.random() < 0.2 else 1
    with np.errstate(all="ignore"):
        values = values.astype(rng.choice(dtypes))
    items = pa.array(values, mask=rng.random(len(values)) < 0.1 * (rng.random() < 0.1))
    if shape == "flat":
        return items[3:]
    if shape == "fixed":
        return pa.FixedSizeListArray.from_arrays(items, width)[3:]
    mask = pa.array(rng.random(rows) < 0.3 * (rng.random() < 0.1))
    kind = pa.ListArray if shape == "list" else pa.LargeListArray
    return kind.from_arrays(np.append(0, lengths.cumsum()), items, mask=mask)[3:]


IDS = [-1, 9, 10, 2**31, 2**63, 0.5]
WEIGHTS = [-1, 2, np.nan, np.inf, 1e300, 2**53 + 1, -0.0]


def stored(table, folder, form):
    if form == "parquet":
        parquet.write_table(table, folder / "rows")
    elif form == "arrow":
        with pa.ipc.new_file(folder / "rows", table.schema) as writer:
            writer.write_table(table)
    return table if form == "table" else folder / "rows"


@pytest.mark.parametrize("form", ["table", "parquet", "arrow"])
def test_it_gives_the_parsers_rows_or_none(tmp_path, monkeypatch, form):
    monkeypatch.setattr(arrow, "_SMALL_BATCH_BYTES", 0)
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 17)
    taken = refused = 0
    for seed in range(150):
        rng, floats = np.random.default_rng(seed), [*INTEGERS, *["f4", "f8"] * 6]
        rules = ["", "padding_id = -1", "max_length = 2", "on_invalid = 'drop'", "padding_id = 7"]
        config = config_of(
            tmp_path,
            f"tables.t = {{ vocabulary_size = 10, dim = 8 }}\n[features.x]\ntable = 't'\n"
            f"{rng.choice(rules)}\n[data]\nlabel = 'y'\nsample_weight = 'w'\ndense = ['d', 'v']\n"
            f"dense_transform = '{rng.choice(['none', 'log1p'])}'",
        )
        widths = {"y": 1, "w": 1, "d": 1, "v": 5}
        columns = {name: column(rng, floats, WEIGHTS, width) for name, width in widths.items()}
        table = pa.table(columns | {"x": column(rng, [*INTEGERS, "f8"], IDS)})
        (folder := tmp_path / str(seed)).mkdir()
        corpus = Corpus(with_binary_labels(config, "y" * (seed % 2)), stored(table, folder, form))
        for block in corpus.blocks_of([(0, seed % 5, ROWS)]):
            check_ids = seed % 3 > 0
            found = plain_rows(corpus.config, block, check_ids=check_ids)
            try:
                expected = rows_of(Chunk(corpus.config, block), check_ids=check_ids)
            except BatchError:
                assert found is None, seed
                refused += 1
                continue
            if found is not None:
                assert found.ids == expected.ids, seed
                assert found.numbers.tobytes() == expected.numbers.tobytes(), seed
                taken += 1
    assert taken > 150 and refused > 30


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([5, 6]).dictionary_encode(),
        pa.ExtensionArray.from_storage(pa.bool8(), pa.array([5, 0], pa.int8())),
        pa.array(["5", "6"]),
        pa.array([5, 6], pa.timestamp("s")),
    ],
    ids=["dictionary", "extension", "text", "time"],
)
def test_it_leaves_what_only_looks_like_numbers(tmp_path, cells):
    config = config_of(
        tmp_path, "tables.t = { vocabulary_size = 9, dim = 8 }\nfeatures.x.table = 't'"
    )
    (block,) = Corpus(config, pa.table({"x": cells})).blocks(0, 2)
    assert plain_rows(config, block, check_ids=False) is None
