"""Tells a file's format, and gives its reader."""

from tpuinput._config.model import Config
from tpuinput._sources import foreign
from tpuinput._sources.arrow import ArrowSource, is_arrow
from tpuinput._sources.batched import BatchedSource
from tpuinput._sources.blocks import Source
from tpuinput._sources.npz import NpzSource
from tpuinput._sources.text.delimited import TextSource
from tpuinput._sources.text.opening import utf8_pieces
from tpuinput._sources.tfrecord import TfrecordSource, is_tfrecord
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File, compression_of, zlib_head


def open_source(file: File, config: Config) -> Source:
    """Returns the reader of a file. Its first bytes tell the format, whatever its name."""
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
    if head.startswith(b"PAR1\x15") or name.endswith(".parquet") or _is_empty_parquet(file, head):
        _refuse_compression(file, "Parquet", compression)
        from tpuinput._sources.parquet import ParquetSource  # Slow to import.

        return ParquetSource(file, config)
    if is_arrow(head) or (name.endswith((".arrow", ".feather")) and len(head) < 8):
        _refuse_compression(file, "an Arrow file", compression)
        return ArrowSource(file, config, head)
    if head.startswith(b"PK\x03\x04"):
        _refuse_compression(file, "a zip archive", compression)
        if b".npy" not in file.sample(1024):  # The first member's name.
            raise BatchError(
                f"{file.name} is a zip archive or a workbook. Unpack it, or save it as CSV."
            )
        return NpzSource(file, config)
    foreign.refuse_binary(file, compression)
    text = next(utf8_pieces(file, config, compression, foreign.HEAD_BYTES), b"")
    foreign.refuse_text(file, text, config)
    if (
        name.removesuffix(".gz").endswith((".jsonl", ".ndjson")) and text.strip()
    ) or foreign.is_json_lines(text, config):
        from tpuinput._sources.text.json_lines import JsonSource  # Slow to import.

        return JsonSource(file, config, compression)
    return TextSource(file, config, compression)


def _refuse_compression(file: File, kind: str, compression: str | None) -> None:
    if compression:
        raise BatchError(f"{file.name} is {kind} inside {compression}. Decompress it.")


def _is_empty_parquet(file: File, head: bytes) -> bool:
    return head.startswith(b"PAR1") and _ends_with(file, b"PAR1")


def _ends_with(file: File, magic: bytes) -> bool:
    return file.sample(len(magic), file.size - len(magic)) == magic
