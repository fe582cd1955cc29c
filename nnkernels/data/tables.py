"""A table's file as named, typed columns."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from nnkernels import cells, progress
from nnkernels.data import sheets, spellings, suspects
from nnkernels.data.spellings import Column, Spellings
from nnkernels.frames import NUMBERS, TEXT

TOP = 30  # Rows in which the header is looked for.
MOST_TRIED = 20  # Columns in which a word above numbers is looked for.
TOTALS = {"total", "totals", "grand total", "sum", "total:"}


class TableFile:
    """It can be read once. `expected` are some names that its header should have, if it has one.

    Without a header, the columns are called "1", "2" and so on. `widths` says that it has none,
    and how many columns it may have.
    """

    def __init__(self, path: Path, expected: Collection[str], widths: Collection[int] = ()) -> None:
        self.path = path
        wanted = {cells.as_name(name) for name in expected if not name.lstrip("-").isdecimal()}
        sheet = sheets.read(path, wanted)
        self.spellings = Spellings(sheet.delimiter)
        chunks = (chunk for chunk in map(_without_blank_rows, sheet.chunks) if len(chunk))
        first = next(chunks, None)
        if first is None:
            raise ValueError(f"{path} has no rows. Export the table again.")
        header: list[str] | None = sheet.names
        start = 0
        if not header and widths:
            start = int(np.argmax(first[:TOP].count(axis=1) >= min(widths)))
        elif not header:
            header, start = _header(first[:TOP], wanted)
        self.has_header = header is not None
        self.index_column = bool(header and not header[0].strip())  # As pandas and R write it.
        self.names = self._named(header or [""] * _width(first[start:], widths))
        self._spelled = {cells.as_name(name): name for name in self.names}
        if start == len(first):
            raise ValueError(f"{path} has no rows below its header. Export the table again.")
        self._chunks = itertools.chain([first[start:]], chunks)

    def _named(self, header: list[str]) -> list[str]:
        while len(header) > 1 and self.has_header and not header[-1]:
            header = header[:-1]
        names = [spellings.clean(name) or str(i) for i, name in enumerate(header, 1)]
        repeated = pd.Index(map(cells.as_name, names)).duplicated()
        if repeated.any():
            name = names[repeated.argmax()]
            raise ValueError(f"{self.path} has two columns called {name!r}. Rename one.")
        return names

    def find(self, name: str) -> str | None:
        """The column of this name, in any letter case."""
        return self._spelled.get(cells.as_name(name))

    def column(self, given: str | int, role: str) -> str:
        """By its name, or by its number from 1, or from -1 at the end."""
        text = str(given)
        if found := self.find(text):
            return found
        if text.lstrip("-").isdecimal() and 0 < abs(number := int(text)) <= len(self.names):
            return self.names[number - 1 if number > 0 else number]
        listed = f"Its columns are {', '.join(self.names):.500}."
        if not self.has_header:
            listed = f"It has no header, so give a number from 1 to {len(self.names)}."
        raise ValueError(f"{self.path} has no column {text!r} for {role}. {listed}")

    def chunks(self) -> Iterator[pd.DataFrame]:
        """The rows as text, some at a time. The index counts the file's rows from 1."""
        width = len(self.names)
        for chunk in self._chunks:
            short = chunk[width - 1].isna()
            long = _filled(chunk.loc[:, width:]).any(axis=1)
            if (short | long).any():
                row = (short | long).idxmax()
                raise ValueError(
                    f"Row {row:,} of {self.path} has {'more' if long[row] else 'fewer'} than the "
                    f"{width} fields of the first. Put quotes round any text with a separator in "
                    "it, and take out any notes below the table."
                )
            yield chunk.loc[:, : width - 1].set_axis(self.names, axis=1)

    def whole(self) -> pd.DataFrame:
        """All the rows as text. `sheets.require_within_limits` refuses too many far sooner."""
        text = pd.concat(self.chunks())
        if len(text) > sheets.MOST_ROWS:
            raise sheets.too_large(self.path)
        last = [cell for cell in map(cells.as_name, text.iloc[-1]) if cell]
        if last[0] in TOTALS and (text.map(cells.as_name) == last[0]).to_numpy().sum() == 1:
            raise ValueError(f"The last row of {self.path} holds totals, not data. Delete it.")
        return text

    def typed(self, text: pd.DataFrame, kinds: dict[str, str]) -> pd.DataFrame:
        """Some of its rows and columns, of these kinds of `frames.py` or else as they look."""
        try:
            columns = self.spellings.read((Column.of(name, text[name]) for name in text), kinds)
        except ValueError as error:
            raise ValueError(f"In {self.path}, {error}") from None
        return pd.DataFrame(columns, text.index)


def numbered(count: int) -> list[str]:
    """The names of columns that have no header."""
    return [str(i) for i in range(1, count + 1)]


def _filled(chunk: pd.DataFrame) -> pd.DataFrame:
    return chunk.notna() & ~chunk.isin(["", " "])


def _without_blank_rows(chunk: pd.DataFrame) -> pd.DataFrame:
    doubtful = chunk[_filled(chunk).sum(axis=1) <= 1]
    blank = [row for row, *own in doubtful.fillna("").itertuples() if not "".join(own).strip()]
    return chunk.drop(blank)


def _width(rows: pd.DataFrame, widths: Collection[int]) -> int:
    """Of the first. Unless that is as expected, columns at the end that are always empty go."""
    fields = int(rows.iloc[0].count())
    if fields in widths:
        return fields
    return int(min(fields, _filled(rows).any().to_numpy().nonzero()[0][-1] + 1))


def _header(top: pd.DataFrame, wanted: set[str]) -> tuple[list[str] | None, int]:
    """The names of the columns, if there are any, and where the data start. Titles are skipped."""
    rows = top.fillna("").map(spellings.clean).to_numpy().tolist()
    counts = [sum(map(bool, row)) for row in rows]
    matches = [len(wanted.intersection(map(cells.as_name, row))) for row in rows]
    if any(matches):
        _, _, start = max(zip(matches, counts, range(0, -len(rows), -1), strict=True))
        return rows[-start], 1 - start
    start = next(i for i, count in enumerate(counts) if count > max(counts) / 2)
    if _is_header(rows[start], rows[start + 1 :]):
        return rows[start], start + 1
    titles = [
        count == 1 and not spellings.is_number("".join(row))
        for count, row in zip(counts, rows, strict=True)
    ]
    return None, min(start, [*titles, False].index(False))


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """It is if it counts, as years do, or has a word above numbers.

    Otherwise it is not if it has numbers, or if most of its texts come again.
    """
    names = list(filter(None, row))
    if _counts(row) and not any(map(_counts, below)):
        return True
    for name, *column in itertools.islice(zip(row, *below[:5], strict=True), MOST_TRIED):
        word = name.lower() not in spellings.GAPS | spellings.MORE_GAPS and name[0].isalpha()
        if word and len(set(column)) > 1 and all(map(spellings.is_number, column)):
            return True
    again = sum(any(other[i] == cell for other in below) for i, cell in enumerate(row) if cell)
    return again <= len(names) / 2 and not any(map(spellings.is_number, names))


def _counts(row: list[str]) -> bool:
    """Whether its whole numbers rise in even steps."""
    numbers = [int(cell) for cell in row if cell.isdecimal() and len(cell) < 10]
    steps = set(np.diff(numbers).tolist())
    enough = len(numbers) > max(3, len(row) / 2) or numbers == [0, 1, 2]
    return enough and len(steps) == 1 and min(steps) > 0


class Labelled(NamedTuple):
    """What `datasets.table` gives, and what else the command line needs."""

    x: Any
    y: Any
    layout: dict[str, Any]  # The file's "columns", its "target", and if that is "numeric".


def read(path: Path, target: str | int | None, ignore: Sequence[str | int]) -> Labelled:
    sheets.require_within_limits(path)
    file = TableFile(path, [] if target is None else [str(target)])
    ignore = [ignore] if isinstance(ignore, str | int) else ignore
    names = [one for given in map(str, ignore) for one in _listed(file, given)]
    dropped = [file.column(name, "`ignore`") for name in names]
    name = None if target is None else file.column(target, "`target`")
    layout: dict[str, Any] = {"columns": file.names, "target": name}
    if file.index_column and len(file.names) > 2:
        dropped.append(file.names[0])
    dropped += [own for own in file.names if own.startswith("__index_level_")]  # Likewise.
    kept = [own for own in file.names if own == name or own not in dropped]
    if kept in ([], [name]):
        raise ValueError(
            f"{path} has no column to learn from. Check its separators, and what `ignore` leaves."
        )
    text = file.whole()[kept]
    x = file.typed(text, {})
    if name is None:
        return Labelled(x.reset_index(drop=True), None, layout)
    y = x.pop(name)
    if y.dtype.kind == "f" and text[name].str.fullmatch(r"\s*0\d+\s*").any():  # Codes, such as 007.
        y = file.typed(text[[name]], {name: TEXT})[name]
    elif y.dtype.kind not in "fM":
        numbers = pd.to_numeric(y.dropna(), errors="coerce")
        if numbers.notna().mean() > 0.95 and numbers.nunique() > 10:
            file.typed(text[[name]], {name: NUMBERS})  # It names the stray word.
    layout["numeric"] = y.dtype.kind == "f"
    known = y.notna()
    if not known.any() or y.dtype.kind == "M":
        raise ValueError(f"The column {name!r} of {path} has no numbers or text to predict.")
    if not known.all():
        message = f"{(~known).sum():,} of the {len(y):,} rows of {path} have no {name!r}"
        progress.warn(UserWarning(f"{message}, and are left out."))
    x = x[known]
    y = y[known]
    for complaint in suspects.complaints(x, y):
        progress.warn(UserWarning(complaint))
    targets = np.array(y, float if y.dtype.kind == "f" else str)
    return Labelled(x.reset_index(drop=True), targets, layout)


def _listed(file: TableFile, given: str) -> list[str]:
    """Several names may have commas between them, unless that is one column's name."""
    return [given] if file.find(given) else given.split(",")
