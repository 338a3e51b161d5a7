"""The config that an export carries, with which a request's raw columns are parsed."""

from collections.abc import Mapping, Sequence

import tomli_w

from tpuinput._config import writing
from tpuinput._config.columns import for_serving
from tpuinput._config.loading import VERSION
from tpuinput._config.model import Config, histories_of, sources_of, statistics_of, structure_of
from tpuinput._parse.joins.copies import used_cells

CONFIG_FILE = "config.toml"
_STATISTICS_FILE = "statistics.json"


def config_files(
    config: Config, widths: Sequence[int], vocabularies: Mapping[str, str]
) -> dict[str, bytes]:
    """Returns by name the config, its statistics and its side tables.

    Args:
        config: The job's, which may be of prepared data.
        widths: The numbers in each raw dense column.
        vocabularies: By table, the name that the caller gives its vocabulary's copy.
    """
    config, tables, features = for_serving(config), {}, []
    for source in sources_of(config):
        table = source.spec.table
        tables[table.name] = writing.keys_of(table, "vocabulary_size", "dim", "combiner")
        if words := config.vocabularies.get(table.name):
            tables[table.name] |= {"vocabulary": vocabularies[table.name], "verbatim": True}
            tables[table.name]["oov_buckets"] = words.oov_buckets
        # It keeps a `padding_id` inside a table of words, which the first config had to confirm.
        confirmed = {"padding": False} if source.reads_words else {}
        features.append({"table": table.name, **confirmed, **writing.feature_keys(source)})
    copies, data = used_cells(config), writing.data_keys(config.data)
    files = dict(copies.values())
    if config.data.dense:
        data["dense_widths"] = dict(zip(config.data.dense, widths, strict=True))
    if statistics := statistics_of(config):
        data["statistics"], files[_STATISTICS_FILE] = _STATISTICS_FILE, statistics.text().encode()
    document = {
        "version": VERSION,
        "data": data,
        "joins": writing.join_keys(config, {join: name for join, (name, _) in copies.items()}),
        **({"histories": writing.history_keys(config)} if histories_of(config) else {}),
        "tables": tables,
        "features": structure_of(config).unflatten(features),
    }
    return files | {CONFIG_FILE: tomli_w.dumps(document).encode()}
