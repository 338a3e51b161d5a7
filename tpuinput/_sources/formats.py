"""Tells a file's format, and gives its reader."""

import codecs
import json
import re

from tpuinput._config.histories.views import as_stored
from tpuinput._config.model import Config
from tpuinput._sources.arrow import ArrowSource, is_arrow
from tpuinput._sources.blocks import Source
from tpuinput._sources.checksums import verify_reads
from tpuinput._sources.memory import HeldTable, TableSource
from tpuinput._sources.names import lacking
from tpuinput._sources.npz import NpzSource
from tpuinput._sources.text.delimited import TextSource
from tpuinput._sources.text.opening import Text
from tpuinput._sources.tfrecord import BatchedSource, TfrecordSource, is_tfrecord
from tpuinput._spec.errors import BatchError
from tpuinput._storage.files import File, compression_of, zlib_head

_HEAD_BYTES = 4096
_TO_PARQUET = "Save it as Parquet, CSV or TFRecord."
_DECOMPRESS = "Decompress it, or compress it with gzip or zstd."
# Formats that tpuinput does not read. Each is named, so that none is mistaken for delimited text.
_BY_START = {
    rb"\x93NUMPY": ("one array in NumPy's .npy format", "Save each column by name with np.savez."),
    rb"ORC[\0-\x1f]": ("ORC", "Read it with pyarrow.orc.read_table, and save it as Parquet."),
    rb"\x89HDF": ("HDF5", _TO_PARQUET),
    rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f": ("ArrayRecord or Riegeli", "Write it as TFRecord."),
    rb"Obj\x01": ("Avro", _TO_PARQUET),
    rb"SEQ[\x04-\x06]": ("a Hadoop SequenceFile", _TO_PARQUET),
    rb"\x80[\x02-\x05][\x95\x63\x7d\x5d\x28]": ("a pickle, which is never loaded", _TO_PARQUET),
    rb"SQLite format 3\0|.{8}DUCK[\0-\xff]\0": ("a database", _TO_PARQUET),
    rb"MATLAB \d": ("a MATLAB file", _TO_PARQUET),
    rb"\xd0\xcf\x11\xe0": ("a workbook", _TO_PARQUET),
    rb"\xfd7zXZ": ("xz-compressed", _DECOMPRESS),
    rb"\x04\x22\x4d\x18": ("LZ4-compressed", _DECOMPRESS),
    rb"\xff\x06\0\0sNaPpY|\x82SNAPPY": ("Snappy-compressed", _DECOMPRESS),
    rb".{257}ustar[ \0]": ("a tar archive, such as WebDataset's", "Unpack it."),
    rb"7z\xbc\xaf|Rar!\x1a": ("an archive", "Unpack it."),
    rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a": ("a document or a picture", "Move it elsewhere."),
}
_BY_END = {b"FEA1": "Feather of version 1", b"LANC": "Lance"}
_BY_TEXT = {
    rb"version https://git-lfs": ("a Git LFS pointer", "Fetch the data with `git lfs pull`."),
    rb"\s*<(?:\?xml |!(?i:doctype) |html[ >])": ("XML or a web page", _TO_PARQUET),
    rb'\s*(?:\[\s*\{\s*"|\{[ \t]*[\r\n]\s*")': (
        "one JSON document, and not JSON Lines",
        "Write one object on each line, as pandas' to_json(lines=True) does.",
    ),
    rb"\{u?'[^'\n]*': [^\n]*\}\r?\n": (
        "Python dicts, which are not JSON",
        "Read each line with ast.literal_eval, and write it with json.dumps.",
    ),
}
_PAIR = rb" \w+:(?:\d+:)?[+-]?[\d.]+(?:[eE][+-]?\d+)?"
_LIBSVM = re.compile(rb"(?:[A-Za-z]\w*:)?[+-]?[\d.]+(?:%b)+ *" % _PAIR)
_VOWPAL = re.compile(rb"[+-]?[\d.]+ (?:[\d.]+ )?(?:'\S+ ?)?\|[A-Za-z]\w* \S.*")


def open_source(file: File, config: Config) -> Source:
    """Returns the reader of a file. Its first bytes tell the format, whatever its name."""
    config = as_stored(config)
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
        from tpuinput._sources.parquet.source import ParquetSource  # Slow to import.

        verify_reads(file)
        return ParquetSource(file, config)
    if name.endswith(".arrow") and not is_arrow(head):
        verify_reads(file)
        file.sample(1)  # A shard whose first bytes are damaged is refused as that.
    if is_arrow(head) or (name.endswith((".arrow", ".feather")) and len(head) < 8):
        _refuse_compression(file, "an Arrow file", compression)
        verify_reads(file)
        return ArrowSource(file, config, head)
    if head.startswith(b"PK\x03\x04"):
        _refuse_compression(file, "a zip archive", compression)
        if b".npy" not in file.sample(1024):  # The first member's name.
            way_out = "Unpack it, or save it as CSV."
            raise BatchError(f"{file.name} is a zip archive or a workbook. {way_out}")
        return NpzSource(file, config)
    _refuse_binary(file, compression)
    text = Text(file, config, compression)
    _refuse_text(file, head := next(text.pieces(size=_HEAD_BYTES), b""), config)
    is_named = name.removesuffix(".gz").endswith((".jsonl", ".ndjson"))
    if (
        (is_named and head.strip())
        or _is_json_lines(head, config)
        or _goes_on_as_json(file, head, config)
    ):
        from tpuinput._sources.text.json_lines import JsonSource  # Slow to import.

        return JsonSource(text)
    return TextSource(text)


def _refuse_compression(file: File, kind: str, compression: str | None) -> None:
    if compression:
        raise BatchError(f"{file.name} is {kind} inside {compression}. Decompress it.")


def _refuse_binary(file: File, compression: str | None) -> None:
    head = next(file.pieces(compression, _HEAD_BYTES), b"")
    for start, (kind, way_out) in _BY_START.items():
        if re.match(start, head, re.DOTALL):
            raise BatchError(f"{file.name} is {kind}. {file.if_stray or way_out}")
    is_binary = b"\0" in head or head.startswith(b"FEA1") or file.path.endswith(".lance")
    if is_binary and (kind := _BY_END.get(file.sample(4, max(file.size - 4, 0)), "")):
        raise BatchError(f"{file.name} is {kind}. {_TO_PARQUET}")


def _refuse_text(file: File, text: bytes, config: Config) -> None:
    text = text.removeprefix(codecs.BOM_UTF8)
    for start, (kind, way_out) in _BY_TEXT.items():
        if re.match(start, text, re.DOTALL):
            raise BatchError(f"{file.name} is {kind}. {file.if_stray or way_out}")
    lines = text.splitlines()[: -1 if len(text) >= _HEAD_BYTES - 3 else None] or [text[:-20]]
    for pattern, kind in ((_LIBSVM, "libsvm, libffm or slot:value"), (_VOWPAL, "Vowpal Wabbit")):
        if not config.data.delimiter and all(map(pattern.fullmatch, lines)):
            raise BatchError(
                f"{file.name} is in the {kind} format, with ids and weights as field:id or "
                "id:weight. Write the label, the ids and any weights as columns of their own. If "
                "its cells really are plain text, set delimiter under [data]."
            )


def _is_json_lines(text: bytes, config: Config) -> bool:
    lines = text.removeprefix(codecs.BOM_UTF8).splitlines()[config.data.skip_lines :]
    first = next(filter(bytes.strip, lines), b"")
    # A delimited row may start with a cell of JSON, but then it goes on after it.
    is_whole = first.rstrip().endswith(b"}") or len(first) > _HEAD_BYTES // 4
    return bool(re.match(rb'\s*\{\s*("[^"]*"\s*:|\}\s*$)', first)) and is_whole


def _goes_on_as_json(file: File, text: bytes, config: Config) -> bool:
    """Tells JSON Lines whose first row is bad, from one column of JSON cells under its header."""
    lines = list(filter(bytes.strip, text.splitlines()[config.data.skip_lines :]))
    if config.data.columns or len(lines) < 2:
        return False
    try:
        is_object = isinstance(json.loads(lines[1]), dict)
    except (ValueError, RecursionError):
        return False
    header = lines[0].decode().strip('\ufeff" ')
    return is_object and bool(lacking(file, config, [header]).difference(config.data.optional))
