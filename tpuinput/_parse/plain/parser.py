"""Parses all of a block's columns in one native call, where the config and the cells allow.

It gives the rows that `features.rows_of` would, and leaves every fault for that to find.
"""

import weakref

import numpy as np

from tpuinput._config import model
from tpuinput._config.columns import needed_columns, used_joins
from tpuinput._config.model import Config
from tpuinput._parse.numbers import transform_dense
from tpuinput._parse.plain import _plain
from tpuinput._parse.rows import Rows
from tpuinput._sources.blocks import MAX_LIST_VALUES, Block

_LARGEST = float(np.finfo(np.float32).max)
# By a config's identity, since hashing one takes as long as it has features.
_known_rules: dict[tuple[int, bool], _plain.PlainRules | None] = {}


def plain_rows(config: Config, block: Block, *, check_ids: bool) -> Rows | None:
    """Returns None unless the block is plain. `check_ids` is that of `rows_of`."""
    if block.load_batch is None:
        return None
    if (key := (id(config), check_ids)) not in _known_rules:
        _known_rules[key] = _rules_of(config, check_ids)
        weakref.finalize(config, _known_rules.pop, key, None)
    if not (rules := _known_rules[key]) or not (loaded := block.load_batch()):
        return None
    if not (table := rules.parse(*loaded)):
        return None
    rows = Rows.of(table)
    transform_dense(config, rows.numbers)
    return rows


def _rules_of(config: Config, check_ids: bool) -> _plain.PlainRules | None:
    data, rules = config.data, _plain.PlainRules()
    if data.missing or data.keep or (data.split_by and not config.prepared_from):
        return None
    if "standard" in data.transforms or used_joins(config):
        return None
    places = {name: place for place, name in enumerate(needed_columns(config))}
    for source in model.sources_of(config):
        spec = source.spec
        if source.parse not in ("int", "hex") or source.is_weighted or source.columns[1:]:
            return None
        limit = spec.table.vocabulary_size * (check_ids and spec.on_invalid == "error")
        longest = (check_ids and spec.truncate == "error" and spec.max_length) or MAX_LIST_VALUES
        padding = spec.padding_id if (spec.padding_id or 0) < 2**63 else None
        rules.add_ids(places[source.columns[0]], limit, padding, min(longest, MAX_LIST_VALUES))

    def add(name: str, width: int, required: bool, least: float = -_LARGEST) -> None:
        bounds = (0, 1) if name in model.binary_labels(config) else (least, _LARGEST)
        rules.add_numbers(places[name], width, required, *bounds)

    for name, width in zip(data.dense, model.dense_widths(config), strict=True):
        add(name, width, False)
    for name in data.labels:
        add(name, 1, True)
    if data.sample_weight:
        add(data.sample_weight, 1, True, least=0)
    if data.split_by:
        add(model.SPLIT_COLUMN, 1, True)
    return rules
