"""Pickles of 66caf8d and before look for a config's classes under this module's name."""

import sys

from tpuinput._config import model, vocabulary

sys.modules[f"{__name__}.config"] = model
sys.modules[f"{__name__}.config.vocabulary"] = vocabulary
