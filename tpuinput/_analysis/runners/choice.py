"""The runner that a caller names. Beam is imported only if there is one."""

from collections.abc import Sequence

from tpuinput._analysis.runners.runner import Runner
from tpuinput._spec.errors import SpecError


def beam_runner(name: str | None, flags: Sequence[str]) -> Runner | None:
    if name is None:
        if flags:
            raise SpecError("Beam's flags need a runner, such as --runner DataflowRunner.")
        return None
    try:
        from tpuinput._analysis.runners.beam import BeamRunner
    except ModuleNotFoundError as error:
        raise SpecError(f'A runner needs {error.name}: pip install "tpuinput[beam]"') from None
    return BeamRunner(name, flags)
