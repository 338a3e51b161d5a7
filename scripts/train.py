#!/usr/bin/env python3
"""Runs `tpuinput train`. Example: `scripts/train.py configs/movielens.toml ratings.csv`."""

import sys

from tpuinput._cli.main import main

sys.exit(main(["train", *sys.argv[1:]]))
