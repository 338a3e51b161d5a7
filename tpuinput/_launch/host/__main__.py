"""`python3 FOLDER`, where the folder is a host's copy of this package."""

import importlib
import os
import sys

sys.path[0] = os.path.dirname(os.path.abspath(sys.path[0]))
sys.exit(importlib.import_module("host.actions").main(sys.argv[1:]))
