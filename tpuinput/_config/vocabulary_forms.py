"""Vocabularies as other tools write them, in which every value would be unknown, or shifted."""

import re

from tpuinput._spec.errors import SpecError
from tpuinput._storage.encodings import encoding_of

_HEAD_BYTES = 2**16
_REWRITE = "Write one value a line, and nothing else."
_BINARY = {b"PAR1\x15": "Parquet", b"ARROW1\0": "Feather", b"\x93NUMPY": "NumPy"}
_BINARY |= {b"\x1f\x8b": "gzip", b"\x80\x04\x95": "pickle", b"\x80\x05\x95": "pickle"}
# Each has a group of numbers, which never rise if they are counts; and the lines that it takes
# to tell them from names such as iOS 17.
_WITH_COUNTS = {r"(\d+)[ \t,].+": 3, r".+[\t,](\d+)": 3, r".+ (\d+)": 12}
_WHOLE_FILES = {
    r'\s*\[\s*("|-?\d+\s*,)[^]]*\]?\s*|\s*\[\s*"(?s:.*)",\s*"[^\n]*\s*\]\s*': "a JSON list",
    r'\s*\{\s*"[^"\n]*"\s*:[^}]*\}*\s*': "a JSON map",
    r'([^,"\n]*\n)*".*,.*"\n(([^,"\n]*|".*")\n)*': "a CSV column, with quotes around some values",
    r"(b'.*'\n)+": "Python's bytes",
    r"(.*\n)?0[,\t].+\n1[,\t].+\n2[,\t].+\n(\d+[,\t].+\n)*": "a table with an index",
}


def refuse_binary(path: str, stored: bytes) -> None:
    head = stored[:_HEAD_BYTES]
    kind = next((f"a {name} file" for start, name in _BINARY.items() if head.startswith(start)), "")
    if kind or (b"\0" in head and not encoding_of(head).startswith(("utf-16", "utf-32"))):
        raise SpecError(f"{path} is {kind or 'a binary file'}: it starts {head[:20]!r}. {_REWRITE}")


def refuse_other_forms(path: str, text: bytes) -> None:
    """Refuses what the first lines show. `profile` finds the forms that only the data can."""
    head = text[:_HEAD_BYTES].decode(errors="ignore")
    is_cut = len(text) > _HEAD_BYTES and "\n" in head
    lines = head.rstrip("\n").split("\n")[: -1 if is_cut else None]
    head = "\n".join(lines) + "\n"
    form = next((name for whole, name in _WHOLE_FILES.items() if re.fullmatch(whole, head)), "")
    for pattern in (one for one, least in _WITH_COUNTS.items() if len(lines) >= least):
        found = [re.fullmatch(pattern, line) for line in lines]
        counts = [int(one[1][:30]) for one in found if one]
        values = {one[0].replace(one[1], "", 1) for one in found if one}
        if len(values) == len(lines) and counts == sorted(counts, reverse=True) != counts[::-1]:
            form = form or "values with their counts"
    way_out = _REWRITE
    # Keras writes its token for unknown values first, and no last line end, which we always write.
    tokens = lines.count(lines[0]) * (lines[0] in ("[UNK]", "-1"))
    if tokens > 1 or (tokens and not text.endswith(b"\n")):
        form, way_out = "the asset of a Keras lookup layer", remove_tokens(lines[0], tokens)
    if form:
        raise SpecError(
            f"{path} seems to hold {form}: line 1 is {lines[0][:60]!r}. {way_out} If each line "
            "really is one value, set verbatim = true for the table."
        )


def remove_tokens(token: str, count: int) -> str:
    lines = f"the {token} line" if count == 1 else f"all {count} {token} lines"
    return f"To get that layer's ids, remove {lines} and set oov_buckets = {count}."
