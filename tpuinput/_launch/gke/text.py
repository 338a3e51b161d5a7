"""Writes manifests as YAML, in which every string stays a string."""

import re
from collections.abc import Sequence
from typing import Any

import yaml

from tpuinput import SpecError

# kubectl takes more for a number or a truth value than PyYAML does, such as 1e3, 0o7 and y.
_PLAIN = re.compile(r"(--|/)?[A-Za-z][\w./=-]+", re.ASCII)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _string(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    if re.search(r"[\ud800-\udfff]", text):
        raise SpecError(f"Kubernetes takes only UTF-8, which {text!a} is not. Rename it.")
    # PyYAML falls back on quotes where the style cannot hold the text.
    style = None if _PLAIN.fullmatch(text) else "|" if text.endswith("\n") and text.strip() else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _string)


def as_yaml(manifests: Sequence[Any]) -> str:
    """Returns ASCII, with no line folded."""
    return yaml.dump_all(manifests, Dumper=_Dumper, sort_keys=False, width=2**30)
