"""Tells a file's format, and gives its reader."""

from tpuinput._config.model import Config
from tpuinput._sources import foreign
from tpuinput._sources.arrow import ArrowSource, is_arrow
from tpuinput._sources.batched import BatchedSource
from tpuinput._sources.blocks import Source
from tpuinput._sources.memory import HeldTable, TableSource
from tpuinput._sources.npz import NpzSource
from tpuinput._sources.text.delimited import TextSource
from tpuinput._sources.text.opening import Text
from tpuinput._sources.tfrecord import TfrecordSource, is_tfrecord
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File, compression_of, zlib_head


def open_source(file: File, config: Config) -> Source:
    """Returns the reader of a file. Its first bytes tell the format, whatever its name."""
    if isinstance(file, HeldTable):
        return TableSource(file, config)
    head, name = file.sample(16), file.path.lower()
    records = BatchedSource if config.data.batched_records else TfrecordSource
    compression = None if is_tfrecord(head) else compression_of(head)
    if compression:
        head = next(file.pieces(compression, 16), b"")
    elif (inner := zlib_head(file, head)) is not None and (not inner or is_tfrecord(inner)):
        return records(file, config, "gzip")
    elif name.endswith((".gz", ".zst", ".bz2")) and len(head) < 16:
        raise file.damaged(f"it has only {len(head)} bytes")
    if is_tfrecord(head) or name.endswith((".tfrecord", ".tfrecords")):
        return records(file, config, compression)
    is_parquet = head.startswith(b"PAR1\x15") or name.endswith(".parquet")
    if is_parquet or (head.startswith(b"PAR1") and file.sample(4, file.size - 4) == b"PAR1"):
        _refuse_compression(file, "Parquet", compression)
        from tpuinput._sources.parquet import ParquetSource  # Slow to import.

        return ParquetSource(file, config)
    if is_arrow(head) or (name.endswith((".arrow", ".feather")) and len(head) < 8):
        _refuse_compression(file, "an Arrow file", compression)
        return ArrowSource(file, config, head)
    if head.startswith(b"PK\x03\x04"):
        _refuse_compression(file, "a zip archive", compression)
        if b".npy" not in file.sample(1024):  # The first member's name.
            way_out = "Unpack it, or save it as CSV."
            raise BatchError(f"{file.name} is a zip archive or a workbook. {way_out}")
        return NpzSource(file, config)
    foreign.refuse_binary(file, compression)
    text = Text(file, config, compression)
    foreign.refuse_text(file, head := next(text.pieces(size=foreign.HEAD_BYTES), b""), config)
    is_named = name.removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    if (is_named and head.strip()) or foreign.is_json_lines(head, config):
        from tpuinput._sources.text.json_lines import JsonSource  # Slow to import.

        return JsonSource(text)
    return TextSource(text)


def _refuse_compression(file: File, kind: str, compression: str | None) -> None:
    if compression:
        raise BatchError(f"{file.name} is {kind} inside {compression}. Decompress it.")
