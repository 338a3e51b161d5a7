"""`parse`: the parser by itself, for serving."""

from collections.abc import Callable
from typing import Any

from tpuinput._config.loading import as_config
from tpuinput._config.model import Config
from tpuinput._storage.documents import PathLike


def parse(config: Config | PathLike) -> Callable[[Any], dict[str, Any]]:
    """Returns a function from a request's columns to the batch that `read` gives for those cells.

    The function takes a dict of lists or arrays, or a pandas, Polars or Arrow table, with any
    number of rows. It needs no framework, can be pickled, and threads may share it.

    Its result has the keys of `read`, unpadded. A request needs no label, sample weight, or column
    under `keep` or `split_by`: without them `"label"` is None, and the others are left out. The ids
    are checked, and left for `to_ids` or `pack` to clean. A bad cell raises `BatchError`.

    A history's column, such as `"seen.movieId"`, has a list for each row, oldest event first. The
    latest `length` count. `where` is applied if the request has its columns as such lists. Lists
    that are padded need `"seen/length"`, with the events of each row.

    Args:
        config: A config from `load_config`, or its path.
    """
    from tpuinput._parse.request import RequestParser  # `import tpuinput` must not load Arrow.

    return RequestParser(as_config(config))
