"""The rows of a log as a request, with each history as lists."""

import numpy as np

from tests.parse.histories.logs import earlier

ROW = ("number", "item")
SEEN = ("item", "time", "rating", "tags")
BOUGHT = ("item", "price", "number")


def request_of(log, rows=None, *, filtered=True):
    """Each list has all the earlier events. Unless `filtered`, `where` is left to the parser."""
    rows = log if rows is None else rows

    def counts(event):
        return not filtered or event["kind"] in ("buy", "gift")

    request = {name: [row[name] for row in rows] for name in ROW}
    for history, names, events in (
        ("seen", SEEN, [earlier(log, row, ["user"]) for row in rows]),
        (
            "bought",
            BOUGHT if filtered else (*BOUGHT, "kind", "time"),
            [earlier(log, row, ["user", "shop"], counts) for row in rows],
        ),
    ):
        request |= {f"{history}.{k}": [[one[k] for one in row] for row in events] for k in names}
    return request


def as_text(request):
    """Returns each value as a CSV file has it."""

    def text(cell):
        return (
            "|".join(map(str, cell))
            if isinstance(cell, list)
            else ""
            if cell is None
            else str(cell)
        )

    return {
        name: [list(map(text, row)) if "." in name else text(row) for row in cells]
        for name, cells in request.items()
    }


def padded(request, filler=""):
    """Returns a request of text as arrays, with each history's lengths."""
    arrays = {}
    for name, cells in request.items():
        history, dot, _ = name.partition(".")
        if dot:
            lengths = arrays[f"{history}/length"] = np.array(list(map(len, cells)), np.int64)
            cells = [row + [filler] * (lengths.max() + 1 - len(row)) for row in cells]
        arrays[name] = np.array(cells, object)
    return arrays
