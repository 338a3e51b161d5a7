"""What `scripts/demo` shows: a file's rows, how fast they are packed, and a bad id's error."""

import contextlib
import sys
import tempfile
import textwrap
from pathlib import Path

from criteo import write_criteo

import tpuinput

CONFIG = tpuinput.load_config(Path(__file__).parents[2] / "configs/criteo.toml")
TPU, BATCH_SIZE, EPOCHS = "v5p-8", 4096, 10


def show_rows(file):
    batch = next(tpuinput.read(CONFIG, file, per_host_batch_size=3))
    names = ["C1", "C2", "C3", "C26"]
    print("   label" + "".join(f"{name:>11}" for name in names))
    for row in range(batch["mask"].sum()):
        ids = (batch["features"][name].tolist()[row] for name in names)
        cells = (f"{found[0]:08x}" if found else "empty" for found in ids)
        print(f"{batch['label'][row]:8.0f}" + "".join(f"{cell:>11}" for cell in cells))


def show_speed(file):
    plan = tpuinput.profile(CONFIG, file, CONFIG.plan(TPU, global_batch_size=BATCH_SIZE)).plan
    with tpuinput.feed(CONFIG, file, plan, epochs=EPOCHS) as batches:
        for _ in batches:
            pass  # A training step would take the batch here.
    stats = batches.stats
    print(f"   {stats.rows:,} rows in {EPOCHS} epochs took {stats.seconds:.2f} s.")
    print(f"   That is {stats.rows / stats.seconds:,.0f} rows a second, with every id checked.")


def show_bad_id():
    write_criteo("typo.tsv", 1000)
    rows = [line.split("\t") for line in Path("typo.tsv").read_text().splitlines()]
    rows[741][16] = "68fd1e6g"
    Path("typo.tsv").write_text("".join("\t".join(row) + "\n" for row in rows))
    try:
        list(tpuinput.read(CONFIG, "typo.tsv", per_host_batch_size=BATCH_SIZE))
    except tpuinput.BatchError as error:
        print(textwrap.indent(textwrap.fill(str(error), 76), "   "))
    else:
        sys.exit("The bad id was not caught.")


def main():
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1:]:
            file = name = sys.argv[1]
        else:
            file, name = Path(folder, "clicks.tsv"), "a synthetic click log"
            write_criteo(file, 100_000)
        print(f"1. The first rows of {name}, with 4 of its 26 ids:")
        show_rows(file)
        print(f"\n2. Parsing, shuffling and packing it for the SparseCores of a {TPU}:")
        show_speed(file)
        print("\n3. A file with one mistyped id:")
        with contextlib.chdir(folder):
            show_bad_id()
    print("\nNext, train a model: see README.md.")


if __name__ == "__main__":
    try:
        main()
    except tpuinput.Error as error:
        sys.exit(str(error))
