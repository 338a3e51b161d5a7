"""`read`: one host's batches, from files, with a position that can be saved."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tpuinput._config.model import Config
from tpuinput._order.workers import after_fork
from tpuinput._pack.minibatches import Agree
from tpuinput._spec.errors import BatchError
from tpuinput._storage.documents import Files, PathLike

if TYPE_CHECKING:  # Arrow comes with these modules, and `import tpuinput` must not load it.
    from pyarrow import fs

    from tpuinput._order.epoch import Epoch, ReadBatch


def read(
    config: Config | PathLike,
    files: Files,
    *,
    per_host_batch_size: int,
    host_index: int = 0,
    num_hosts: int = 1,
    remainder: str = "pad",
    shuffle: bool | None = None,
    shuffle_buffer_size: int = 0,
    seed: int = 0,
    order_by: str | Sequence[str] | None = None,
    state: Mapping[str, Any] | None = None,
    agree: Agree | None = None,
    filesystem: "fs.FileSystem | None" = None,
    history_files: Files | None = None,
    num_threads: int | None = None,
) -> "Reader":
    """Reads one epoch of this host's batches from files, or from a table in memory.

    Each host takes one equal run of the files' rows, so every row is read once and all hosts take
    the same steps. For that, several hosts first count the rows, which parses no cell.

    Args:
        config: A config from `load_config`, or its path.
        files: A path, glob, folder, URI or table in memory, or a list. The same on every host.
        per_host_batch_size: The rows of each batch.
        host_index: This host, from 0.
        num_hosts: The hosts that share the rows.
        remainder: What to do with rows that do not fill a last step: `"pad"` it, `"drop"` them,
            or raise an `"error"`.
        shuffle: Whether to mix all the files. The seed assigns runs of rows to the hosts, and each
            host draws its batches from 32 of them at a time. The rows are counted first. It is
            False by default, and True with `order_by`.
        shuffle_buffer_size: The rows that this host shuffles at a time. Without `shuffle`, no row
            leaves its buffer, and 0 keeps their order. With it, 0 picks a size.
        seed: Decides the shuffle. Pass another for each epoch.
        order_by: A column that the files' folders give, such as `"day"` for `day=7/`, or a list of
            them. Its values are read in order, and each is shuffled by itself and ends a step.
        state: Where to start, from `get_state`. Files that it has finished are not counted.
        agree: The function that `pack` takes. With it, each host counts only its share of the
            files, and all must call `read` together.
        filesystem: A `pyarrow.fs.FileSystem` that holds the files, in place of a URI.
        history_files: For a raw log with histories: more files, whose events enter the histories
            but which give no rows. For example the training files, when `files` are held out.
        num_threads: The threads that parse. By default one for each CPU, up to 64.

    Returns:
        An iterator of dicts. `"features"` has an `IdBatch` for each feature, with its weights. The
        ids are checked but left as the file has them, for `pack` or `to_ids` to clean. `"dense"` is
        float32 `[batch, columns]`, `"label"` is float32 `[batch]` or None, and `"mask"` is True
        on real rows. With sequence features, `"lengths"` has int32 `[batch]` for each one's path:
        the ids of each row after cleaning. `"sample_weight"`, `"split"`, `"keep"`,
        `"sequences"` and `"skipped"` come if the config asks for them.
    """
    from tpuinput._order.epoch import Epoch

    epoch = Epoch(
        config,
        files,
        per_host_batch_size=per_host_batch_size,
        host_index=host_index,
        num_hosts=num_hosts,
        remainder=remainder,
        shuffle=shuffle,
        shuffle_buffer_size=shuffle_buffer_size,
        seed=seed,
        order_by=order_by,
        state=state,
        agree=agree,
        filesystem=filesystem,
        history_files=history_files,
        num_threads=num_threads,
    )
    return Reader(epoch)


class Reader(Iterator[dict[str, Any]]):
    """An iterator over one epoch of one host's batches, as `read` returns it.

    Threads may share it, and each batch goes to one of them. In a forked process it continues
    from the same position, independently of the parent.
    """

    def __init__(self, epoch: "Epoch") -> None:
        from tpuinput._feed.skipped import SkippedRows

        self._epoch, self._skipped = epoch, SkippedRows(epoch)
        self._step = epoch.first_step
        self._batches: Generator[ReadBatch, None, None] | None = None
        self._lock = threading.Lock()
        after_fork(self, Reader._restart)

    def _restart(self) -> object:
        inherited, self._batches, self._lock = self._batches, None, threading.Lock()
        return inherited

    @property
    def num_rows(self) -> int:
        """The rows in the files, for all hosts together. The first use counts them."""
        return self._epoch.corpus.count_all()

    @property
    def num_steps(self) -> int:
        """The batches in the epoch, with those before a state. It is the same on every host."""
        return self._epoch.num_steps

    @property
    def bad_rows(self) -> int:
        """The rows that `on_bad_row = "skip"` has masked in this host's batches so far."""
        return self._skipped.bad.count

    @property
    def bad_row_errors(self) -> tuple[BatchError, ...]:
        """The errors of the first few of those."""
        return self._skipped.bad.errors

    def __next__(self) -> dict[str, Any]:
        with self._lock:
            # It is put back only after a success, so a retry meets the same error and not an end.
            batches, self._batches = self._batches or self._epoch.batches_from(self._step), None
            read = next(batches, None)
            if read and read.errors:
                self._skipped.add(self._epoch, read.errors)
            self._batches = batches
            if read is None:
                raise StopIteration
            self._step += 1
            return read.batch

    def get_state(self, step: int | None = None) -> dict[str, Any]:
        """Returns which rows remain, as a small JSON value that is the same on every host.

        It has `"shuffle": True` if, and only if, the reader has `shuffle=True`.

        Args:
            step: The batches consumed since the epoch began. By default all that were yielded;
                pass fewer if some wait in a prefetch queue.
        """
        return self._epoch.state_at(self._step if step is None else step)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Goes on with the rows that remain, and with those of any files that have joined.

        The hosts and the batch size may differ. With `agree`, all hosts must call it together.

        Args:
            state: From `get_state`, on any host.

        Raises:
            SpecError: A file has changed or is gone, or the state is for another shuffle.
        """
        epoch = self._epoch.resumed(state)
        with self._lock:
            self._epoch, self._step, self._batches = epoch, epoch.first_step, None
