"""Finds dense columns whose values are too large to train on."""

from collections.abc import Sequence

import numpy as np

from tpuinput._config.model import Config, dense_widths

# Above ordinary counts and prices, and below a Unix time or a date written as 20240131.
_TOO_LARGE = 1e7
_FOLDED_ROWS = 64


def largest_magnitudes(numbers: np.ndarray) -> np.ndarray:
    """Returns the largest magnitude in each column of `[rows, n]`, or 0 if there are no rows."""
    # NumPy takes a step for each row, so many short rows are first folded into one.
    rows, width = numbers.shape
    folds = rows // _FOLDED_ROWS
    folded = numbers[: folds * _FOLDED_ROWS].reshape(folds, _FOLDED_ROWS * width)
    ends = np.stack([folded.min(axis=0, initial=0), folded.max(axis=0, initial=0)])
    rest = np.concatenate([ends.reshape(2 * _FOLDED_ROWS, width), numbers[folds * _FOLDED_ROWS :]])
    largest: np.ndarray = np.abs(rest).max(axis=0)
    return largest


def scale_advice(config: Config, widths: Sequence[int], largest: np.ndarray) -> list[str]:
    """Returns a message for each dense column that is too large.

    Args:
        config: The job's config.
        widths: The numbers in each dense column.
        largest: The largest magnitude at each position of `batch["dense"]`.
    """
    names, raw = config.data.dense, config.prepared_from
    # `prepare` joins the raw columns into one, whose name the user never chose.
    if raw and sum(dense_widths(raw)) == len(largest):
        names, widths = raw.data.dense, dense_widths(raw)
    again = " Do so in the config of the raw data, and prepare it again." if raw else ""
    peaks = (part.max(initial=0) for part in np.split(largest, np.cumsum(widths, dtype=int)))
    return [
        f'Dense column "{name}" has values as large as {peak:.2g}, too large for a model to train '
        f'on. Take "{name}" out of dense, or set dense_transform = {{ "{name}" = "log1p" }} under '
        f'[data]; "standard" suits a column that is large but varies little.{again}'
        for name, peak in zip(names, peaks, strict=False)
        if peak >= _TOO_LARGE
    ]
