#!/usr/bin/env python3
"""The same as `tpuinput train`."""

import sys

from tpuinput._cli.main import main

sys.exit(main(["train", *sys.argv[1:]]))
