"""A path or a URI: how it is spelled, joined and shown, and which file system has it."""

import os
import posixpath
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Self
from urllib.parse import quote

from tpuinput._spec.errors import SpecError
from tpuinput._storage import retries

if TYPE_CHECKING:
    from pyarrow import fs

PathLike = str | os.PathLike[str]
BUCKET_SCHEMES = ("gs", "gcs", "s3")
# pathlib makes "gs:/" of "gs://". A secret of S3 may have slashes in it, and no bucket's name has a
# colon. A "?" starts Arrow's options if a "=" follows, and is otherwise part of the name.
_URI = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.-]+(?=://)|gcs|gs|s3)://?"
    r"(?P<user>[^/]*@|(?:(?<=s3:/)|(?<=s3://))[^/:]*:[^@]*@)?(?P<rest>.*?)(?P<options>\?\w+=.*)?",
    re.DOTALL,
)


@dataclass(frozen=True)
class Place:
    """Where a file or a folder is, or will be. As text it shows no credentials or options."""

    scheme: str  # Empty for this machine's disks.
    rest: str  # A local path as it was given, or "bucket/name". Nothing in it is escaped.
    user: str = field(default="", repr=False)  # With its "@".
    options: str = field(default="", repr=False)  # With their "?".

    @classmethod
    def of(cls, name: "PathLike | Place") -> "Place":
        if isinstance(name, Place):
            return name
        if "\0" in (text := os.fsdecode(name)):
            raise SpecError("A path or a URI cannot hold a null character.")
        if not (uri := _URI.fullmatch(text)):
            return cls("", text)
        if (scheme := uri["scheme"].lower()) == "file":
            return cls("", "/" + text.removeprefix(f"{uri['scheme']}://").partition("/")[2])
        return cls(scheme, uri["rest"].rstrip("/"), uri["user"] or "", uri["options"] or "")

    def __str__(self) -> str:
        return self.rest if self.is_local else f"{self.scheme}://{self.rest}"

    def __truediv__(self, name: str) -> Self:
        return replace(self, rest=posixpath.join(self.rest, name))

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def full(self) -> str:
        """The text that names this place from any folder, with any credentials."""
        if self.is_local:
            return self.path
        return f"{self.scheme}://{self.user}{self.rest}{self.options}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.rest)

    @property
    def parent(self) -> Self:
        return replace(self, rest=posixpath.dirname(self.path if self.is_local else self.rest))

    @property
    def real(self) -> str:
        """The same for any two names of one place."""
        if self.is_local:
            return os.path.realpath(self.path)
        return f"{self.scheme.replace('gcs', 'gs')}://{self.rest}"

    def resolve(self, name: str) -> "Place":
        """Returns the place that a name means in this folder. It may be a URI, or absolute."""
        other = Place.of(name)
        if not other.is_local or os.path.isabs(os.path.expanduser(other.rest)):
            return other
        return replace(self, rest=posixpath.normpath((self / name).rest))

    @property
    def system(self) -> "fs.FileSystem":
        return self._opened()[0]

    @property
    def path(self) -> str:
        """As its file system knows it."""
        if self.is_local:
            return os.path.abspath(os.path.expanduser(self.rest))
        return f"{self._opened()[1]}/{self.rest.partition('/')[2]}".rstrip("/") or "/"

    def check_spelling(self) -> None:
        """Refuses a bucket's URI that can name nothing. It makes no request."""
        if self.scheme in BUCKET_SCHEMES and not self.rest.partition("/")[0]:
            raise SpecError(f"{self} names no bucket. Write {self.scheme}://BUCKET/NAME.")
        if self.scheme in BUCKET_SCHEMES and "//" in self.rest:
            single = replace(self, rest=re.sub("/+", "/", self.rest))
            raise SpecError(f"{self} has a doubled slash. Write {single}.")

    def _opened(self) -> "tuple[fs.FileSystem, str]":
        if self.is_local:
            return _system_at("file:///")
        self.check_spelling()
        authority, options = self.rest.partition("/")[0], self.options
        if self.scheme in ("gs", "gcs") and "retry_limit_seconds=" not in options:
            options += f"{'&' if options else '?'}retry_limit_seconds={retries.CLIENT_SECONDS}"
        user = self.user and f"{quote(self.user[:-1], safe='%:')}@"
        uri = f"{self.scheme}://{user}{authority}/{options}"
        try:
            return _system_at(uri)
        except (OSError, ValueError, NotImplementedError) as error:
            cause = retries.cause_of(error).replace(uri, str(self))
            for secret in filter(None, (self.user[:-1].partition(":")[2], options[1:])):
                cause = cause.replace(secret, "...")
            raise SpecError(f"{self} cannot be opened: {cause}.") from None


@lru_cache(64)  # A client keeps its connections and its token.
def _system_at(uri: str) -> "tuple[fs.FileSystem, str]":
    from pyarrow import fs  # Slow to import, and a local config needs none of it.

    system, root = fs.FileSystem.from_uri(uri)
    return system, root.rstrip("/")


def shown(name: PathLike) -> str:
    """Returns a path as it is, and a URI without its credentials and options."""
    return str(Place.of(name))
