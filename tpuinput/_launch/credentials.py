"""Keeps credentials out of what a command prints."""

import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

from tpuinput import SpecError
from tpuinput._storage.places import Place

_URI = re.compile(r"""\b[a-z][a-z0-9]+:/[^\s"']*""", re.IGNORECASE)
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d"
    r"|(token|(access|api|account|private)_?key|(^|[_-])(pass|sig(nature)?))($|[_-])",
    re.IGNORECASE,
)
_USE_SECRET = (
    "Anyone who can read the JobSet would see it. Give the pods rights with --service_account, or "
    "put the variables in a Kubernetes Secret and name it with --secret."
)


def _has_credential(uri: str) -> bool:
    place = Place.of(uri)
    names = [name for name, _ in parse_qsl(place.options[1:])]
    return ":" in place.user or any(map(_SECRET_NAME.search, names))


def hidden(text: str) -> str:
    """Returns the text, less the user part and options of each URI that has a credential."""
    return _URI.sub(lambda uri: str(Place.of(uri[0])) if _has_credential(uri[0]) else uri[0], text)


def refuse_in_uris(what: str, texts: Iterable[str]) -> None:
    """Refuses a URI that has a password, or an option such as a token."""
    for text in texts:
        for uri in filter(_has_credential, _URI.findall(text)):
            raise SpecError(f"{what} has a credential in the URI of {hidden(uri)}. {_USE_SECRET}")


def refuse_in_variables(names: Iterable[str]) -> None:
    for name in filter(_SECRET_NAME.search, names):
        raise SpecError(f"--env={name} looks like a credential. {_USE_SECRET}")
