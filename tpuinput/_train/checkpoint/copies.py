"""Copies of a checkpoint on this machine's disk, for a bucket that only Arrow's client reaches.

With a plain gs:// URI, the weights travel straight between the hosts and the bucket. With s3://, or
any URI with credentials or options, the frameworks' clients would not find the same place. The
weights then pass through each host's temporary folder, which needs room for a whole checkpoint to
resume; TMPDIR moves it. A TensorFlow job on several TPU hosts refuses such a URI.

When a bucket answers 429 or 503, or drops a connection, the trainer retries for about two minutes,
or in TensorFlow about six. It then exits with the object and the cause, and the checkpoint before
stays the newest. It never mistakes such a failure for a damaged or missing checkpoint.
"""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator

from tpuinput._storage import objects
from tpuinput._storage.places import Place
from tpuinput._train.job.frameworks import direct_path


def downloaded(folder: Place, names: Iterable[str]) -> tempfile.TemporaryDirectory[str]:
    """Returns a temporary folder with copies of some files."""
    copy = tempfile.TemporaryDirectory(prefix="tpuinput-")

    def download(name: str) -> None:
        with objects.naming(folder / name, f" cannot be copied to {tempfile.gettempdir()}"):
            objects.get_file(folder / name, f"{copy.name}/{name}")

    with contextlib.ExitStack() as on_failure:
        on_failure.push(copy)
        objects.for_each(download, (name for name in names if ".." not in name.split("/")))
        on_failure.pop_all()
    return copy


@contextlib.contextmanager
def writing(folder: Place, last: str = "") -> Iterator[str]:
    """Yields a path for a framework to write a folder's files at. `last` arrives after the rest."""
    if path := direct_path(folder):
        yield path
        return

    def upload(name: str) -> None:
        with objects.naming(folder / name, " cannot be written"):
            objects.put_file(folder / name, f"{path}/{name}")

    with tempfile.TemporaryDirectory(prefix="tpuinput-") as path:
        yield path
        objects.for_each(upload, (one for one in objects.files_in(Place.of(path)) if one != last))
        if last:
            upload(last)
