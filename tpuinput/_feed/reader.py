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
    r"""Reads one epoch of this host's batches from files, or from a table in memory.

    Each host takes an equal share of the rows, so every row is read once and all hosts take the
    same number of steps. To find its share, a host first counts the rows of every file, once per
    process. Parquet and Arrow files store their counts; text and TFRecord files are scanned.

    Each batch is a dict with these keys:

    | Key | Value |
    |---|---|
    | `"features"` | An `IdBatch` for each feature, with its weights, nested as in the config |
    | `"dense"` | float32 `[batch, numbers]` |
    | `"label"` | float32 `[batch]`, or `[batch, labels]` for a list of labels, or None |
    | `"mask"` | bool `[batch]`: True on real rows, False on padding and on skipped rows |
    | `"lengths"` | For each sequence feature, by path: int32 `[batch]`, its ids after cleaning |
    | `"sample_weight"` | float32 `[batch]` |
    | `"split"` | float32 `[batch]`: a hash of the `split_by` columns, from 0 to under 1 |
    | `"keep"` | For each kept column: numbers if it stores them with no null, else objects |
    | `"sequences"` | For each column under `sequences`: `[batch, length]` |
    | `"skipped"` | bool `[batch]`: True on the bad rows that `on_bad_row = "skip"` masked |

    The last six are present only if the config asks for them. Ids are int64, and have been
    checked but not cleaned: `pack` or `to_ids` applies `padding_id`, `on_invalid` and `truncate`.

    Threads parse a few blocks ahead, so memory does not grow with the files. The exception is a
    raw log with histories, which is held in memory whole.

    Args:
        config: A config from `load_config`, or its path.
        files: A path, glob, folder, URI or table in memory (pandas, Polars, Arrow or anything with
            `__arrow_c_stream__`), or a list of them. Formats may be mixed. Every host must get the
            same files. They are listed once, during this call.
        per_host_batch_size: The number of rows in each batch, up to 16,777,216.
        host_index: This host's number, from 0.
        num_hosts: The number of hosts that share the rows.
        remainder: What to do with rows that do not fill the last step: `"pad"` the step, `"drop"`
            the rows, or raise an `"error"`.
        shuffle: Whether to mix the rows of all files, even if they are sorted. Each host fills a
            buffer from 32 positions in the data at once. The default is False, or True with
            `order_by`. Files that can be read only from their start, such as one large gzip file,
            mix less well, and a warning then says what size of file or row group to write.
        shuffle_buffer_size: The number of rows that this host shuffles at a time, rounded up to
            whole batches. With `shuffle`, 0 means 65,536 rows, or fewer if they would pass 128 MiB.
            Without `shuffle`, only neighbouring rows are mixed, and 0 keeps the files' order.
        seed: Decides the shuffle, and which host gets which rows. Pass the same seed on every host,
            and a new one for each epoch.
        order_by: Reads in time order. It names a partition column, such as `"day"` for folders like
            `day=7/`, or a list such as `["month", "day"]`. Each value is shuffled by itself, and
            all hosts are on the same value at each step. No step mixes two values, so `remainder`
            applies to each. Digits sort as numbers (2 before 10), so write dates year first.
        state: A state from `Reader.get_state` to resume from. On a long log this is faster than
            `Reader.set_state`, because finished files are never counted.
        agree: A function that returns the element-wise maximum of an array over all hosts, such as
            `tpuinput.jax.agree` or `tpuinput.tf.agree(strategy)`. With it, each host counts only
            its share of the files, and the hosts check that they listed the same files. All must
            then call `read` together. Without it the hosts cannot compare their listings, so add no
            file while they are starting.
        filesystem: A `pyarrow.fs.FileSystem` that holds the files, for settings that a URI lacks.
        history_files: For a raw log with histories: more files whose events enter the histories,
            but which give no rows. Pass the training files here when `files` are held out.
        num_threads: The number of threads that parse. The default is one for each CPU, up to 64.
            The batches do not depend on it.

    Returns:
        A `Reader`, which is an iterator of batches.

    Raises:
        SpecError: An argument is wrong, no file matches, or `state` does not fit the files.
        BatchError: A row or a file cannot be read, or a file changed after it was listed. A bad
            row fails the step that holds it, with its file and line, and no earlier step. Calling
            `next` again retries that step. Counting finds a truncated file or an unclosed quote
            before the first step. A damaged Parquet page or Arrow record batch fails the first
            step that needs any of its rows or, in a shuffle, the rows after it.
        ShapeError: Rows are left over under `remainder="error"`, or `"drop"` leaves no step.

    Example:
        >>> import pathlib, tpuinput
        >>> _ = pathlib.Path("r.csv").write_text("userId,movieId,rating\n1,31,4\n2,7,3\n3,31,5\n")
        >>> first, last = tpuinput.read("configs/movielens.toml", "r.csv", per_host_batch_size=2)
        >>> first["features"]["user"].tolist(), first["label"].tolist()
        ([[1], [2]], [4.0, 3.0])
        >>> last["features"]["user"].tolist(), last["mask"].tolist()
        ([[3], []], [True, False])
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
    """An iterator over one epoch of one host's batches. `read` creates it.

    Threads may share a reader, and each batch goes to one of them. In a forked process, the reader
    continues from the same step, independently of the parent.

    Example:
        >>> import pyarrow, tpuinput
        >>> rows = pyarrow.table(dict(userId=[1, 2, 3], movieId=[9, 7, 9], rating=[4, 3, 5]))
        >>> reader = tpuinput.read("configs/movielens.toml", rows, per_host_batch_size=2)
        >>> reader.num_rows, reader.num_steps, reader.bad_rows
        (3, 2, 0)
        >>> [batch["label"].tolist() for batch in reader]
        [[4.0, 3.0], [5.0, 0.0]]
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
        """The number of rows in the files, for all hosts together. The first use counts them."""
        return self._epoch.corpus.count_all()

    @property
    def num_steps(self) -> int:
        """The number of batches in the epoch on each host, including any before a resume."""
        return self._epoch.num_steps

    @property
    def bad_rows(self) -> int:
        """The number of rows that `on_bad_row = "skip"` has masked in this reader's batches.

        A state does not record it, so a new reader that resumes counts from 0.
        """
        return self._skipped.bad.count

    @property
    def bad_row_errors(self) -> tuple[BatchError, ...]:
        """The errors of the first five skipped rows. Each is also shown as a warning."""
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
        """Returns which rows of the epoch remain, as a small dict that JSON can store.

        The state is the same on every host, so one checkpoint serves all. It takes about 15 bytes
        for each file (50 if the name has a random part, as Spark's do), and 15 for each change of
        hosts within the epoch. It does not grow with the rows. It has `"shuffle": True` only if
        the reader shuffles all the files.

        Args:
            step: The number of batches consumed since the epoch began, across all resumes. The
                default is all that were yielded. Pass fewer if some wait in a prefetch queue.

        Returns:
            The state, for `set_state` or `read(state=...)`.

        Raises:
            SpecError: `step` is before the step at which this reader resumed.

        Example:
            >>> import pyarrow, tpuinput
            >>> rows = pyarrow.table(dict(userId=[1, 2, 3], movieId=[9, 7, 9], rating=[4, 3, 5]))
            >>> reader = tpuinput.read("configs/movielens.toml", rows, per_host_batch_size=2)
            >>> batch = next(reader)
            >>> reader.get_state()["step"], reader.get_state(0)["step"]
            (1, 0)
        """
        return self._epoch.state_at(self._step if step is None else step)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Resumes from a state, so that each remaining row of the epoch is read exactly once.

        If nothing has changed, the batches are those of an uninterrupted run. With `agree`, all
        hosts must call this together.

        | Changed since `get_state` | Result |
        |---|---|
        | The hosts, the batch size or `remainder` | Resumes |
        | New files | They join the epoch, even one that had ended |
        | The files' folder or order | Resumes, if names and folders such as `day=7` are the same |
        | A side table, or a vocabulary that was extended | Resumes with the new one |
        | `on_bad_row` | Resumes |
        | `shuffle_buffer_size` | Resumes. Files that were begun keep the old size. |
        | `shuffle_buffer_size` to or from 0, without `shuffle` | An error |
        | `shuffle`, `seed` or `order_by` | An error |
        | A file was edited or removed, even a finished one | An error that names it |
        | A setting that changes which lines are rows, such as `skip_lines` | An error |
        | The statistics, or a vocabulary in any other way | An error |
        | A shuffled Arrow stream moved between a disk and a bucket | An error |
        | New files with earlier events, for raw histories | Resumes with longer histories |
        | The same, if `min_length` then keeps other rows of a begun file | An error |

        A state recognises a file by its name, its size and a sample of its bytes: 8 MiB shared
        among the files, and at least 256 KiB of each. If the reader counts rows, it also has a
        checksum of each unfinished text or TFRecord file. Otherwise it cannot see an edit that
        keeps the size and misses the sample.

        To resume, the reader refills its shuffle buffer from the nearest seek points. A file with
        none, such as a gzip file, is read again from its start.

        Args:
            state: A state from `get_state`, on any host. One from an earlier release works too,
                but needs the vocabularies and any Arrow files as and where they were.

        Raises:
            SpecError: The state is damaged, or one of the changes above is an error.

        Example:
            >>> import pyarrow, tpuinput
            >>> rows = pyarrow.table(dict(userId=[1, 2, 3], movieId=[9, 7, 9], rating=[4, 3, 5]))
            >>> reader = tpuinput.read("configs/movielens.toml", rows, per_host_batch_size=2)
            >>> batch, state = next(reader), reader.get_state()
            >>> smaller = tpuinput.read("configs/movielens.toml", rows, per_host_batch_size=1)
            >>> smaller.set_state(state)
            >>> [batch["features"]["user"].tolist() for batch in smaller]
            [[[3]]]
        """
        epoch = self._epoch.resumed(state)
        with self._lock:
            self._epoch, self._step, self._batches = epoch, epoch.first_step, None
