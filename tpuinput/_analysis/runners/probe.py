"""A first, small job that finds out whether a cluster's workers can reach what they need.

Workers must read the input files, and read and write in the temporary folder and in `prepare`'s
output folder. Each of those is in a bucket, or mounted at the same path on every worker. The
config, the vocabularies and the side tables are copied to the temporary folder.

The probe's workers open every input file that is on a disk, and a sample from each bucket. They
also read and write in the two folders. If they cannot, the command stops before any work and names
the place. Dataflow's workers share no disk, so there a local path is refused with no job.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial

from tpuinput._analysis.runners.exchange import temporary_folder
from tpuinput._spec.errors import Error, SpecError
from tpuinput._storage import objects
from tpuinput._storage.files import File
from tpuinput._storage.pins import LocalPin
from tpuinput._storage.places import Place
from tpuinput._storage.retries import cause_of, retried

_TASKS = 16  # So that several workers look.
_REMOTE_FILES = 64  # Enough, since a bucket shows the same to all who have the rights.
_QUESTION = "question"
_SHARE_INPUT = (
    "Put the files in a bucket that the workers may read and name them by URI, or mount their "
    "folder at the same path on every worker."
)
_SHARE_OUTPUT = (
    "Name a folder in a bucket that the workers may write to, or one that every worker mounts at "
    "the same path."
)
_Task = tuple[int, list[File]]


def refuse_local(runner: str, files: Sequence[File], out: Place | None) -> None:
    """Refuses local paths, for workers that are known not to share this machine's disk."""
    where = f"is on this machine, and the workers of {runner} do not share its disk"
    if local := next(filter(_is_on_disk, files), None):
        raise SpecError(
            f"{local.name} {where}. Copy the files to a bucket, and name them as gs://BUCKET/NAME."
        )
    if out and out.is_local:
        raise SpecError(f"The output folder {where}. Name it as gs://BUCKET/NAME.")


def probe(
    run: Callable[[Callable[[_Task], None], Sequence[_Task]], Iterable[None]],
    files: Sequence[File],
    out: Place | None,
) -> None:
    """Has workers open the files, and answer a question that is left in `out`.

    `run` is a runner's `map`, which cannot succeed unless its temporary folder is shared too.
    """
    remote = [file for file in files if not _is_on_disk(file)]
    by_bucket = {file.path.partition("/")[0]: file for file in remote}
    spread = remote[:: len(remote) // _REMOTE_FILES + 1]
    chosen = list(dict.fromkeys([*filter(_is_on_disk, files), *spread, *by_bucket.values()]))
    with ExitStack() as stack:
        if folder := out and stack.enter_context(temporary_folder(out)):
            with objects.naming(folder, " cannot be written"):
                objects.put(folder / _QUESTION, b"")
        list(run(partial(_look, folder), [(n, chosen[n::_TASKS]) for n in range(_TASKS)]))
        if folder:
            with objects.naming(folder, " cannot be listed"):
                answers = objects.files_in(folder)
            if not set(answers).issuperset(map(str, range(_TASKS))):
                raise SpecError(
                    f"What workers write in {folder.parent}, the draft of the output folder, does "
                    f"not reach this machine. {_SHARE_OUTPUT}"
                )


def _is_on_disk(file: File) -> bool:
    return isinstance(file.pin, LocalPin)


def _look(folder: Place | None, task: _Task) -> None:
    number, files = task
    for file in files:
        if cause := _fault_of(partial(_open, file)):
            raise SpecError(f"A worker cannot read {file.name}: {cause}. {_SHARE_INPUT}")
    if folder and (cause := _fault_of(partial(_answer, folder, number))):
        raise SpecError(
            f"A worker cannot write in {folder.parent}, the draft of the output folder: {cause}. "
            f"{_SHARE_OUTPUT}"
        )


def _fault_of(action: Callable[[], None]) -> str:
    try:
        action()
    except FileNotFoundError:
        return "it is not there"
    except (OSError, Error) as error:
        return cause_of(error)
    return ""


def _open(file: File) -> None:
    def size_found() -> int:
        with file.system.open_input_file(file.path) as stream:
            return int(stream.size())

    if (size := size_found() if _is_on_disk(file) else retried(size_found, file.name)) != file.size:
        raise OSError(f"it finds {size:,} bytes, where this machine listed {file.size:,}")


def _answer(folder: Place, number: int) -> None:
    objects.get(folder / _QUESTION)  # Or it would make the folder on a disk of its own.
    objects.put(folder / str(number), b"")
