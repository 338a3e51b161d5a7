"""`parse`: the parser by itself, for serving."""

from collections.abc import Callable
from typing import Any

from tpuinput._config.loading import as_config
from tpuinput._config.model import Config
from tpuinput._storage.documents import PathLike


def parse(config: Config | PathLike) -> Callable[[Any], dict[str, Any]]:
    r"""Returns a parser that gives a request's columns the same ids that training gave them.

    The parser is a function of one argument: a dict of lists or arrays, or a pandas, Polars or
    Arrow table, with any number of rows. It needs no framework, can be pickled, and threads may
    share it.

    It returns a batch with the keys that `read` gives, and no padding. The ids are checked but not
    cleaned, so pass them to `to_ids` or `pack`. A request needs no label, sample weight, or column
    under `keep` or `split_by`. Without them, `"label"` is None and the other keys are left out. If
    a dense column has several numbers, set `dense_widths` in the config, because a request in which
    that column is empty cannot show its width.

    A request brings its own histories. For each column such as `"seen.movieId"`, give one list a
    row, with the oldest event first. A list of structs named `"seen"` works too.

    - In each row, the lists of one history must be equally long. The latest `length` events count.
    - An empty value, None or `""`, keeps its position. In a sequence it is id 0 with weight 0.
    - Padded lists need the column `"seen/length"`, with the number of events in each row.
    - A joined column, such as `"seen.movies.year"`, is looked up by the list of its key.
    - An event with several ids is a nested list, or text with the feature's `separator`.
    - The history's `where` is applied if the request has all its columns. If the request has none
      of them, list only the events that count.
    - If the request has the events' times, a missing or decreasing time is an error. Leave out
      events that are not before the request.
    - `by`, `min_length` and the row's own time are not needed, and are not applied.
    - A column under `sequences` has its type from `sequence_types`. Without one, the time is int64,
      and other columns are float32 and must be under 16,777,216.

    Args:
        config: A config from `load_config`, or its path. An export's `config.toml` works too. For
            prepared data, pass `config.prepared_from` to parse raw values.

    Returns:
        The parser. Its side tables have already been read.

    Raises:
        SpecError: A side table is missing, or the config is for prepared data with histories.
        BatchError: A side table has a repeated key. The parser raises it for a missing column or a
            bad cell, with the row and column, even under `on_bad_row = "skip"`.

    Example:
        >>> import pathlib, tpuinput
        >>> _ = pathlib.Path("genres.txt").write_text("Drama\nComedy\n")
        >>> _ = pathlib.Path("shop.toml").write_text('''
        ... data.dense = ["age"]
        ... tables.genres = { vocabulary = "genres.txt", dim = 8 }
        ... features.genres = { table = "genres", separator = "|" }
        ... ''')
        >>> parser = tpuinput.parse("shop.toml")
        >>> batch = parser({"genres": ["Comedy|Drama", "Western", ""], "age": ["31", "", 7.5]})
        >>> batch["features"]["genres"].tolist(), batch["dense"].tolist()
        ([[2, 1], [0], []], [[31.0], [0.0], [7.5]])
    """
    from tpuinput._parse.request import RequestParser  # `import tpuinput` must not load Arrow.

    return RequestParser(as_config(config))
