"""A config with its flags applied."""

from typing import NamedTuple

from absl import flags

from tpuinput._analysis.profile import STEPS
from tpuinput._config.loading import load_config
from tpuinput._config.model import Config
from tpuinput._plan.memory import OPTIMIZER_SLOTS
from tpuinput._plan.plan import Plan
from tpuinput._spec.errors import SpecError
from tpuinput._storage.places import shown


class Target(NamedTuple):
    config: Config
    tpu: str
    plan: Plan


def load_target(options: flags.FlagValues, path: str) -> Target:
    config = load_config(path)
    tpu = config.tpu if options.tpu is None else options.tpu
    if tpu is None:
        raise SpecError(f'{shown(path)} names no TPU. Put tpu = "v5p-8" in it, or pass --tpu.')
    size = options.global_batch_size
    plan = config.plan(tpu, num_hosts=options.num_hosts, global_batch_size=size)
    return Target(config, tpu, plan)


def define_memory_flags(options: flags.FlagValues) -> None:
    what = f"The tables' optimizer, whose state counts as memory: {', '.join(OPTIMIZER_SLOTS)}."
    flags.DEFINE_enum("optimizer", "sgd", list(OPTIMIZER_SLOTS), what, options)
    what = (
        "A limits file from `tpuinput profile --out`. Repeat the flag to merge several files to "
        "the largest of each limit."
    )
    flags.DEFINE_multi_string("limits", [], what, options)


def define_limit_flags(options: flags.FlagValues) -> None:
    what = "The fraction added to each limit, as room for data that drifts."
    flags.DEFINE_float("headroom", 0.1, what, flag_values=options)
    what = (
        "The number of training steps that the limits must hold for. Limits grow only with its "
        "logarithm, so round it up."
    )
    flags.DEFINE_integer("steps", STEPS, what, flag_values=options)


def define_runner_flags(options: flags.FlagValues) -> None:
    what = (
        "Runs on this Apache Beam runner, such as DataflowRunner. It needs tpuinput[beam]. Put "
        "Beam's flags last, after a bare --. Default: this process does the work."
    )
    flags.DEFINE_string("runner", None, what, options)
    flags.DEFINE_multi_string("beam_flags", [], "", options)
    options["beam_flags"].help = ""  # It holds what follows --.
