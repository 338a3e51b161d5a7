"""A batch's `"sequences"` as the trainer gives them to a model: float32, with ages for times.

JAX narrows int64 to int32, in which a time in milliseconds wraps, and float32 holds today's time
only to two minutes. An age keeps what a model needs of either.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import TypeVar

import numpy as np

from tpuinput._config.columns import name_in_log
from tpuinput._config.model import TIME_UNITS, Config

_Numbers = TypeVar("_Numbers")


def as_floats(
    xp: ModuleType, config: Config, sequences: Mapping[str, _Numbers]
) -> dict[str, _Numbers]:
    """`xp` is NumPy, or a framework's copy of it that has 64-bit types."""
    data, found = (config.prepared_from or config).data, {}
    for name, numbers in sequences.items():
        if name_in_log(name) == data.time:
            numbers = _ages(xp, numbers, TIME_UNITS[data.time_unit or "s"])
        found[name] = xp.asarray(numbers, np.float32)
    return found


def _ages(xp: ModuleType, times: _Numbers, per_second: int) -> _Numbers:
    """Returns the seconds from each event to its row's latest, and 0 for padding.

    Times never fall, so the last that is not 0 is the latest.
    """
    zeros = xp.zeros_like(times)
    places = xp.cumsum(xp.ones_like(times, np.int32), axis=1)
    count = xp.max(xp.where(times != zeros, places, xp.zeros_like(places)), axis=1, keepdims=True)
    latest = xp.sum(xp.where(places == count, times, zeros), axis=1, keepdims=True)
    ages: _Numbers = (
        xp.asarray(xp.where(places <= count, latest - times, zeros), np.float64) / per_second
    )
    return ages
