"""The second part: the job itself, on CPU replicas."""

import math

import tensorflow as tf

from tpuinput._console import tell
from tpuinput._train.job.job import MAX_REHEARSED, Job, fits_memory
from tpuinput._train.tf import strategies


def strategy_for(job: Job) -> tf.distribute.Strategy:
    """Returns CPU replicas that stand for the job's cores, and says what they leave out."""
    topology = job.plan.topology
    count = math.gcd(topology.num_cores, MAX_REHEARSED)
    while count > 1 and not fits_memory(job, count):
        count //= 2
    count = job.options.replicas or count
    if count != topology.num_cores:
        tell(f"left out: {count} CPU replicas stand for the {topology.num_cores} cores.")
    if job.reading_hosts < topology.num_hosts:
        tell(
            f"left out: the rows are read as by one host, so the {topology.num_hosts} hosts would "
            "get other batches."
        )
    return strategies.on_cpus(count)
