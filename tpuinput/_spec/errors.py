"""The errors this library raises."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Error(ValueError):
    """The base class of every error that tpuinput raises for bad input.

    It is a `ValueError`, with four subclasses: `SpecError`, `ShapeError`, `BatchError` and
    `CapacityError`. The wording of a message may change between releases, so programs should read
    the attributes. An attribute is None where it does not apply.

    Attributes:
        path: The path of the feature, or of another leaf of the batch, that is wrong.
        row: The row of the batch, counted from 0. For a file, the number of the line or record,
            counted from 1.
        value: The id, weight, cell or size that was rejected.

    Example:
        >>> import tpuinput
        >>> features = {"movie": tpuinput.FeatureSpec(tpuinput.TableSpec("movies", 100, 8))}
        >>> try:
        ...     tpuinput.to_ids(features, {"movie": [5, 250]})
        ... except tpuinput.Error as error:
        ...     print(type(error).__name__, error.path, error.row, error.value)
        BatchError movie 1 250
    """

    __module__ = "tpuinput"
    ag_pass_through = True  # Or TensorFlow's AutoGraph would raise it again as another class.

    def __init__(
        self, *args: object, path: str | None = None, row: int | None = None, value: Any = None
    ) -> None:
        super().__init__(*args)
        self.path, self.row, self.value = path, row, value


class SpecError(Error):
    """A spec, topology, plan, config or argument is wrong.

    Example:
        >>> import tpuinput
        >>> tpuinput.Topology.from_name("v5p-24")
        Traceback (most recent call last):
        tpuinput.SpecError: There is no "v5p-24". The nearest sizes are v5p-16 and v5p-32.
    """

    __module__ = "tpuinput"


class ShapeError(Error):
    """A shape, a batch size or the structure of a nest is wrong.

    Example:
        >>> import tpuinput
        >>> tpuinput.shard({"label": [1, 0], "user": [7, 8, 9]}, 2)
        Traceback (most recent call last):
        tpuinput.ShapeError: "label" has 2 rows but "user" has 3. ...
    """

    __module__ = "tpuinput"


class BatchError(Error):
    """An id, a weight or other data in a batch or a file is wrong.

    Example:
        >>> import tpuinput
        >>> features = {"movie": tpuinput.FeatureSpec(tpuinput.TableSpec("movies", 100, 8))}
        >>> tpuinput.to_ids(features, {"movie": [5, 250]})
        Traceback (most recent call last):
        tpuinput.BatchError: feature "movie", row 1: id 250 is outside table "movies" ...
    """

    __module__ = "tpuinput"


class CapacityError(Error):
    """The data is valid, but does not fit the limits, the buffers or the machine's memory.

    Example:
        >>> import tpuinput
        >>> from tpuinput import FeatureSpec, Limits, Plan, TableSpec, Topology
        >>> feature, limits = FeatureSpec(TableSpec("movies", 100, 8)), {"movies": Limits(2, 8)}
        >>> plan = Plan(feature, Topology(1, 1, 2), global_batch_size=2, limits=limits)
        >>> tpuinput.pack(plan, [[2, 4, 6], []])
        Traceback (most recent call last):
        tpuinput.CapacityError: stack "movies": this batch needs max_ids_per_partition=3 ...
    """

    __module__ = "tpuinput"


@contextmanager
def within(place: str, path: str | None = None) -> Iterator[None]:
    """Prefixes an error's message with a place, such as a file. Its class and data are kept."""
    try:
        yield
    except Error as error:
        error.args = (f"{place}: {error}",)
        error.path = error.path or path
        raise
