"""Reads, checks, splits and packs embedding input for TPUs.

This module needs no framework. Import an adapter by name to use one: `tpuinput.tf`,
`tpuinput.keras` or `tpuinput.jax`.

The reference uses these terms:

| Term | Meaning |
|---|---|
| host | One machine of a TPU slice. It feeds the cores that are attached to it. |
| core | One replica of the model. `tf.distribute` calls it a replica, and JAX a device. |
| SparseCore | An embedding processor beside a core, on v5p, v6e and TPU7x. |
| stack | Tables that the SparseCores look up as one table. |
| partition | The ids that one SparseCore requests from one SparseCore, for one stack and step. |
| nest | Dicts, lists, tuples and named tuples, to any depth. Dicts are ordered by sorted key. |
| path | A feature's place in its nest, such as `user/history`. A lone feature's is `input`. |
"""

from tpuinput._analysis.check import Finding, check
from tpuinput._analysis.offline.statistics import build_statistics
from tpuinput._analysis.offline.vocabularies import build_vocabularies
from tpuinput._analysis.prepared.prepare import prepare
from tpuinput._analysis.profile import Profile, profile
from tpuinput._batch.id_batch import IdBatch
from tpuinput._batch.ids import to_ids
from tpuinput._batch.split import pad, shard, unshard
from tpuinput._config.limits_file import load_limits, save_limits
from tpuinput._config.loading import load_config
from tpuinput._config.model import Config
from tpuinput._feed.feed import Feed, feed
from tpuinput._feed.parse import parse
from tpuinput._feed.reader import Reader, read
from tpuinput._feed.stats import FeedStats
from tpuinput._pack.fit import fit_limits
from tpuinput._pack.lookup import lookup
from tpuinput._pack.pack import pack
from tpuinput._pack.results import Packed
from tpuinput._plan.limits import Limits
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import BatchError, CapacityError, Error, ShapeError, SpecError
from tpuinput._spec.resolver import per_core_batch_size
from tpuinput._spec.specs import FeatureSpec, TableSpec
from tpuinput._spec.topology import Topology

__version__ = "0.1.0"

__all__ = [
    "BatchError",
    "CapacityError",
    "Config",
    "Error",
    "FeatureSpec",
    "Feed",
    "FeedStats",
    "Finding",
    "IdBatch",
    "Limits",
    "Packed",
    "Plan",
    "Profile",
    "Reader",
    "ShapeError",
    "SpecError",
    "TableSpec",
    "Topology",
    "build_statistics",
    "build_vocabularies",
    "check",
    "feed",
    "fit_limits",
    "load_config",
    "load_limits",
    "lookup",
    "pack",
    "pad",
    "parse",
    "per_core_batch_size",
    "prepare",
    "profile",
    "read",
    "save_limits",
    "shard",
    "to_ids",
    "unshard",
]
