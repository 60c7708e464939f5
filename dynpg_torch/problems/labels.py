"""Numbering the states and actions of a table, whatever the order of its rows."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray as Array

from dynpg_torch.problems.numerals import plain_number
from dynpg_torch.problems.sheet import Sheet, tidy


def whole_number(text: str, decimal: str) -> int | None:
    """The whole number that a name is, if any. A code with leading zeros is not one."""
    if text.isascii() and text.isdigit() and len(text) < 16:
        return int(text) if text[0] != "0" or text == "0" else None
    value = plain_number(text, decimal)
    return int(value) if value.is_integer() and abs(value) < 1e15 else None


def _natural(name: str) -> tuple[list[Any], str]:
    pieces = re.split(r"(\d{1,18})", name.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], name


class Labels:
    """The names of a model's states, or of its actions, and the index of each.

    Whole numbers that fill at least half of their range keep their values, as a `range`. Other
    names are sorted, with "s2" before "s10".

    Args:
        sheet: The table.
        roles: The columns where the names appear.
        decimal: The table's decimal mark.
        given: The user's own list, which sets the order.

    Attributes:
        names: In the model's order.
    """

    def __init__(
        self, sheet: Sheet, roles: Sequence[str], decimal: str, given: Sequence[Any] | None
    ) -> None:
        self.decimal = decimal
        listed = set().union(*(sheet.columns[role].texts for role in roles))
        texts = {text: tidy(text) for text in listed} if given is None else {}
        if given is not None:
            given = given.tolist() if isinstance(given, np.ndarray) else given
            texts = {str(name): tidy(str(name)) for name in given}
        numbers = {text: whole_number(name, decimal) for text, name in texts.items()}
        self.numbered = None not in numbers.values()
        keys: dict[str, Any] = numbers if self.numbered else texts  # type: ignore[assignment]
        self.names: Sequence[Any]
        if given is not None:
            self.names, order = given, [keys[str(name)] for name in given]
        else:
            self.names = order = sorted(set(keys.values()), key=None if self.numbered else _natural)
            if self.numbered and order[-1] - order[0] < 2 * len(order):
                self.names = range(order[0], order[-1] + 1)
        self._index = {key: i for i, key in enumerate(order if given is not None else self.names)}
        self._seen = {text: self._index[key] for text, key in keys.items()}

    def find(self, name: Any) -> int:
        """The index of a name, or -1."""
        text = str(name)
        if text in self._seen:
            return self._seen[text]
        text = tidy(text)
        return self._index.get(whole_number(text, self.decimal) if self.numbered else text, -1)

    def indices(self, sheet: Sheet, role: str) -> Array:
        """A column as indices [rows]."""
        column = sheet.columns[role]
        indices = np.array([self.find(text) for text in column.texts])[column.codes]
        if indices.min() < 0:
            raise sheet.error(role, indices < 0, "is not among the model's names")
        return indices

    def lookalikes(self) -> list[tuple[int, int]]:
        """Pairs of names that differ only in letter case, letter width or a final full stop."""
        first: dict[str, int] = {}
        pairs = []
        for i, name in enumerate(() if self.numbered else self.names):
            folded = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
            if first.setdefault(folded, i) != i:
                pairs.append((first[folded], i))
        return pairs
