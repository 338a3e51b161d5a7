"""Words as ids, in standard TensorFlow ops. `_parse/spelling.py` is the definition."""

import shutil
import tempfile
import weakref
from pathlib import Path

import tensorflow as tf

from tpuinput._config.vocabulary import Vocabulary
from tpuinput._parse import split
from tpuinput._parse.spelling import Spelling
from tpuinput._parse.words import other_spellings
from tpuinput.tf._read.numerals import is_in, matches, replaced


def asset_folder(owner: tf.Module) -> Path:
    """Returns a new folder for a module's assets, which goes when the module does."""
    folder = Path(tempfile.mkdtemp(prefix="tpuinput-"))
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    return folder


class VocabularyLookup(tf.Module):  # type: ignore[misc]
    """A vocabulary's tables. Its file becomes an asset of what holds it."""

    def __init__(self, vocabulary: Vocabulary, spelling: Spelling) -> None:
        super().__init__(name="lines")
        folder = asset_folder(self)
        # TensorFlow knows no encodings, so it gets a plain copy.
        (path := folder / f"{vocabulary.digest}.txt").write_bytes(vocabulary.lines())
        whole, number = tf.lookup.TextFileIndex.WHOLE_LINE, tf.lookup.TextFileIndex.LINE_NUMBER
        words, lines, _ = other_spellings(vocabulary, spelling)
        with tf.init_scope():
            file = tf.lookup.TextFileInitializer(str(path), tf.string, whole, tf.int64, number)
            others = tf.lookup.KeyValueTensorInitializer(words, lines[:-1], tf.string, tf.int64)
            sources = [file, others] if words else [file]
            self.tables = [tf.lookup.StaticHashTable(one, -1) for one in sources]

    def __call__(self, exact: tf.Tensor, plain: tf.Tensor) -> tf.Tensor:
        lines = self.tables[0].lookup(exact)
        for table in self.tables:
            lines = tf.where(lines < 0, table.lookup(plain), lines)
        return lines


def spelled(spelling: Spelling, words: tf.Tensor, bare: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the exact and the plain spellings. `bare` is the words, stripped if they must be."""
    if spelling.data.hash_floats == "as_integers":
        is_float = matches(bare, spelling.whole_float)
        is_power = is_float & matches(bare, r".*\+.*")
        number = tf.cast(tf.strings.to_number(tf.where(is_power, bare, "0"), tf.float64), tf.int64)
        digits = tf.where(is_power, tf.strings.as_string(number), replaced(bare, "[.,].*", ""))
        digits = tf.where(digits == "-0", "0", digits)
        words, bare = tf.where(is_float, digits, words), tf.where(is_float, digits, bare)
    for digit in (b"0", b"1") if spelling.booleans else ():
        spellings = [word for word, value in spelling.booleans.items() if value == digit]
        bare = tf.where(is_in(bare, spellings), digit, bare)
    return words, bare


def keys_of_words(plain: tf.Tensor) -> tf.Tensor:
    """Returns the int64 that stands for each word in a holdout, as `_parse/split.py` does."""
    is_integer = matches(plain, split.INTEGER)
    numbers = tf.strings.to_number(tf.where(is_integer, plain, "0"), tf.int64)
    return tf.where(is_integer, numbers, tf.bitcast(tf.fingerprint(plain), tf.int64))
