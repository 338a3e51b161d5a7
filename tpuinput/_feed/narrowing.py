"""Keeps JAX from silently cutting a batch's int64 `"sequences"` to 32 bits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tpuinput._pack.minibatches import Agree
from tpuinput._spec.checks import INT32_MAX
from tpuinput._spec.errors import BatchError


def check_sequences_fit_int32(batch: Mapping[str, Any], agree: Agree | None = None) -> None:
    """With `agree`, all hosts call it together, and all raise."""
    arrays = {k: x for k, x in batch.get("sequences", {}).items() if isinstance(x, np.ndarray)}
    wide = {name: one for name, one in arrays.items() if one.dtype == np.int64 and one.size}
    if not wide:
        return
    is_over = [one.min() < -INT32_MAX - 1 or one.max() > INT32_MAX for one in wide.values()]
    flags = np.array(is_over, np.int32)
    for name, flag in zip(wide, agree(flags) if agree else flags, strict=True):
        if flag:
            raise BatchError(too_wide_sequence(name))


def too_wide_sequence(name: str) -> str:
    return (
        f'The sequence "{name}" has integers of over 32 bits, as times in milliseconds do, and '
        "JAX would keep only the lowest 32. Set JAX_ENABLE_X64=1. Or, if 7 digits of them are "
        f'enough, set sequence_types = {{ "{name}" = "float32" }} under [data], before any '
        "`tpuinput prepare`."
    )
