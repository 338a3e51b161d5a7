"""A text cell's items, in standard TensorFlow ops. `_parse/cells/lists.cc` is the definition."""

import re
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from tpuinput.tf._read import numerals
from tpuinput.tf._read.numerals import Function, is_in, matches, replaced, selected, shared

NULL = b"\xfe" * 9  # Stands for a null in a list. No separator can part it.
_CUT = b"\xff"  # UTF-8 never has it.
_NAMES = (
    r"array|np\.array|tensor|Index|list|set|frozenset|deque|dict_keys|dict_values|WrappedArray|"
    "ArraySeq|ArrayBuffer|List"
)
_HEX = "[0-9a-fA-F]"
_CODE = rf"(?:[0-9a-cefA-CEF]{_HEX}|[dD][0-7]){_HEX}{{2}}"  # Any but a surrogate.
_ESCAPE = (
    rf"""\\(?:[\\'"/bfnrt]|x{_HEX}{{2}}|(?:u|U0000){_CODE}|U00(?:0[1-9a-fA-F]|10){_HEX}{{4}}"""
    rf"|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
)
_IN_DOUBLES = rf'"(?:[^"\\]|{_ESCAPE})*"'
_QUOTED = rf"[bu]?(?:'(?:[^'\\]|{_ESCAPE})*'|{_IN_DOUBLES})"
_NULLS = "None|null|NULL|<NA>"
_TYPED = rf"{_QUOTED}|[+.-]*\d[\d+.eE-]*|[Tt]rue|[Ff]alse|nan|NaN|\.\.\.|{_NULLS}"
_TOKEN = rf"(?:np\.[a-z0-9_]*\((?:{_TYPED})\)|{_TYPED})"
_GAP, _SPACE = r"[\t-\r ,]", r"[\t-\r ]"
_ANY_TOKEN = rf"(?:np\.[a-z0-9_]*\(({_QUOTED}|[^\t-\r ,)]+)\)|({_QUOTED}|[^\t-\r ,]+))(?:{_GAP}+|$)"
_POSTGRES_ITEM = rf'{_SPACE}*(?:{_IN_DOUBLES}{_SPACE}*|[^",\t-\r ][^,]*|)'
_BYTES = np.array([bytes([n]) for n in range(256)], object)
_LETTERS = np.arange(256)
_LETTERS[list(b"bfnrt")] = list(b"\b\f\n\r\t")
shared_apart: Callable[[Function], Function] = tf.function(
    autograph=False, reduce_retracing=True, experimental_attributes={"_noinline": True}
)


@shared
def items(
    cells: tf.Tensor,
    may_be_lists: tf.Tensor,
    separator: str,
    missing: Sequence[str],
    of_words: bool,
) -> tuple[tf.RaggedTensor, tf.Tensor]:
    """Returns each cell's items, empty ones too; and which cells are lists that cannot be read."""
    text, size = tf.strings.strip(cells), tf.size(cells, tf.int64)
    is_missing = is_in(text, [word.encode().strip() for word in missing])
    at = tf.where(may_be_lists & ~is_missing & matches(text, r"\C*[\])}]"))[:, 0]

    def with_lists() -> tuple[tf.Tensor, ...]:
        found, *flags = _lists(tf.gather(text, at), separator, of_words)
        flags = [tf.scatter_nd(at[:, None], tf.cast(one, tf.int32), [size]) > 0 for one in flags]
        return found.values, tf.gather(at, found.value_rowids()), *flags

    none = cells[:0], at, *[tf.zeros_like(is_missing)] * 2
    values, rows, is_list, bad = tf.cond(tf.size(at) > 0, with_lists, lambda: none)
    whole = tf.RaggedTensor.from_row_splits(cells, tf.range(size + 1), validate=False)
    if of_words and not separator:  # Then every list is refused.
        return whole, bad
    listed = tf.RaggedTensor.from_value_rowids(values, rows, size, validate=False)
    found = tf.concat([listed, selected(whole, ~is_missing & ~is_list)], 1)
    if separator:
        found = found.with_values(tf.strings.split(found.values, separator)).merge_dims(1, 2)
    return tf.concat([found, selected(whole, is_missing)], 1) if missing else found, bad


# Inlined for each column, this rare branch would double the time of a model's first call.
@shared_apart
def _lists(
    stored: tf.Tensor, separator: str, of_words: bool
) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
    """Returns the items of the cells that are lists, which those are, and which are unreadable."""
    text = tf.strings.unicode_transcode(stored, "UTF-8", "UTF-8")  # Patterns need it valid.
    named, curly = matches(text, rf"({_NAMES})\(.*\)"), matches(text, r"\{.*\}")
    is_list = named | curly | (paren := matches(text, r"\(.*\)")) | matches(text, r"\[.*\]")
    body = tf.strings.strip(replaced(text, r"^[\w.]*.(.*).$", r"\1"))
    inner = tf.strings.strip(replaced(body, r"^(?:\[(.*)\][^\]]*|\{(.*)\}[^}]*)$", r"\1\2"))
    holds = partial(matches, body := tf.where(named, inner, body))
    comma, quoted = holds(".*,.*"), holds("[bu]?['\"].*")
    typed = holds(rf"{_GAP}*({_TOKEN}({_GAP}+{_TOKEN})*{_GAP}*)?") | (not of_words)
    tokens = replaced(replaced(body, f"^{_GAP}+", ""), _ANY_TOKEN, rb"\1\2" + _CUT)
    by_commas, bad = separator.strip() == ",", text != stored
    if of_words:
        is_one = holds(_TOKEN) & ~comma & (paren | (~holds(".*['\"].*") & (not separator)))
        nests = holds(r"([\[{]|Row\(|array\().*|\(.*\)")
        is_pair = named | quoted | ~matches(text, r"\[[^\[]*\].*\]|\{[^{]*\}.*\}")
        is_sure = nests | quoted | comma | named | by_commas
        is_bare = is_pair & (is_sure | (holds(f".*{re.escape(separator)}.*") & bool(separator)))
        is_tuple = comma & (nests | quoted | holds(r".*,\[.*"))
        is_list &= tf.where(typed, ~is_one, tf.where(paren, is_tuple, is_bare))
        postgres = holds(rf"{_POSTGRES_ITEM}(,{_POSTGRES_ITEM})*") & ~holds(".* -> .*")
        broken = nests | (quoted & ~(curly & holds('".*'))) | (curly & ~postgres)
        bad |= tf.where(typed, not separator, paren | (broken if by_commas else is_sure))
        bare = replaced(body, rf"({_POSTGRES_ITEM})(?:,|$)", rb"\1" + _CUT)
        bare = tf.where(curly, bare, replaced(body, ",", _CUT))
        tokens = tf.where(typed, tokens, bare if by_commas else body)
    else:  # To an accountant, (5) is minus five.
        is_list &= ~paren | comma | (body == "")
    found = tf.strings.split(tokens, _CUT)
    words, rows = tf.strings.strip(found.values), found.value_rowids()
    typed, curly, holds = tf.gather(typed, rows), tf.gather(curly, rows), partial(matches, words)
    bad |= tf.reduce_any(found.with_values((typed | by_commas) & (words == "...")), 1)
    is_null = tf.where(typed, holds(_NULLS), holds("null|NULL") & by_commas)
    is_quoted = tf.where(typed, holds(_QUOTED), curly & by_commas & holds(_IN_DOUBLES))
    words = tf.where(typed & of_words & holds("nan|NaN"), "", words)
    words = tf.where(is_quoted, _unquoted(tf.where(is_quoted, words, "")), words)
    found = found.with_values(tf.where(is_null, NULL, words))
    return selected(found, tf.gather(is_list, rows)), is_list, is_list & bad


def _unquoted(words: tf.Tensor) -> tf.Tensor:
    """Takes the quotes off, and undoes the escapes of Python and JSON."""
    inner = replaced(words, "^[bu]?.(.*).$", r"\1")
    pieces = tf.strings.split(replaced(inner, _ESCAPE, _CUT + rb"\0" + _CUT), _CUT)
    holds = partial(matches, text := pieces.values)
    letter = tf.io.decode_raw(text, tf.uint8, fixed_length=2)[:, 1]
    code = numerals.integers(replaced(text, r"\\[xuU]", ""), True, ".")[0]
    code = tf.where(holds(r"\\u.{10}"), 0x10000 + code // 2**16 % 1024 * 1024 + code % 1024, code)
    code = tf.where(holds(r"\\."), tf.gather(_LETTERS, tf.cast(letter, tf.int32)), code % 2**21)
    is_raw = tf.gather(matches(words, "b.*"), pieces.value_rowids()) & (letter == ord("x"))
    more = sum(tf.cast(~is_raw & (code >= least), tf.int64) for least in (0x80, 0x800, 0x10000))
    first = tf.gather(_BYTES, tf.gather(np.array([0, 0xC0, 0xE0, 0xF0]), more) + code // 64**more)
    rest = (tf.where(n < more, tf.gather(_BYTES, 128 + code // 64**n % 64), "") for n in (2, 1, 0))
    undone = tf.where(holds(r"\\.*"), tf.strings.join([first, *rest]), text)
    return tf.strings.reduce_join(pieces.with_values(undone), axis=1)
