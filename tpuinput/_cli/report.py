"""The HTML page of `profile --report`. It has no scripts and fetches nothing."""

import html
import io
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from tpuinput._analysis.packing_tally import PackingTally
from tpuinput._batch.id_batch import Array
from tpuinput._cli.output import Table
from tpuinput._console import printable

MAX_CHARTED_STACKS = 32
MAX_CHARTED_FEATURES = 64
_BLUE, _ORANGE, _RED, _GREY = "#2b6cb0", "#dd6b20", "#c53030", "#718096"
_CHART_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A "$" in a name is a "$".
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1a202c; background: #fff;
  max-width: 60rem; margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.15rem; margin: 1.6rem 0 .4rem }
h3 { font-size: 1rem; margin: .8rem 0 0 } p { margin: .3rem 0 } ul { margin: 0 }
.problems { color: #9b2c2c } .scroll { overflow-x: auto } svg { width: 100%; height: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .6rem; text-align: right; white-space: nowrap;
  border-bottom: 1px solid #e2e8f0 }
tr > :first-child { text-align: left; white-space: normal; min-width: 6rem }
"""


def render(
    title: str,
    summary: Sequence[str],
    tables: Sequence[Table],
    result: dict[str, Any],
    packing: PackingTally | None,
) -> str:
    parts = [_tag("h1", f"Profile of {title}"), *(_tag("p", line) for line in summary)]
    parts += _list("Problems", result["problems"]) + _list("Advice", result["advice"])
    parts += _list("The first bad rows", result["bad_row_errors"])
    # A user's own Matplotlib settings could send names through TeX.
    with warnings.catch_warnings(), matplotlib.rc_context():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_CHART_STYLE)
        parts += _lengths_section(result)
        parts += _stacks_section(result, packing) if packing else []
    for table in tables:
        rows = [_row("th", table.headings), *(_row("td", row) for row in table.rows)]
        parts += [_tag("h2", table.title), '<div class="scroll"><table>', *rows, "</table></div>"]
    head = [
        '<!DOCTYPE html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        _tag("title", f"tpuinput profile: {title}"),
        f"<style>{_STYLE}</style>",
    ]
    return "\n".join([*head, "<body>", *parts, "</body>\n</html>\n"])


def _tag(name: str, text: str) -> str:
    return f"<{name}>{html.escape(printable(text))}</{name}>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(_tag(tag, cell) for cell in cells)}</tr>"


def _list(title: str, items: Sequence[str]) -> list[str]:
    body = "".join(_tag("li", item) for item in items)
    return [_tag("h2", title), f'<ul class="{title.lower()}">{body}</ul>'] if items else []


def _svg(figure: Figure, description: str) -> str:
    drawn = io.StringIO()
    figure.savefig(
        drawn, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
    )
    text = drawn.getvalue()
    start = text.index("<svg")
    end = text.index(">", start)
    (view_box,) = re.findall('viewBox="[^"]*"', text[start:end])
    return f'<svg {view_box} role="img" aria-label="{description}"{text[end:]}'


def _largest(sizes: dict[str, float], most: int, what: str) -> tuple[list[str], list[str]]:
    """Returns the names to chart, in their own order, and a note if some are left out."""
    kept = set(sorted(sizes, key=lambda name: -sizes[name])[:most])
    note = f"The charts show the {most} {what}, of {len(sizes)}. The tables below have all."
    return [name for name in sizes if name in kept], [_tag("p", note)] * (len(sizes) > most)


def _lengths_section(result: dict[str, Any]) -> list[str]:
    features = result["features"]
    sizes = {path: feature["ids"] for path, feature in features.items()}
    paths, note = _largest(sizes, MAX_CHARTED_FEATURES, "features with the most ids")
    bins = list(features[paths[0]]["rows_by_length"])
    shares = np.array([[*features[p]["rows_by_length"].values()] for p in paths], float)
    shares /= shares.sum(axis=1, keepdims=True)
    colors = ["#e2e8f0", *matplotlib.colormaps["viridis"](np.linspace(0.25, 1, len(bins) - 1))]

    figure = Figure((10, 0.8 + 0.2 * len(paths)), layout="constrained")
    axes = figure.subplots()
    for name, share, end, color in zip(bins, shares.T, shares.cumsum(1).T, colors, strict=True):
        if share.any():
            axes.barh(range(len(paths)), share, left=end - share, color=color, label=name)
    labels = (printable(path if len(path) <= 40 else f"{path[:37]}...") for path in paths)
    axes.set_yticks(range(len(paths)), labels)
    axes.set(xlim=(0, 1), ylim=(len(paths) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=len(bins), frameon=False)
    return [
        _tag("h2", "Row lengths"),
        _tag("p", "The share of rows by their number of ids, after cleaning."),
        *note,
        _svg(figure, "Row lengths of each feature"),
    ]


def _stacks_section(result: dict[str, Any], packing: PackingTally) -> list[str]:
    limits = {name: one["max_ids_per_partition"] for name, one in result["limits"].items()}
    names, note = _largest(limits, MAX_CHARTED_STACKS, "stacks with the highest limits")
    places = {name: index for index, name in enumerate(packing.needs)}
    timeline = np.array(packing.timeline)
    edges = np.minimum(np.arange(len(timeline) + 1) * packing.batches_per_point, packing.batches)
    parts = [_tag("h2", "Stacks"), *note]
    for name in names:
        index = places[name]
        shuffled = np.array([one[name].max_ids_per_partition for one in packing.shuffled_batches])
        orders = timeline[:, index], shuffled, packing.shuffled[name].max_ids_per_partition
        figure = _stack_figure(packing.loads[index], *orders, edges, limits[name])
        parts += [
            _tag("h3", name),
            _svg(figure, "SparseCore load, and ids a partition in both orders"),
        ]
    return parts


def _stack_figure(
    loads: Array, fullest: Array, shuffled: Array, bound: int, edges: Array, limit: int
) -> Figure:
    figure = Figure((10, 2.1))
    figure.subplots_adjust(left=0.08, right=0.84, top=0.86, bottom=0.24, wspace=0.18)
    left, right = figure.subplots(1, 2)
    left.stairs(loads, np.arange(len(loads) + 1) - 0.5, fill=True, color=_BLUE)
    left.axhline(loads.mean(), color=_GREY, linestyle=":")
    left.set(title="Load on each SparseCore, in ids (dotted: the mean)", xlabel="SparseCore")
    left.set_ylim(0, max(loads.max(), 1) * 1.1)
    right.stairs(fullest, edges, baseline=None, color=_BLUE, label="file order")
    spread = (np.arange(len(shuffled)) + 0.5) * edges[-1] / len(shuffled)
    right.plot(spread, shuffled, ".", color=_ORANGE, label="fully shuffled")
    right.axhline(bound, color=_ORANGE, linestyle=":", label="shuffle bound")
    right.axhline(limit, color=_RED, linestyle="--", label=f"the limit, {limit:,}")
    right.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    right.set(title="Ids in the fullest partition", xlabel="batch")
    right.set_ylim(0, limit * 1.1)
    for axes in (left, right):
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
            axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return figure
