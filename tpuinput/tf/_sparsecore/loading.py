"""Loads the op that op/ defines. Every process that runs a packing dataset needs it.

One binary serves TensorFlow 2.19.1 and later. It uses only the stable C API, which it looks up when
it is loaded, so it builds with no TensorFlow installed.
"""

from pathlib import Path

import tensorflow as tf

import tpuinput._pack._kernel as _kernel

# An editable install keeps what is compiled apart from the sources.
_path = Path(_kernel.__file__).parents[1] / "tf/_sparsecore/_library.so"
if not _path.exists():
    raise ImportError(f"{_path} is missing. Install tpuinput again.")
_library = tf.load_op_library(str(_path))
if not hasattr(_library, "tpuinput_pack"):
    raise ImportError(
        f"TensorFlow {tf.__version__} lacks part of the C API that tpuinput's op needs. "
        "Install TensorFlow 2.19.1 or later."
    )
pack_op = _library.tpuinput_pack
