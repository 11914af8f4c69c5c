"""CSV as spreadsheets save it, and the numbers and times in its cells."""

import csv
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import TypeVar

from prorata_core import limits
from prorata_core.errors import Invalid, ProrataError, quoted
from prorata_sim.trace.lines import read_text

T = TypeVar("T")

_TOTALS = ("total", "totals", "grand total", "subtotal", "sum")
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 20
_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")
_DECIMAL_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


def normal(heading: str) -> str:
    return "_".join(heading.casefold().split())


@dataclass(frozen=True, slots=True)
class Row:
    cells: dict[str, str]
    semicolons: bool
    """Spreadsheets use them where the comma is the decimal mark."""

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def number(self, column: str) -> float | None:
        """None if the cell is empty or is not a plain number."""
        text = self.text(column)
        if _MAYBE_THOUSANDS.fullmatch(text) and ("," in text or self.semicolons):
            raise Invalid(
                f"{column} is {quoted(text)}, in which the mark may or may not group thousands; "
                "save the file with commas between cells and no thousands separators"
            )
        if _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(",", ".")
        return float(text) if _NUMBER.fullmatch(text) else None

    def time(self, column: str) -> float | None:
        """Seconds, or ISO 8601 in UTC unless it says otherwise. None if the cell is empty."""
        if (seconds := self.number(column)) is not None or not self.text(column):
            return seconds
        try:
            moment = datetime.fromisoformat(self.text(column))
        except ValueError:
            raise Invalid(
                f"{column} is {quoted(self.text(column))}; "
                "write seconds, or a time such as 2026-03-01 14:30:00"
            ) from None
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


class Table:
    def __init__(self, path: Path, encoding: str, layouts: Sequence[Collection[str]]) -> None:
        """Its header is the first row that has all the columns of one of `layouts`."""
        self._path = path
        self._text = read_text(path, encoding)
        for delimiter in _DELIMITERS:
            self._delimiter = delimiter
            top = self._records(self._text[: limits.TRACE_LINE_BYTES])
            for index, (_, cells) in enumerate(islice(top, _HEADER_SEARCH_ROWS)):
                self.columns, self.rows_above_header = [*map(normal, cells)], index
                if self._fitting(layouts):
                    return
        raise self._no_header(layouts)

    def first_fit(self, layouts: Sequence[Collection[str]]) -> int:
        """The index of the first layout whose columns the header has."""
        if fitting := self._fitting(layouts):
            return fitting[0]
        raise self._no_header(layouts)

    def read(
        self, used: Collection[str], convert: Callable[[Row], T], unquoted: Collection[str] = ()
    ) -> list[T]:
        """A refusal from `convert` gets the line's number.

        `unquoted` are columns of free text, whose writer does not escape bars or quotes.
        """
        if repeated := [column for column in used if self.columns.count(column) > 1]:
            raise Invalid(f"{self._path} has two columns named {repeated[0]}; rename one")
        width = max(index for index, column in enumerate(self.columns) if column) + 1
        free = [index for index, column in enumerate(self.columns) if column in unquoted]
        raw = bool(free) and self._delimiter == "|" and not self._text.startswith('"')
        records = self._records(self._text, raw=raw)
        # Surplus cells come from the free text, and what lies outside all of it is still in place.
        mendable = raw and not any(column in used for column in self.columns[free[0] : free[-1]])
        converted = []
        for line, cells in islice(records, self.rows_above_header + 1, None):
            if normal(cells[0]) == self.columns[0] and [*map(normal, cells)] == self.columns:
                continue  # Two files were joined.
            if mendable:
                del cells[free[0] : free[0] + max(0, len(cells) - len(self.columns))]
            try:
                if len(cells) < width or any(cells[len(self.columns) :]):
                    raise Invalid(f"it has {len(cells)} cells, and the header has {width}; mend it")
                if cells[0].casefold().rstrip(":") in _TOTALS and 0 not in free:
                    raise Invalid(f"{quoted(cells[0])} marks a row of totals; remove it")
                row = Row(dict(zip(self.columns, cells, strict=False)), self._delimiter == ";")
                converted.append(convert(row))
            except ProrataError as error:
                raise Invalid(f"{self._path}, line {line}: {error}") from None
        return converted

    def _fitting(self, layouts: Sequence[Collection[str]]) -> list[int]:
        columns = {*self.columns}
        return [index for index, layout in enumerate(layouts) if columns.issuperset(layout)]

    def _no_header(self, layouts: Sequence[Collection[str]]) -> Invalid:
        wanted = ", ".join(layouts[-1])
        return Invalid(
            f"{self._path} has no header with the columns {wanted}; name yours with --column"
        )

    def _records(self, text: str, *, raw: bool = False) -> Iterator[tuple[int, list[str]]]:
        """Those that are not blank, each with the line on which it ends."""
        lines = io.StringIO(text, newline="")
        reader = csv.reader(
            lines,
            delimiter=self._delimiter,
            quoting=csv.QUOTE_NONE if raw else csv.QUOTE_MINIMAL,
            skipinitialspace=True,
        )
        try:
            for record in filter(any, reader):
                if any(cells := [cell.strip() for cell in record]):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise Invalid(
                f"{self._path}, line {reader.line_num}: {error}; check its quotes"
            ) from None
