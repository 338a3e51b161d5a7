"""How a column's bad cells are refused or skipped, in TensorFlow ops."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import tensorflow as tf

from tpuinput._sources.unreadable import SKIP_ADVICE
from tpuinput._spec.rules import Parts
from tpuinput.tf._assertions import forbid, text
from tpuinput.tf._ids.graph_rules import Place
from tpuinput.tf._read.skipping import Skips


@dataclass(frozen=True, kw_only=True)
class CheckedColumn:
    """Its methods add to `checks`, and their results count only once those have passed."""

    name: str
    prefix: str = ""  # What a message puts before the name, such as "seen." for a history.
    row_place: Place
    checks: list[tf.Tensor]  # Of the whole batch.
    serving: bool = True  # Otherwise the rows are a file's, which a config may skip.
    skips: Skips | None = None  # With it, a bad row is noted there, and must fail no later op.
    key_places: tuple[Place, ...] = ()  # Each words a row's key in a join that gives the column.

    def place(self, row: tf.Tensor) -> Parts:
        keys = (part for place in self.key_places for part in place(row))
        return [*self.row_place(row), f', column "{self.prefix}{self.name}"', *keys, ": "]

    def refuse(
        self,
        bad: tf.Tensor,
        reason: str | Callable[[tf.Tensor], Parts],
        items: tf.RaggedTensor | None = None,
        *,
        skippable: bool = True,
        quoted: bool = True,
    ) -> None:
        """Fails at the first row that `bad` marks, or at the first such of ragged `items`."""

        def message(at: tf.Tensor) -> Parts:
            why = [reason] if isinstance(reason, str) else reason(at)
            if skippable and not self.serving and not self.skips:
                why = [*why, " ", SKIP_ADVICE]
            if items is None:
                return [*self.place(at), *why]
            row = tf.math.count_nonzero(items.row_splits <= at) - 1
            if not quoted:
                return [*self.place(row), *why]
            return [*self.place(row), *in_quotes(items.values[at]), ": ", *why]

        if self.skips and skippable:
            self.skips.add(bad, None if items is None else items.row_splits, message)
            return
        with self.after_checks():  # A fault comes before any that it causes.
            self.checks.append(forbid(bad, message))

    def after_checks(self) -> AbstractContextManager[None]:
        scope: AbstractContextManager[None] = tf.control_dependencies(self.checks[-1:])
        return scope


def together(columns: Sequence[CheckedColumn]) -> CheckedColumn:
    """Returns what refuses a feature's row in the name of all its columns."""
    places = dict.fromkeys(place for one in columns for place in one.key_places)
    name = f'", "{columns[0].prefix}'.join(one.name for one in columns)
    return replace(columns[0], name=name, key_places=(*places,))


def in_quotes(value: tf.Tensor) -> Parts:
    """Shows a value in a message, which must be UTF-8 whatever the value is."""
    return ['"', tf.strings.unicode_transcode(text([value]), "UTF-8", "UTF-8"), '"']
