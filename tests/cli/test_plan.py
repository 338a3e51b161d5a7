import pytest

from tests.samples import CONFIGS, written

STACKED = """
global_batch_size = 64
tpu = "v6e-4"
stacking = { "[bold]s" = ["a", "b"] }
[tables]
a = { vocabulary_size = 100, dim = 5 }
b = { vocabulary_size = 3, dim = 8 }
[features]
a = { table = "a" }
b = { table = "b" }
"""


def test_it_shows_how_the_batch_splits(cli):
    run = cli("plan", CONFIGS / "criteo.toml", "--tpu=v5p-16", "--global_batch_size=64")
    assert "2 hosts, 8 cores, 32 SparseCores" in run.words
    assert "a host 32 a core 8 a SparseCore 2" in run.words
    assert "host 1 32-39 40-47 48-55 56-63" in run.words


def test_it_shows_stacks_and_their_padding(cli, tmp_path):
    path = written(tmp_path, STACKED, "c.toml")
    result = cli("plan", path, "--json", "--optimizer=adam").json
    # With 8 SparseCores, tables pad to multiples of 64 rows.
    size, used = (128 + 64) * 8 * 4, (100 * 5 + 3 * 8) * 4
    stack, memory = result["stacks"]["[bold]s"], result["memory"]
    assert (stack["tables"], stack["bytes"], stack["padding_bytes"]) == (
        ["a", "b"],
        size,
        size - used,
    )
    assert (memory["table_bytes_per_chip"], memory["optimizer_bytes_per_chip"]) == (
        size / 4,
        size / 2,
    )
    assert "[bold]s 2 103 192 8 6.0 KiB 66%" in cli("plan", path).words


def test_tables_that_cannot_stack_are_refused(cli, tmp_path):
    run = cli("plan", written(tmp_path, STACKED.replace("dim = 8", "dim = 9"), "c.toml"))
    assert run.code == 1 and "cannot be stacked" in run.err


@pytest.mark.parametrize("tpu", ["v3-8", "v5e-8", "v6e-256", "tpu7x-8192"])
def test_it_fits_100_columns(cli, tpu):
    run = cli("plan", CONFIGS / "criteo_small.toml", "--tpu", tpu, "--global_batch_size", 2**20)
    assert run.code == 0 and max(map(len, run.out.splitlines())) <= 100
