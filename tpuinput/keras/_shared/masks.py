"""The mask of a sequence's vectors, in a step that has padded rows."""

from typing import Any

import numpy as np

from tpuinput.keras._shared.steps import real_rows


def safe_for_padding(mask: Any) -> Any:
    """Unmasks the first position of each padded row, whose vector is zeros.

    A mean over no positions is NaN, which no weight of 0 could take out of the loss again.
    """
    if mask is None or (real := real_rows()) is None:
        return mask
    return mask | (~real[:, None] & (np.arange(mask.shape[1]) == 0))
