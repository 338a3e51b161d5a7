"""Copies of side tables: for a prepared folder or an export, and for the workers of a cluster."""

import hashlib
from dataclasses import replace

import pyarrow as pa

from tpuinput._config.columns import used_joins
from tpuinput._config.model import Config, Join, with_joins
from tpuinput._parse.joins.side_table import files_of, side_table
from tpuinput._sources.blocks import BLOCK_ROWS
from tpuinput._sources.checksums import with_checksums
from tpuinput._storage import objects
from tpuinput._storage.places import Place

FOLDER = "joins"


def used_cells(config: Config) -> dict[str, tuple[str, bytes]]:
    """Returns by join a file's name and content: Arrow, with the key and the used columns alone.

    The other columns stay behind, since a file of users has more than a served model may carry.
    """
    return {join.name: _copy(config, join, names) for join, names in used_joins(config).items()}


def _copy(config: Config, join: Join, names: list[str]) -> tuple[str, bytes]:
    side = side_table(config, join)
    stored = [*join.side_keys, *map(join.own_name, names)]
    table = pa.table({name: side.stored(name) for name in stored})
    with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table, BLOCK_ROWS)
    content = b"".join(with_checksums(sink.getvalue()))
    return f"{FOLDER}/{join.name}-{hashlib.sha256(content).hexdigest()[:16]}.arrow", content


def with_files_in(folder: Place, config: Config) -> Config:
    """Copies the side tables' files as they stand, and returns a config that reads the copies."""
    joins = []
    for join in used_joins(config):
        paths = []
        for number, file in enumerate(files_of(join)):
            *folders, last = file.path.removeprefix(file.above).split("/")
            name = "/".join([join.name, str(number), *(x for x in folders if "=" in x), last])
            content = file.sample(file.size)
            with objects.naming(folder, ", the temporary folder, cannot be written"):
                objects.put(folder / name, content)
            paths.append((folder / name).full)
        joins.append(replace(join, paths=tuple(paths)))
    return with_joins(config, joins)
