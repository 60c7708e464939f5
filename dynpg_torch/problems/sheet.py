"""Finding a table in a CSV file as a spreadsheet saves it, and reading its columns."""

import csv
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TextIO

import numpy as np
import pandas as pd
from numpy import ndarray as Array

from dynpg_torch.problems.numerals import amounts, shows_decimal
from dynpg_torch.runtime.memory import require_memory

# Parsing takes about this many bytes of memory for a byte of text, if the cells are short.
MEMORY_PER_BYTE = 12
_SEPARATORS = ",;\t| "
_HEAD = 1 << 16
_FLAGS = {"true 1 1.0 yes y t x wahr vrai": True, "false 0 0.0 no n f falsch faux": False}

Headings = Mapping[str, Sequence[str]]


def tidy(text: str) -> str:
    """A name without what cannot be seen: padding, kinds of space, and forms of accent."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _key(heading: str) -> str:
    heading = unicodedata.normalize("NFKC", heading).casefold()
    heading = re.sub(r"(?<=\w)\s*[(\[].*", "", heading)  # units
    return re.sub(r"[\W_]", "", re.sub("(?<!^)['’′]", "prime", heading))


@dataclass(frozen=True)
class Column:
    """A column's heading and cells: row i holds `texts[codes[i]]`.

    `texts` has each distinct text once, or floats (NaN if empty) where all were plain numbers.
    """

    heading: str
    texts: Array
    codes: Array

    @property
    def parsed(self) -> bool:
        """Whether `texts` holds floats."""
        return self.texts.dtype.kind == "f"

    @cached_property
    def blank(self) -> Array:
        """Which rows' cells are empty."""
        if self.parsed:
            return np.isnan(self.texts)[self.codes]
        return ~np.fromiter(map(bool, map(str.strip, self.texts)), bool)[self.codes]


class Sheet:
    """The columns of one CSV file that play a role, without its empty rows.

    Args:
        path: The file.
        headings: For each role, the headings that it goes by, in any case and punctuation.
            Of several in one file, the first listed counts.
        required: The roles that the header row must have.
        numeric: The roles that may be read as floats with a decimal point straight away.
        renamed: The user's own heading for a role, or None to leave the role out.
        encoding: The file's encoding.

    Attributes:
        columns: By role.
        rows: Each row's number in the file, as a spreadsheet shows it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        headings: Headings,
        required: Sequence[str],
        numeric: Sequence[str],
        renamed: Mapping[str, str | None],
        encoding: str,
    ) -> None:
        self.path = path
        self._roles = {
            _key(name): role for role in headings if role not in renamed for name in headings[role]
        }
        self._roles |= {_key(name): role for role, name in renamed.items() if name is not None}
        require_memory(
            MEMORY_PER_BYTE * os.path.getsize(path),
            f"Reading {path}",
            "Give the model as sparse arrays or an .npz file",
        )
        try:
            with open(path, encoding=encoding) as file:
                self.separator, above, header = self._find_header(file, required)
                cells = self._cells(file, header, numeric)
        except UnicodeError as error:
            raise ValueError(
                f'{path} is not UTF-8 text. Save it as "CSV UTF-8", or name its encoding, such as '
                'encoding="cp1252" or encoding="utf-16".'
                if encoding == "utf-8-sig"
                else f"{path} is not text in the encoding {encoding!r}."
            ) from error
        except pd.errors.ParserError as error:
            place = re.search(r"(line|row) (\d+)", str(error))
            if place and place[1] == "line":
                raise self._too_wide(above + int(place[2])) from error
            near = f", near row {above + int(place[2]) + 1}" if place else ""
            raise ValueError(f"{path}{near}: a quotation mark is never closed.") from error
        self.rows = np.arange(len(cells)) + above + 2
        self._check_overflow(cells, header)
        self.columns = self._columns(cells, header)
        self._drop_empty_rows()

    def _find_header(self, file: TextIO, required: Sequence[str]) -> tuple[str, int, list[str]]:
        """The separator, the rows above the header, and the header, where `file` is left."""
        lines = file.read(_HEAD).replace("\0", "").split("\n")[:100]
        best: tuple[int, list[str], list[str]] = (-1, [], [])
        for separator in _SEPARATORS:
            reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
            for above, cells in enumerate(reader):
                found = {self._roles.get(_key(cell)) for cell in cells}
                missing = [role for role in required if role not in found]
                if not missing:
                    file.seek(0)
                    for _ in range(start):
                        file.readline()
                    return separator, above, cells
                if any(cells) and len(found - {None}) > best[0]:
                    best = len(found - {None}), missing, cells
                start = reader.line_num
        score, missing, cells = best
        if score < 0:
            raise ValueError(f"{self.path} is empty.")
        seen = ", ".join(repr(cell[:30]) for cell in cells[:12])
        lack = f"no column for {' or '.join(missing)}" if score else "no header row"
        raise ValueError(
            f"{self.path} has {lack}; found {seen}. Head the columns {', '.join(required)}, or "
            f'say what yours are called: columns={{"{missing[0]}": "your heading"}}.'
        )

    def _cells(self, file: TextIO, header: list[str], numeric: Sequence[str]) -> pd.DataFrame:
        start = file.tell()
        floats = [i for i, name in enumerate(header) if self._roles.get(_key(name)) in numeric]

        def read(floats: list[int]) -> pd.DataFrame:
            # The header is read as a row, since pandas takes a long first row for an index. One
            # spare column lets rows end with a separator.
            file.seek(start)
            return pd.read_csv(
                file,
                sep=self.separator,
                names=range(len(header) + 1),
                dtype={i: float if i in floats else object for i in range(len(header) + 1)},
                na_values={i: ["", header[i]] for i in floats},
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )[1:]

        # Plain numbers between commas can be read in only one way, and need no pass as text.
        if self.separator == ",":
            with suppress(ValueError):
                return read(floats)
        return read([])

    def _too_wide(self, row: int) -> ValueError:
        return ValueError(
            f"{self.path}, row {row}: there are more cells than headings. Put quotes round a "
            f"name or number that contains {self.separator!r}, or add the missing heading."
        )

    def _check_overflow(self, cells: pd.DataFrame, header: list[str]) -> None:
        """Refuse a number just past the last heading: 12,5 without quotes would be read as 12."""
        beyond = cells[max(i for i, heading in enumerate(header) if heading.strip()) + 1]
        for text in beyond.unique():
            if re.fullmatch(r"[-+\d.eE%]+", text.strip()):
                raise self._too_wide(self.rows[np.argmax(beyond == text)])

    def _columns(self, cells: pd.DataFrame, header: list[str]) -> dict[str, Column]:
        columns: dict[str, Column] = {}
        keys = [_key(heading) for heading in header]
        for key, role in self._roles.items():
            if key not in keys or role in columns:
                continue
            i = keys.index(key)
            if keys.count(key) > 1:
                raise ValueError(f"{self.path} has two columns headed {header[i]!r}. Remove one.")
            codes, texts = np.arange(len(cells)), cells[i].to_numpy()
            if texts.dtype.kind != "f":
                codes, texts = pd.factorize(texts)
            columns[role] = Column(tidy(header[i]), texts, codes)
        return columns

    def _drop_empty_rows(self) -> None:
        self.keep(~np.logical_and.reduce([column.blank for column in self.columns.values()]))
        if not len(self.rows):
            raise ValueError(f"{self.path} has a header but no rows.")

    def keep(self, wanted: Array) -> None:
        """Keep only the rows where `wanted` is True."""
        if wanted.all():
            return
        self.rows = self.rows[wanted]
        for role, column in self.columns.items():
            codes, used = pd.factorize(column.codes[wanted])
            self.columns[role] = Column(column.heading, column.texts[used], codes)

    def error(self, role: str, rows: Array, problem: str) -> ValueError:
        """An error about the cell of `role` in the first row where `rows` is True."""
        column, first = self.columns[role], int(np.argmax(rows))
        text = "" if column.blank[first] else str(column.texts[column.codes[first]]).strip()
        cell = (
            f"{text[:60]!r} {problem}" if text else "the cell is empty. Fill it or delete the row"
        )
        return ValueError(f"{self.path}, row {self.rows[first]}, column {column.heading}: {cell}.")

    def require_filled(self, role: str) -> None:
        """Refuse an empty cell in this column, if the file has the column."""
        if role in self.columns and (blank := self.columns[role].blank).any():
            raise self.error(role, blank, "")

    def decimal_mark(self, small: Sequence[str], large: Sequence[str]) -> str:
        """The decimal mark of the columns whose numbers are below 1000, and of the others."""
        roles = [role for role in (*small, *large) if role in self.columns]
        roles = [role for role in roles if not self.columns[role].parsed]
        for role in roles:
            for mark in ".,":
                if shows_decimal(self.columns[role].texts, mark, role in large):
                    return mark
        # Only cells like 1.234 are left. Between commas, that is a decimal point.
        doubtful = re.compile(r"\d,\d" if self.separator == "," else r"\d[.,]\d")
        for role in roles:
            column = self.columns[role]
            unclear = np.array([bool(doubtful.search(text)) for text in column.texts])
            if unclear.any():
                problem = 'may have a decimal or a thousands mark. Pass decimal="." or decimal=","'
                raise self.error(role, unclear[column.codes], problem)
        return "."

    def numbers(self, role: str, decimal: str) -> Array:
        """A column as floats [rows], which may be infinite but not NaN."""
        column = self.columns[role]
        values = (column.texts if column.parsed else amounts(column.texts, decimal))[column.codes]
        if np.isnan(values).any():
            problem = f"is not a number (the file's decimal mark is {decimal!r})"
            raise self.error(role, np.isnan(values), f"{problem}. Correct it or delete the row")
        return values

    def flags(self, role: str) -> Array:
        """A column of true and false as bools [rows]. An empty cell is False."""
        column = self.columns[role]
        known = {word: flag for words, flag in _FLAGS.items() for word in words.split()}
        flags = [known.get(text.strip().casefold() or "0") for text in column.texts]
        if None in flags:
            raise self.error(role, column.codes == flags.index(None), "is neither true nor false")
        return np.array(flags)[column.codes]
