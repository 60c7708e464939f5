"""Numbering the states and actions of a table, whatever the order of its rows."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from dynpg_torch.problems.numerals import plain_number
from dynpg_torch.problems.sheet import Sheet, tidy

_DIGITS = re.compile("([0-9]+)")


def whole_number(text: str, decimal: str) -> int | None:
    """The whole number that a name is, if any. A code with leading zeros is not one."""
    if text.isascii() and text.isdigit() and len(text) < 16:
        return int(text) if text[0] != "0" or text == "0" else None
    value = plain_number(text, decimal)
    return int(value) if value.is_integer() and abs(value) < 1e15 else None


def _whole_numbers(texts: list[str], decimal: str) -> list[int] | None:
    with suppress(ValueError):  # the usual case, at C's speed
        if list(map(str, plain := list(map(int, texts)))) == texts and max(map(len, texts)) < 16:
            return plain
    numbers = []
    for text in texts:
        if (number := whole_number(tidy(text), decimal)) is None:
            return None
        numbers.append(number)
    return numbers


def _natural(name: str) -> str:
    """A key that sorts "s2" before "s10", and breaks ties by the name itself."""
    pieces = _DIGITS.split(name.casefold())
    pieces[1::2] = [digits.zfill(18) for digits in pieces[1::2]]
    return f"{''.join(pieces)}\0{name}"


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
        if given is None:
            texts = pd.unique(np.concatenate([sheet.columns[r].texts for r in roles])).tolist()
        else:
            given = given.tolist() if isinstance(given, np.ndarray) else given
            texts = list(map(str, given))
        numbers = _whole_numbers(texts, decimal)
        self.numbered = numbers is not None
        keys: list[Any] = numbers or list(map(tidy, texts))
        order: Sequence[Any] = keys
        if given is None:
            order = sorted(dict.fromkeys(keys), key=None if numbers else _natural)
            if numbers and order[-1] - order[0] < 2 * len(order):
                order = range(order[0], order[-1] + 1)
        self.names = order if given is None else given
        self._index = dict(zip(order, count()))
        self._seen = dict(zip(texts, map(self._index.__getitem__, keys), strict=True))

    def find(self, name: Any) -> int:
        """The index of a name, or -1."""
        text = tidy(str(name))
        return self._index.get(whole_number(text, self.decimal) if self.numbered else text, -1)

    def indices(self, sheet: Sheet, role: str) -> Array:
        """A column as indices [rows]."""
        column = sheet.columns[role]
        seen = self._seen
        found = [seen[text] if text in seen else self.find(text) for text in column.texts.tolist()]
        indices = np.array(found)[column.codes]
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
