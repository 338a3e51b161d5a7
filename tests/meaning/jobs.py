"""Random configs and cells, with the ids and numbers that a plain definition gives them.

A cell is None, a value, or a list of values. A value is a bool, an int, a float or text.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

import farmhash
import numpy as np
import tensorflow as tf
import tomli_w

SIZE = 1009
VOCABULARY = ["red", "1", "260", "é", " pad ded ", "2.5", "False", "[UNK]"]
WORDS = [
    *["red", " red", "red ", "\tred", "é", "pad ded", " pad ded ", "a b", "a|b", "it's", 'say "x"'],
    *["NA", " NA ", "-1", "pad", "True", "false", "TRUE", "007", "260", "2.5", "Web 2", "a\\b"],
    *["(1995)", "[UNK]", "[a]", "(no genres listed)", "[CLS] a [SEP]", "Up (2009)", "😀", "=1+1"],
]
DOUBTFUL_WORDS = ["260.0", "1e+05", "260.", "1.23457E+11", "3:0.5", "['a', 'b']", "[[1], [2]]"]
VALUES = {
    "text": WORDS,
    "int": [0, 1, 7, 260, -1, 2**40],
    "bool": [True, False],
    "float": [260.0, 7.0, 0.0, -1.0, 100000.0, 2.5],
    "numeral": ["7", " 260 ", "260.0", "+1", "007", "-1", "NA", "True"],
    "time": ["2024-02-29", "2024-02-29T23:30:00-01:00", "19691231T235959Z", "1709164800", "NA"],
    "seconds": [0, -1, 1709164800, -(2**35)],
}
BOUNDARIES = [0, 2.5, 260]
SIDE_TABLE = {
    "1": ("3|4", "2"),
    "7": ("", "0.5"),
    "260": ("5", ""),
    "007": ("6", "9"),
    "-1": ("8", "1"),
}
KINDS = {
    "word": ["text", "text", "int", "bool", "float"],
    "id": ["int", "bool", "float", "numeral"],
}


class Refused(Exception):
    pass


@dataclass
class Job:
    data: dict
    features: dict  # Each reads the column of its name.
    buckets: int
    kinds: dict  # By column: the kind of its values, and whether they come in lists.

    @classmethod
    def draw(cls, rng):
        def some(**options):
            chosen = {key: rng.choice(values) for key, values in options.items()}
            return {key: value for key, value in chosen.items() if value is not None}

        data = some(
            strip_spaces=[None, None, True, False],
            missing=[None, ["NA"], ["NA", "-1"]],
            hash_floats=[None, "as_integers", "as_integers", "as_written"],
            hash_booleans=[None, None, "as_written"],
        )
        words = {"separator": [None, "|", ";"], "padding": [None, "pad", "0"]}
        features = {
            "hashed": {"table": "plain", "parse": "hash"} | some(**words),
            "known": {"table": "words"} | some(**words),
            "number": {"table": "plain", "on_invalid": "mod"} | some(separator=[None, "|"]),
        }
        kinds = {"dense": (rng.choice(KINDS["id"]), False)}
        for name, feature in features.items():
            kind = rng.choice(KINDS["id" if name == "number" else "word"])
            if kind == "bool" and name != "number":  # Under as_written, text keeps its spelling.
                data.pop("hash_booleans", None)
            if kind == "float" and name != "number":  # Unasked, only stored floats are taken.
                data.setdefault("hash_floats", "as_integers")
            kinds[name] = kind, "separator" in feature and rng.random() < 0.6
        kinds["amount"] = rng.choice(KINDS["id"]), False
        kinds["when"] = rng.choice(["time", "seconds"]), False
        kinds["key"] = rng.choice(["int", "float", "numeral"]), False
        return cls(data, features, rng.choice([1, 3]), kinds)

    def write(self, folder):
        (folder / "words.txt").write_text("".join(f"{word}\n" for word in VOCABULARY))
        words = {"vocabulary": "words.txt", "oov_buckets": self.buckets, "dim": 1}
        fixed = {"dense": ["dense"], "label": "row", "split_by": list(self.kinds), "quoting": True}
        lines = (f"{key},{tags},{price}\n" for key, (tags, price) in SIDE_TABLE.items())
        (folder / "side.csv").write_text("".join(["id,tags,price\n", *lines]))
        derived = {
            "amount": {"boundaries": BOUNDARIES},
            "when": {"time_part": "day", "time_unit": "s"},
            "tags": {"column": "side.tags", "separator": "|"},
            "price": {"column": "side.price", "boundaries": BOUNDARIES},
            "crossed": {"cross": ["hashed", "amount", "tags"]},
        }
        config = {
            "global_batch_size": 16,
            "tpu": "v3-8",
            "data": self.data | fixed | {"backslash_escapes": False},
            "tables": {"plain": {"vocabulary_size": SIZE, "dim": 1}, "words": words},
            "joins": {"side": {"files": "side.csv", "key": {"key": "id"}}},
            "features": self.features | {k: x | {"table": "plain"} for k, x in derived.items()},
        }
        (folder / "job.toml").write_text(tomli_w.dumps(config))
        return folder / "job.toml"

    def row(self, rng, doubtful):
        def cell(name):
            kind, in_lists = self.kinds[name]
            values = VALUES[kind] + DOUBTFUL_WORDS * (doubtful and kind == "text" and not in_lists)
            values = values + ["x"] * (
                doubtful and kind in ("numeral", "time") and rng.random() < 0.3
            )
            if rng.random() < 0.15:
                return None
            return rng.choices(values, k=rng.randrange(4)) if in_lists else rng.choice(values)

        return {name: cell(name) for name in self.kinds}

    def meaning(self, row):
        """Returns each feature's clean ids and the dense value, or raises `Refused`."""
        found = {name: self._ids(name, row[name]) for name in self.features}
        key = self._key(row["key"])
        tags, price = SIDE_TABLE.get(key, ("", ""))
        found |= {"amount": self._buckets(row["amount"]), "price": self._buckets(price or None)}
        found |= {"when": self._days(row["when"]), "tags": list(map(int, re.findall(r"\d+", tags)))}
        each = (np.int64(found[name]) for name in ("hashed", "amount", "tags"))
        parts = [tf.SparseTensor(np.argwhere([ids >= 0]), ids, [1, len(ids)]) for ids in each]
        found["crossed"] = tf.sparse.cross_hashed(parts, SIZE).values.numpy().tolist()
        return found | {"dense": float(np.float32(sum(self._numbers(row["dense"], ""))))}

    def _key(self, cell):
        word = re.sub(r"\.0$", "", self._stripped("" if cell is None else str(cell)))
        word = self._as_number(word)
        return None if word in self.data.get("missing", []) else word

    def _buckets(self, cell):
        return [sum(one >= low for low in BOUNDARIES) for one in self._numbers(cell, "")]

    def _days(self, cell):
        missing = self.data.get("missing", [])
        if cell is None or cell in missing:
            return []
        if re.fullmatch(r"-?\d+", str(cell)):
            time = datetime.fromtimestamp(int(cell), UTC)
        else:
            try:
                time = datetime.fromisoformat(cell)
            except ValueError:
                raise Refused from None
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        return [] if f"{time.timestamp():.0f}" in missing else [time.day - 1]

    def _items(self, cell, separator):
        cells = cell if isinstance(cell, list) else [] if cell is None else [cell]
        texts = (str(one) for one in cells)
        return [item for text in texts for item in (text.split(separator) if separator else [text])]

    def _numbers(self, cell, separator):
        items = [item.strip() for item in self._items(cell, separator)]
        missing = self.data.get("missing", [])
        items = [{"True": "1", "False": "0"}.get(one, one) for one in items if one not in missing]
        if not all(re.fullmatch(r"[+-]?[\d.]+", item) for item in items):
            raise Refused
        return [float(one) for one in items if not (float(one) == -1 and "-1" in missing)]

    def _ids(self, name, cell):
        feature = self.features[name]
        separator = feature.get("separator", "")
        if name == "number":
            if any(one % 1 for one in self._numbers(cell, separator)):
                raise Refused
            return [int(one) % SIZE for one in self._numbers(cell, separator)]
        if cell == "['a', 'b']" and separator:
            cell = ["a", "b"]
        elif cell in ("['a', 'b']", "[[1], [2]]"):
            raise Refused
        spelled = [self._spelled(word, feature) for word in self._items(cell, separator)]
        return [self._id(name, *pair) for pair in spelled if pair[1]]

    def _spelled(self, word, feature):
        """Returns the word as a vocabulary may have it, and its plain spelling or None."""
        plain, floats = self._stripped(word), self.data.get("hash_floats")
        absent = [*self.data.get("missing", []), feature.get("padding")]
        is_whole = re.fullmatch(r"-?\d+\.0?|1e\+05|1.23457E\+11", plain)
        if plain == "3:0.5" or (is_whole and not floats):
            raise Refused
        if is_whole and floats == "as_integers":
            if plain == "1.23457E+11":
                raise Refused
            word = plain = str(int(float(plain)))
        plain = self._as_number(plain)
        return word, None if plain in absent else plain

    def _stripped(self, word):
        return word.strip() if self.data.get("strip_spaces", True) else word

    def _as_number(self, word):
        if "hash_booleans" in self.data:
            return word
        return {"true": "1", "false": "0"}.get(word.lower(), word)

    def _id(self, name, word, plain):
        if name == "hashed":
            return farmhash.fingerprint64(plain) % SIZE
        plain_lines = [self._as_number(self._stripped(line)) for line in VOCABULARY]
        for lines, wanted in ((VOCABULARY, word), (VOCABULARY, plain), (plain_lines, plain)):
            if wanted in lines:
                return self.buckets + lines.index(wanted)
        return farmhash.fingerprint64(plain) % self.buckets
