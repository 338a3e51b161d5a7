"""Writes synthetic rows in Criteo's format.

python benchmarks/synthetic/criteo.py FILE ROWS
"""

import sys

import numpy as np

_DISTINCT_ROWS = 100_000  # Longer files repeat these.


def write_criteo(path, rows):
    """Writes rows with about Criteo's cell lengths and its share of empty cells."""
    rng = np.random.default_rng(0)
    count = min(rows, _DISTINCT_ROWS)

    def with_gaps(cells, share):
        return np.where(rng.random(count) < share, "", cells).tolist()

    columns = [rng.integers(0, 2, count).astype(str).tolist()]
    for index in range(13):
        counts = rng.lognormal(1 + index % 4, 1.5, count).astype(int) - (index == 1)
        columns.append(with_gaps(counts.astype(str), 0.1 * (index % 6)))
    for index in range(26):
        ids = (rng.zipf(1.2, count) % 2**24 + index) * 2654435761 % 2**32
        columns.append(with_gaps(np.char.mod("%08x", ids), 0.45 if index % 5 == 4 else 0.02))
    lines = ["\t".join(cells) + "\n" for cells in zip(*columns, strict=True)]
    with open(path, "w") as file:
        for start in range(0, rows, count):
            file.writelines(lines[: rows - start])


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[2].isdecimal() or not int(sys.argv[2]):
        sys.exit(__doc__)
    write_criteo(sys.argv[1], int(sys.argv[2]))
