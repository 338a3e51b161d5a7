"""The flags of --jobset, in the forms that Kubernetes takes. `_cli/launch.py` describes each."""

import dataclasses
import re
from collections.abc import Iterable

from tpuinput._console import UsageError

_WORD = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_DOMAIN = rf"(?=[^/]{{1,253}}(/|$)){_WORD}(\.{_WORD})*"
_VALUE = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_LOWER = "lower-case letters, digits and -, and start and end with a letter or a digit"
_SHORT = "at most 63 letters, digits and _ . -"
_OBJECT = _DOMAIN, f"may hold only {_LOWER}"
_LABEL = rf"({_DOMAIN}/)?{_VALUE}=({_VALUE})?", f"must be KEY=VALUE, each of {_SHORT}"
_FORMS = {
    "image": (
        r"\w[\w.:/-]*(@sha\d+:[0-9a-f]+)?",
        "must be an image's name, as in REGISTRY/NAME:TAG, with no user name or password",
    ),
    "name": (rf"(?=[a-z]){_WORD}", "must start with a letter, and hold only a-z, 0-9 and inner -"),
    "namespace": (_WORD, f"may hold at most 63 {_LOWER}"),
    "service_account": (_DOMAIN, "must name a Kubernetes service account, which has no @"),
    "secret": _OBJECT,
    "reservation": (_VALUE, f"must be a reservation's name, of {_SHORT}"),
    "label": _LABEL,
    "node_selector": _LABEL,
    "volume": (rf"{_DOMAIN}:/[^:]+", "must be CLAIM:/FOLDER, as in data:/mnt/data"),
}


@dataclasses.dataclass(frozen=True)
class JobSetOptions:
    image: str
    name: str | None
    namespace: str | None
    service_account: str | None
    secret: list[str]
    spot: bool
    reservation: str | None
    topology: str | None
    node_selector: list[str]
    label: list[str]
    volume: list[str]
    max_restarts: int
    env: list[str]
    skip_rehearsal: bool
    start_timeout: int
    stop_timeout: int

    def __post_init__(self) -> None:
        if not self.image:
            raise UsageError("--jobset needs --image=IMAGE, built from tpuinput's Dockerfile.")
        if self.spot and self.reservation:
            raise UsageError("Give --spot or --reservation, not both.")
        for name, (pattern, must) in _FORMS.items():
            given = getattr(self, name)
            for value in [given] if isinstance(given, str) else given or []:
                if not re.fullmatch(pattern, value, re.ASCII):
                    raise UsageError(f"--{name} {must}.")


def pairs(texts: Iterable[str]) -> dict[str, str]:
    """Splits each KEY=VALUE."""
    return dict(text.split("=", 1) for text in texts)
