"""Reads some rows of a local file's columns of numbers, in one native call for all of them."""

from collections.abc import Sequence

from pyarrow import types

from tpuinput._batch.tables import DecodedBatch
from tpuinput._sources import _decoders, checksums
from tpuinput._sources.ipc.messages import StoredBatch
from tpuinput._sources.ipc.slicing import StoredField
from tpuinput._sources.layouts import NUMBER_FORMATS
from tpuinput._storage.files import File


class NumberSlicer:
    """Threads may share it. A list of varying length comes back with 64-bit offsets."""

    def __init__(self, file: File, fields: "_decoders.SlicedFields") -> None:
        self._file, self._fields = file, fields
        self._checksums = checksums.stored_checksums(file)

    @staticmethod
    def of(
        file: File, names: Sequence[str], fields: Sequence[StoredField]
    ) -> "NumberSlicer | None":
        """Returns None unless the file is local, and each field has numbers or lists of them."""
        forms = []
        for name, field in zip(names, fields, strict=True):
            kind, lists = field.kind, ""
            if types.is_fixed_size_list(kind):
                kind, lists = kind.value_type, f"+w:{kind.list_size}"
            elif types.is_list(kind) or types.is_large_list(kind):
                kind, lists = kind.value_type, "+L"
            if kind.id not in NUMBER_FORMATS or field.views or field.bitmaps or "\0" in name:
                return None
            is_short = types.is_list(field.kind)
            forms.append((name, NUMBER_FORMATS[kind.id], lists, field.node, field.buffer, is_short))
        return None if file.is_remote else NumberSlicer(file, _decoders.SlicedFields(forms))

    def read(self, batch: StoredBatch, start: int, stop: int) -> DecodedBatch | None:
        """Gives None for nulls, or at any doubt. Call it within `File.reading`."""
        table, message = batch.table, batch.message
        if table.has(3):  # A codec.
            return None
        stored = table.integers(1, 2), table.integers(2, 2), batch.rows, message.body, message.end
        return self._fields.read(*(self._file.local_path, *self._checksums, *stored, start, stop))
