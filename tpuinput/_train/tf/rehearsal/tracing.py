"""The first part of a rehearsal: would the TPU take the job's steps?"""

import dataclasses
import math

import pyarrow as pa
import tensorflow as tf

from tpuinput import Error, FeatureSpec, Topology
from tpuinput._config.columns import model_columns
from tpuinput._config.histories.views import of_rows
from tpuinput._config.model import (
    Config,
    FeatureSource,
    dense_widths,
    sources_of,
    with_joins,
    with_sources,
)
from tpuinput._console import tell
from tpuinput._train.holdout import Holdout
from tpuinput._train.job.job import Job, changed_features, plan_to_trace
from tpuinput._train.metrics import no_totals
from tpuinput._train.rows import RowSelection
from tpuinput._train.tf.data import TfInput
from tpuinput._train.tf.loop import step_loop
from tpuinput._train.tf.model import TfRankingModel
from tpuinput._train.tf.rehearsal import bridge, stand_in
from tpuinput._train.tf.strategies import logical_cpus
from tpuinput.tf._elements import map_elements

_MAX_TRACED_CORES = 16
_MAX_TRACED_ROWS = 2**17  # Of a table. Tracing builds the variables.


def trace(job: Job) -> None:
    """Builds the model for the job's TPU, and refuses steps that would be slow or fail there."""
    topology = job.plan.topology
    cores = math.gcd(topology.num_cores, _MAX_TRACED_CORES)
    cpus = logical_cpus(max(cores + 1, job.options.replicas or 0))
    cores = min(cores, 2 ** int(math.log2(cpus - 1)))
    strategy = stand_in.strategy(cores, job.hardware, topology.sparsecores_per_core)
    small = _shrunk(job, cores)
    with strategy.scope(), stand_in.without_engine():
        loop = step_loop(strategy, TfRankingModel(small))
    steps = _TracedInput(small).steps(strategy)
    for name, training in (("training", True), ("evaluation", False)):
        try:
            totals = tf.nest.map_structure(tf.constant, no_totals(small.binary, training))
            step = loop.get_concrete_function(steps, tf.constant(1), training, totals)
            program = bridge.program_of(step, cores)
        except tf.errors.OpError as error:
            raise Error(
                f"TensorFlow's TPU bridge refuses the {name} step: {error.message[:1000]}"
            ) from None
        _check(name, program)
    tell(
        f"ok: TensorFlow's TPU bridge takes the training and evaluation steps for {job.tpu}, with "
        "no host round trip and no unbounded shape."
    )
    if cores < topology.num_cores:
        tell(f"left out: the steps were traced for {cores} of the {topology.num_cores} cores.")
    if small.plan.features != job.plan.features:
        tell(f"left out: in the trace, a table had at most {_MAX_TRACED_ROWS:,} rows.")


class _TracedInput(TfInput):
    """Batches of the job's types and shapes, from one row in memory."""

    def __init__(self, job: Job) -> None:
        self._sizes = job.tower_sizes
        job = dataclasses.replace(job, config=_of_one_table(job.config))
        super().__init__(RowSelection(job, [_one_row(job)], (0, 0.5)))

    def host_batches(self, host: int) -> tf.data.Dataset:
        batches = super().host_batches(host)
        rows = batches.element_spec["mask"].shape[0]
        more = self._sizes.history_inputs(lambda shape, kind: tf.zeros([rows, *shape], kind))
        return map_elements(batches, lambda batch: batch | {k: x for k, x in more.items() if x})


def _of_one_table(config: Config) -> Config:
    """Returns a config whose joined columns and histories are columns of the rows themselves."""

    def as_row_column(source: FeatureSource) -> FeatureSource:
        if not source.history:
            return source
        weights = f"weights/{source.path}" if source.is_weighted else None
        return FeatureSource(source.path, source.spec, f"ids/{source.path}", "int", "|", weights)

    return with_joins(with_sources(of_rows(config), map(as_row_column, sources_of(config))), ())


def _one_row(job: Job) -> pa.Table:
    """Returns a table with the job's columns. Its files may be where only the hosts reach."""
    data = job.config.data
    numbers = filter(None, (*data.labels, data.sample_weight))
    columns = dict.fromkeys([*model_columns(job.config), *data.keep], pa.nulls(1))
    columns |= dict.fromkeys(numbers, (0,))
    return pa.table(columns)


def _shrunk(job: Job, cores: int) -> Job:
    """Returns a job of one host, whose cores each run the same program but for the tables' rows."""
    plan = job.plan

    def shorter(_: str, spec: FeatureSpec) -> FeatureSpec:
        rows = min(spec.table.vocabulary_size, max(_MAX_TRACED_ROWS, plan.replicate_below))
        table = dataclasses.replace(spec.table, vocabulary_size=rows)
        return dataclasses.replace(spec, table=table)

    small = job.with_plan(
        limits=plan_to_trace(job).limits,
        features=changed_features(plan, shorter),
        topology=Topology(1, cores, plan.topology.sparsecores_per_core),
        global_batch_size=cores * plan.per_core_batch_size,
        stacking={name: [t.name for t in stack.tables] for name, stack in plan.stacks.items()},
    )
    widths = dense_widths(job.config)  # As the table has them.
    # The table has no columns for a split, and the cores' program is the same for any holdout.
    return dataclasses.replace(small, found_widths=widths, holdout=Holdout())


def _check(name: str, program: bridge.BridgedProgram) -> None:
    if not program.operations:
        raise Error(f"The bridge put no part of the {name} step on the TPU.")
    if program.round_trips:
        raise Error(
            f"The {name} step stops {program.round_trips} times to wait for its host, which leaves "
            "the TPU idle. Move what only a CPU can do, such as work on strings or ragged tensors, "
            "from the model into the dataset."
        )
    if program.unbounded:
        raise Error(
            f"The {name} step has inputs of unbounded shape ({', '.join(program.unbounded[:3])}), "
            "so the TPU would compile it again for each size. Give them a static shape."
        )
