"""A statistics file: the means, deviations and quantiles that features are scaled and cut by."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tpuinput._spec.errors import SpecError, within
from tpuinput._storage.documents import check_version, exists, read_document
from tpuinput._storage.places import Place

FORMAT_VERSION = 1
MAX_STATISTICS_BYTES = 64 * 2**20
_FLOAT32 = np.finfo(np.float32)
_AGAIN = "Run `tpuinput statistics CONFIG FILE... --overwrite`."


class Moments(NamedTuple):
    """Of a dense column, less its missing values. Each field has a number for each position."""

    values: Sequence[int]  # How many there are.
    mean: Sequence[float]
    deviation: Sequence[float]  # The root of the mean squared distance from the mean.


@dataclass(frozen=True)
class Statistics:
    """A statistics file, as it was when the config was loaded.

    Attributes:
        name: The file, as the config gives it, but for a URI's credentials and options.
        path: Its full path or URI.
        digest: Tells its figures from any others, however the file is laid out.
        missing: The words under `missing` that left values out of the figures.
        dense: By column.
        quantiles: By column and number of buckets, the values from the least to the greatest.
    """

    name: str = field(compare=False)
    path: str = field(compare=False, repr=False)
    digest: str = ""
    missing: tuple[str, ...] = field(default=(), compare=False)
    dense: Mapping[str, Moments] = field(default_factory=dict, compare=False, repr=False)
    quantiles: Mapping[str, Mapping[int, Sequence[float]]] = field(
        default_factory=dict, compare=False, repr=False
    )

    def document(self) -> dict[str, Any]:
        """Returns the file's content as plain data."""
        return {
            "format_version": FORMAT_VERSION,
            "missing": list(self.missing),
            "dense": {name: one._asdict() for name, one in self.dense.items()},
            "quantiles": {
                name: {str(count): values for count, values in one.items()}
                for name, one in self.quantiles.items()
            },
        }

    def text(self) -> str:
        return json.dumps(self.document(), indent=2, sort_keys=True) + "\n"

    def check_missing(self, missing: Sequence[str]) -> None:
        if (now := numerals_among(missing)) != self.missing:
            raise SpecError(
                f"{self.name} was measured with the numbers {list(self.missing)} under missing, "
                f"and now they are {list(now)}. {_AGAIN}"
            )

    def moments(self, column: str) -> Moments:
        if column not in self.dense:
            raise SpecError(f'{self.name} has no mean of column "{column}". {_AGAIN}')
        return self.dense[column]

    def boundaries(self, column: str, count: int) -> tuple[float, ...]:
        """Returns the boundaries between `count` buckets of about equal use.

        A value that fills a whole bucket would share it with all the larger values, as 0 does in a
        column that is mostly 0. So where a quantile repeats, the boundary is just above it.
        """
        if count not in self.quantiles.get(column, {}):
            raise SpecError(f'{self.name} has no {count} quantiles of column "{column}". {_AGAIN}')
        values = np.array(self.quantiles[column][count][:-1], np.float32)
        # TensorFlow takes numbers under `tiny` for 0.
        above = np.where(values == 0, _FLOAT32.tiny, np.nextafter(values, _FLOAT32.max))
        return tuple(np.where(values[1:] == values[:-1], above[1:], values[1:]).tolist())


def numerals_among(missing: Sequence[str]) -> tuple[str, ...]:
    """Any other word stops the measuring unless it is listed, and so has changed no figure."""
    return tuple(sorted({word.strip() for word in missing if re.match(r"\s*[+-]?[.,]?\d", word)}))


def read_statistics(statistics: Statistics) -> Statistics:
    """Returns it with the figures of its file."""
    if not exists(place := Place.of(statistics.path)):
        raise SpecError(f"{place} does not exist. `tpuinput statistics CONFIG FILE...` writes it.")
    text = read_document(statistics.path, "statistics file", MAX_STATISTICS_BYTES)
    with within(str(place)):
        try:
            return with_figures(statistics, json.loads(text))
        except (json.JSONDecodeError, RecursionError) as error:
            raise SpecError(f"This is not valid JSON: {error}. {_AGAIN}") from None


def with_figures(statistics: Statistics, document: Any) -> Statistics:
    """Takes what `Statistics.document` gave."""
    if not isinstance(document, dict) or "format_version" not in document:
        raise SpecError(f"This is not a tpuinput statistics file. {_AGAIN}")
    check_version("statistics file", document["format_version"], FORMAT_VERSION)
    try:
        missing = tuple(map(str, document["missing"]))
        dense = {name: _moments(one) for name, one in document["dense"].items()}
        quantiles = {
            name: {int(count): _quantiles(int(count), values) for count, values in one.items()}
            for name, one in document["quantiles"].items()
        }
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise SpecError(f"The statistics are damaged ({error!r:.100}). {_AGAIN}") from None
    filled = replace(statistics, missing=missing, dense=dense, quantiles=quantiles)
    return replace(filled, digest=hashlib.sha256(filled.text().encode()).hexdigest()[:32])


def _numbers(values: Sequence[float]) -> list[float]:
    if not all(math.isfinite(one) and abs(one) <= float(_FLOAT32.max) for one in values):
        raise ValueError("a number is not a finite float32")
    return list(map(float, values))


def _moments(stored: Mapping[str, Any]) -> Moments:
    mean, deviation = _numbers(stored["mean"]), _numbers(stored["deviation"])
    if not len(stored["values"]) == len(mean) == len(deviation) or min(deviation) < 0:
        raise ValueError("each mean needs a count, and a deviation from 0 up")
    return Moments(list(map(int, stored["values"])), mean, deviation)


def _quantiles(count: int, stored: Sequence[float]) -> list[float]:
    if len(values := _numbers(stored)) != count + 1 or values != sorted(values):
        raise ValueError(f"{count} buckets need {count + 1} values in increasing order")
    return values
