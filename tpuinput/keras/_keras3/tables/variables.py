"""The name and the initializer of a table's variable, on any device."""

from typing import Any
from urllib.parse import quote

import keras

from tpuinput.keras._shared.settings import Settings

TABLE = "table"  # Beside the names of an optimizer's slots.


def initializer_of(settings: Settings, name: str) -> Any:
    """Returns a table's initializer, or a new default one."""
    stddev = settings.tables[name].dim ** -0.5
    return settings.initializers[name] or keras.initializers.TruncatedNormal(stddev=stddev)


def variable_name(name: str) -> str:
    """Keras, TensorFlow and HDF5 each give a meaning to some characters of a table's name."""
    return quote(name, safe="").replace("%", ".").replace("~", ".7E")
