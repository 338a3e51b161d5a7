"""Looks up a framework's private names, for each adapter's `_compat.py`."""

import importlib
from operator import attrgetter
from typing import Any


def private_name(module: str, name: str, *, if_missing: str) -> Any:
    """Returns `module.name`, or raises an `ImportError` with the text `if_missing`."""
    try:
        return attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        raise ImportError(if_missing) from None
