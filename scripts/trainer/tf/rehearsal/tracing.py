"""The first part: would the TPU take the job's steps?"""

import dataclasses
import math
import os
import tempfile

import pyarrow as pa
import tensorflow as tf
from pyarrow import parquet

import tpuinput
import tpuinput.tf
from trainer.holdout import Holdout
from trainer.job import Job, binary_labels, hardware_of, map_features, with_any_limits
from trainer.options import FLAGS, say
from trainer.rows import Rows
from trainer.tf.data import Pass
from trainer.tf.loop import Loop
from trainer.tf.model import model_of
from trainer.tf.rehearsal import bridge, stand_in

_MAX_TRACED_CORES = 16
_MAX_TRACED_ROWS = 2**17  # Of a table. Tracing builds the variables.


def trace(job: Job, task: str = "binary") -> None:
    """Builds the model for the job's TPU, and refuses steps that would be slow or fail there."""
    topology = job.plan.topology
    cores = math.gcd(topology.num_cores, _MAX_TRACED_CORES)
    cores = min(cores, 2 ** int(math.log2(_make_cpus(max(cores + 1, FLAGS.replicas or 0)) - 1)))
    strategy = stand_in.strategy(cores, hardware_of(job), topology.sparsecores_per_core)
    with tempfile.TemporaryDirectory() as folder:
        small = _shrunk(job, cores, _one_row(job, folder))
        with strategy.scope(), stand_in.without_engine():
            loop = Loop(strategy, model_of(small, task))
        steps = Pass(Rows(small, small.files, binary_labels(job, task), (0, 0.5))).steps(strategy)
        for name, training in (("training", True), ("evaluation", False)):
            try:
                program = bridge.program_of(loop.traced(steps, training), cores)
            except tf.errors.OpError as error:
                raise tpuinput.Error(
                    f"TensorFlow's TPU bridge refuses the {name} step: {error.message[:1000]}"
                ) from None
            _check(name, program)
    say(
        f"ok: TensorFlow's TPU bridge takes the training and evaluation steps for {job.tpu}, with "
        "no host round trip and no unbounded shape."
    )
    if cores < topology.num_cores:
        say(f"left out: the steps were traced for {cores} of the {topology.num_cores} cores.")
    if small.plan.features != job.plan.features:
        say(f"left out: in the trace, a table had at most {_MAX_TRACED_ROWS:,} rows.")


def _make_cpus(count: int) -> int:
    """Returns the logical CPUs that there are. They can be set only before TensorFlow starts."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if tf.config.get_logical_device_configuration(cpu) is None:
        devices = [tf.config.LogicalDeviceConfiguration()] * count
        tf.config.set_logical_device_configuration(cpu, devices)
    return len(tf.config.get_logical_device_configuration(cpu))


def _one_row(job: Job, folder: str) -> str:
    """Writes a file with the job's columns. Its own files may be where only the hosts reach."""
    data, sources = job.config.data, job.config.sources.values()
    lists = {name for source in sources for name in (*source.columns, source.weights) if name}
    numbers = filter(None, (*data.labels, data.sample_weight))
    columns = dict.fromkeys([*lists, *data.dense, *data.keep], pa.nulls(1))
    columns |= dict.fromkeys(numbers, (0,))
    parquet.write_table(pa.table(columns), path := os.path.join(folder, "row.parquet"))
    return path


def _shrunk(job: Job, cores: int, file: str) -> Job:
    """Returns a job of one host, whose cores each run the same program but for the tables' rows."""
    plan = job.plan

    def shorter(_: str, spec: tpuinput.FeatureSpec) -> tpuinput.FeatureSpec:
        rows = min(spec.table.vocabulary_size, max(_MAX_TRACED_ROWS, plan.replicate_below))
        return dataclasses.replace(
            spec, table=dataclasses.replace(spec.table, vocabulary_size=rows)
        )

    small = dataclasses.replace(
        plan,
        limits=with_any_limits(job).limits,
        features=map_features(shorter, plan.features),
        topology=tpuinput.Topology(1, cores, plan.topology.sparsecores_per_core),
        global_batch_size=cores * plan.per_core_batch_size,
        stacking={
            name: [table.name for table in stack.tables] for name, stack in plan.stacks.items()
        },
    )
    widths = job.config.dense_widths or (1,) * len(job.config.data.dense)  # As the file has them.
    # The file has no columns for a split, and the cores' program is the same for any holdout.
    return dataclasses.replace(
        job, plan=small, files=[file], dense_widths=widths, holdout=Holdout()
    )


def _check(name: str, program: bridge.Program) -> None:
    if not program.operations:
        raise tpuinput.Error(f"The bridge put no part of the {name} step on the TPU.")
    if program.round_trips:
        raise tpuinput.Error(
            f"The {name} step stops {program.round_trips} times to wait for its host, which leaves "
            "the TPU idle. Move what only a CPU can do, such as work on strings or ragged tensors, "
            "from the model into the dataset."
        )
    if program.unbounded:
        raise tpuinput.Error(
            f"The {name} step has inputs of unbounded shape ({', '.join(program.unbounded[:3])}), "
            "so the TPU would compile it again for each size. Give them a static shape."
        )
