"""A job that has passed its checks, and the same job with more known about it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tpuinput import Config, FeatureSpec, Limits, Plan, Topology, load_limits
from tpuinput._analysis.survey import affordable_rows
from tpuinput._config.model import dense_widths, is_raw_log, with_sequence_types
from tpuinput._console import tell
from tpuinput._model.architecture import (
    TowerSizes,
    binary_outputs,
    embedding_shapes,
    sequence_shapes,
)
from tpuinput._pack.machine import memory_limit
from tpuinput._plan.memory import table_bytes
from tpuinput._plan.plan import view_of
from tpuinput._spec.topology import parse_tpu
from tpuinput._storage.documents import Files
from tpuinput._storage.listing import Listing
from tpuinput._train.holdout import Holdout
from tpuinput._train.job.options import TrainOptions
from tpuinput._train.job.time_split import TimeSplit

DEFAULT_CPU_REPLICAS = 2
MAX_REHEARSED = 8  # Hosts that a rehearsal reads for one by one, and replicas that it trains on.
SAMPLED_ROWS = 1_000_000
_COPIES = 3  # Of a table in a rehearsal: itself, Adagrad's state, and one while it is made.
_ANY_LIMITS = Limits(256, 256)


@dataclasses.dataclass(frozen=True)
class Job:
    """At first the plan is for the topology that the flags promise."""

    options: TrainOptions
    config: Config  # Less `split_by`, which only a holdout reads.
    plan: Plan
    files: list[str]
    holdout: Holdout
    task: str  # "binary" or "regression": one for all labels, or one for each, between commas.
    hidden_units: tuple[int, ...]
    names_split: bool = False  # Whether the config has `split_by`.
    tpu: str = ""  # The slice that it runs on, or is rehearsed for.
    found_types: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Of its sequences.
    found_widths: tuple[int, ...] = ()  # Of `origin`'s dense columns, once a file is read.
    raised_limits: bool = False  # Whether a batch has passed the limits that it fitted itself.
    time_split: TimeSplit | None = None  # Under --holdout_periods, once the files are listed.

    @property
    def training_files(self) -> Files:
        return Listing(self.time_split.training) if self.time_split else self.files

    @property
    def evaluation_files(self) -> Files:
        if self.time_split:
            return Listing(self.time_split.held_out)
        return self.options.eval_files or self.files

    @property
    def history_files(self) -> Files | None:
        """The files that give the evaluated rows of a raw log their earlier events."""
        has_others = self.time_split.training if self.time_split else self.options.eval_files
        return self.training_files if is_raw_log(self.config) and has_others else None

    @property
    def origin(self) -> Config:
        """The config that reads the raw rows, which gives the ids their meaning."""
        return self.config.prepared_from or self.config

    @property
    def typed_origin(self) -> Config:
        """`origin`, with the `sequence_types` that were found in the files."""
        return with_sequence_types(self.origin, self.found_types)

    @property
    def config_with_split(self) -> Config:
        """The config whose batches have each row's place, unless the holdout goes by ids."""
        return with_data(self.config, split_by=self.holdout.columns)

    @property
    def widths(self) -> tuple[int, ...]:
        """The numbers in each of `origin`'s dense columns."""
        return self.found_widths or dense_widths(self.origin)

    @property
    def binary(self) -> tuple[bool, ...]:
        return binary_outputs(self.task, len(self.config.data.labels))

    @property
    def tower_sizes(self) -> TowerSizes:
        shapes = embedding_shapes(self.plan), sequence_shapes(self.config)
        return TowerSizes(len(self.binary), sum(self.widths), *shapes)

    @property
    def packs(self) -> bool:
        """Whether the ids go to the model as SparseCore buffers."""
        return bool(self.plan.topology.sparsecores_per_core)

    @property
    def fits_limits(self) -> bool:
        """Whether the trainer fits the limits itself, and so may raise them."""
        return self.packs and not self.options.limits

    @property
    def hardware(self) -> str:
        """TensorFlow's name for the embedding hardware of the TPU."""
        if self.packs:
            return "V2"
        return "UNSUPPORTED" if parse_tpu(self.tpu)[0].name == "v5e" else "V1"

    @property
    def reading_hosts(self) -> int:
        """The shares that the rows are read in. A rehearsal of very many hosts reads as one."""
        hosts, options = self.plan.topology.num_hosts, self.options
        return 1 if options.rehearse and hosts > MAX_REHEARSED and not options.uses_jax else hosts

    @property
    def drives_remote_hosts(self) -> bool:
        """Whether this process sends its input pipelines to other machines."""
        return bool(self.tpu) and self.plan.topology.num_hosts > 1 and not self.options.uses_jax

    def with_plan(self, **changes: Any) -> "Job":
        return dataclasses.replace(self, plan=dataclasses.replace(self.plan, **changes))


def with_data(config: Config, **changes: Any) -> Config:
    return dataclasses.replace(config, data=dataclasses.replace(config.data, **changes))


def rows_to_sample(config: Config, plan: Plan) -> int:
    return min(SAMPLED_ROWS, affordable_rows(config, plan))


def changed_features(plan: Plan, change: Callable[[str, FeatureSpec], FeatureSpec]) -> Any:
    """Returns the plan's nest of features, with `change(path, spec)` in the place of each."""
    view = view_of(plan)
    return view.structure.unflatten(map(change, view.paths, view.specs))


def plan_to_trace(job: Job) -> Plan:
    """Returns the plan with some limits. A job that fits its limits when it starts has none yet."""
    if job.plan.limits or not job.packs:
        return job.plan
    return dataclasses.replace(job.plan, limits=dict.fromkeys(job.plan.stacks, _ANY_LIMITS))


def on_live_topology(job: Job, topology: Topology) -> Job:
    """Live devices outrank the flags: only they know the GPUs, and what the TPU really is."""
    if topology == job.plan.topology:
        return job
    if job.tpu:
        tell(f"warning: the checks were for {job.plan.topology}, but this TPU is {topology}.")
    plan = dataclasses.replace(job.plan, topology=topology, limits={})
    limits = job.options.limits
    return dataclasses.replace(job, plan=load_limits(plan, *limits) if limits else plan)


def fits_memory(job: Job, copies: int) -> bool:
    """Tells whether this machine can train so many whole copies of the tables."""
    size = sum(map(table_bytes, view_of(job.plan).tables.values()))
    return _COPIES * copies * size < 0.8 * memory_limit()
