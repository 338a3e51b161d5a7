"""Finds a vocabulary that does not fit the data at all, which only the data can show."""

import re
from collections.abc import Iterator, Sequence

from tpuinput._config.vocabulary import Vocabulary
from tpuinput._config.vocabulary_forms import remove_tokens
from tpuinput._storage.documents import exists

_SEARCHED_BYTES = 2**24
_FORMS = {
    r"\d+\s+{}|{}\s+\d+": "a count beside each value",
    r"{}\.0+": "integers saved as floats",
    r"b?['\"]{}['\"],?": "quotes around each value",
    r"{}": "another case",
}


def twin_lines(vocabulary: Vocabulary, words: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the words with a line that holds each among other text, if most have one."""
    text, found = vocabulary.lines()[:_SEARCHED_BYTES].decode(errors="ignore"), []
    for word in words:
        if at := re.search(rf"(?i)(?<![\w.-]){re.escape(word)}(?:\.0+)?(?![\w.-])", text):
            start = text.rfind("\n", 0, at.start()) + 1
            found.append((word, text[start : at.end() + 60].partition("\n")[0]))
    return found * (2 * len(found) >= len(words))


def all_unknown(table: str, vocabulary: Vocabulary, words: Sequence[str]) -> str:
    """Returns the error for a table in which no value is known. `words` are a few values."""
    start = f'table "{table}": no value in the data is in {vocabulary.name}'
    if twins := twin_lines(vocabulary, words):
        word, line = twins[0]
        patterns = {one.replace("{}", re.escape(word)): form for one, form in _FORMS.items()}
        forms = (form for one, form in patterns.items() if re.fullmatch(one, line, re.I))
        return (
            f"{start}. It has the line {line[:80]!r} where a cell has {word[:60]!r}, so it seems "
            f"to hold {next(forms, 'another form')}. Write one value a line, as the cells have it."
        )
    line = vocabulary.lines()[:80].partition(b"\n")[0].decode(errors="replace")
    cell = f", and a cell has {words[0][:60]!r}" if words else ""
    return (
        f"{start}. {f'Line 1 is {line!r}' if line else 'It is empty'}{cell}. Check that the file "
        "and the column belong together. To write it again, which changes the ids, run `tpuinput "
        "vocabulary --overwrite`; if the values are just new, add them to the file."
    )


def unused_first_token(table: str, vocabulary: Vocabulary) -> Iterator[str]:
    """Yields an error if line 1, which no row uses, is Keras's token for unknown values."""
    may_have = vocabulary.oov_buckets and not vocabulary.verbatim
    if may_have and exists(vocabulary.path) and vocabulary.lines().startswith(b"[UNK]\n"):
        yield (
            f'table "{table}": line 1 of {vocabulary.name} is "[UNK]", which no cell has, so it '
            f"seems to be from a Keras lookup layer. {remove_tokens('[UNK]', 1)} If it is a value, "
            "set verbatim = true for the table."
        )
