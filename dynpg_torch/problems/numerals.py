"""Numbers as people and spreadsheets write them: 0,5 and 1,234.5 and 70% and 1/3 and (12)."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

_OTHER = {".": ",", ",": "."}
# With the decimal mark as key: a number whose digits are grouped in threes.
_GROUPED = {
    mark: re.compile(rf"\D*[1-9]\d{{0,2}}([{other} '’]\d{{3}})+([{mark}]\d*)?\D*")
    for mark, other in _OTHER.items()
}
_MINUS = str.maketrans("−–", "--")


def shows_decimal(cells: Iterable[str], mark: str, grouping: bool) -> bool:
    """Whether a cell has `mark` where it can only be the decimal mark.

    Args:
        cells: Texts of numbers.
        mark: "." or ",".
        grouping: Whether these numbers can reach 1000, so that the mark may group thousands.
    """
    fraction, grouped = re.compile(rf"[{mark}]\d"), _GROUPED[_OTHER[mark]]
    return any(
        mark in cell and fraction.search(cell) and not (grouping and grouped.fullmatch(cell))
        for cell in cells
    )


def plain_number(text: str, decimal: str) -> float:
    """The value of digits with a sign, marks and an exponent, or NaN."""
    text = text.translate(_MINUS)
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(f"[{_OTHER[decimal]} '’]", "", text)
    if _OTHER[decimal] in text or "_" in text:
        return math.nan
    try:
        return float(text.replace(decimal, "."))
    except ValueError:
        return math.nan


def amount(text: str, decimal: str) -> float:
    """Like `plain_number`, but also a percentage, a fraction, or a sum of money."""
    text = re.sub("[$€£¥]", "", unicodedata.normalize("NFKC", text)).translate(_MINUS).strip()
    if negative := re.fullmatch(r"\(([^()-]+)\)|([^-]+)-|-\s+([^-]+)", text):
        return -amount(negative[negative.lastindex or 0], decimal)
    if text.endswith("%"):
        return plain_number(text[:-1].strip(), decimal) / 100
    if ratio := re.fullmatch(r"(-?\d+) ?[/⁄] ?([1-9]\d*)", text):
        return float(ratio[1]) / float(ratio[2])
    return plain_number(text.replace("∞", "inf"), decimal)


def amounts(texts: np.ndarray, decimal: str) -> np.ndarray:
    """`amount` of each text, several times quicker where all are plain numbers."""
    joined = "".join(texts)
    if "_" not in joined and _OTHER[decimal] not in joined:
        with suppress(ValueError):
            return np.array([text.replace(decimal, ".") for text in texts], np.float64)
    return np.array([amount(text, decimal) for text in texts])
