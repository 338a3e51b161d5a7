"""The file that says what a checkpoint holds, and which id each stored row belongs to."""

import dataclasses
import json
import zlib
from typing import Any, Self

import tensorstore as ts

from tpuinput._spec.errors import SpecError
from tpuinput._storage.documents import check_version
from tpuinput.jax._checkpoint.arrays import StoredArray, damaged, name_of, result_of

FORMAT_VERSION = 1
_NAME = "tpuinput.json"


@dataclasses.dataclass(frozen=True)
class StoredDense:
    array: StoredArray | None = None
    value: bool | int | float | str | None = None  # Where there is no array.
    key_impl: str | None = None  # Of PRNG keys, whose data is the array.


@dataclasses.dataclass(frozen=True)
class StoredTable:
    """One table's rows in one leaf, as runs of equal length. Padding is stored too."""

    name: str
    size: int
    dim: int
    path: str
    pattern: str
    variable: str
    stacked: bool
    rotation: int
    run_length: int
    array: StoredArray

    def ids_of(self, run: int) -> range:
        if not self.stacked:
            return range(run * self.run_length, (run + 1) * self.run_length)
        runs = self.array.shape[0]
        return range((run - self.rotation) % runs, runs * self.run_length, runs)


@dataclasses.dataclass(frozen=True)
class CheckpointManifest:
    dense: dict[str, StoredDense]  # By path.
    tables: list[StoredTable]

    def write(self, store: ts.KvStore) -> None:
        document = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        result_of(store.write(_NAME, json.dumps(with_checksum(document))), store, is_read=False)

    @classmethod
    def read(cls, store: ts.KvStore) -> Self:
        found = result_of(store.read(_NAME), store)
        is_orbax = (
            found.state != "value" and result_of(store.read("_METADATA"), store).state == "value"
        )
        try:
            if found.state != "value" and not is_orbax:
                raise ValueError(f"it has no {_NAME}, which tpuinput.jax.Save writes.")
            document = {} if is_orbax else verified(json.loads(found.value))
        except ValueError as error:
            raise damaged(store, error) from None
        if is_orbax:
            raise SpecError(
                f'"{name_of(store)}" is a plain Orbax checkpoint, which does not say which id '
                "each row belongs to. Restore it as before, with the plan and the slice that wrote "
                "it, and save it again with tpuinput.jax.Save. The manual's page on JAX "
                "checkpoints shows how to do so with no TPU."
            )
        check_version("checkpoint", document["format_version"], FORMAT_VERSION)

        def fields(entry: dict[str, Any]) -> dict[str, Any]:
            return entry | {"array": entry["array"] and StoredArray(**entry["array"])}

        dense = {path: StoredDense(**fields(entry)) for path, entry in document["dense"].items()}
        return cls(dense, [StoredTable(**fields(entry)) for entry in document["tables"]])


def with_checksum(document: dict[str, Any]) -> dict[str, Any]:
    return document | {"crc32": zlib.crc32(json.dumps(document).encode())}


def verified(document: Any) -> dict[str, Any]:
    """Returns a JSON document that `with_checksum` gave, or raises `ValueError`."""
    fields = dict(document) if isinstance(document, dict) else {}
    if fields.pop("crc32", None) != with_checksum(fields)["crc32"]:
        raise ValueError("its description does not match its checksum.")
    return fields
