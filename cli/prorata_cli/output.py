"""Everything that commands print. Results go to stdout; progress and problems go to stderr.

Text passes through `safe`, so nothing that a user named can act on a terminal. Colour is added
afterwards, and only on a terminal. Nothing is wrapped or cut, so piped output keeps its lines.
"""

import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TextIO

from rich.cells import cell_len

from prorata_core.resources import Quantities
from prorata_core.units import MILLI, SIZED_RESOURCES, format_amount, format_duration

NOTHING = "-"

_STYLE_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}
_SIZE_UNITS = ("MiB", "GiB", "TiB", "PiB")


class Styled(NamedTuple):
    """Text in bold, dim, red, green, yellow, blue or cyan. The style "" is plain."""

    text: str
    style: str


def safe(text: str) -> str:
    """`text` with control characters, newlines too, written as escapes such as `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(*parts: object) -> None:
    """One line of a result. The parts are joined with nothing between them."""
    _write(sys.stdout, [parts])


def note(*parts: object) -> None:
    """Print one line of progress on stderr."""
    _write(sys.stderr, [parts])


class Progress(logging.Handler):
    """Prints what the packages below the CLI log of their progress."""

    def emit(self, record: logging.LogRecord) -> None:
        (warn if record.levelno >= logging.WARNING else note)(record.getMessage())


def warn(message: str) -> None:
    note(Styled("warning: ", "yellow"), message)


def error(message: str) -> None:
    note(Styled("error: ", "red"), " ".join(message.splitlines()))


def print_json(value: object) -> None:
    sys.stdout.write(json.dumps(value, indent=2, allow_nan=False) + "\n")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "") -> None:
    """Aligned columns. An empty cell shows as `-`. With no rows, `empty` is said if it is given."""
    body = [[_cell(value) for value in row] for row in rows]
    if empty and not body:
        say(empty)
    else:
        _write(sys.stdout, _aligned([[Styled(name.upper(), "bold") for name in columns], *body]))


def fields(values: Mapping[str, object]) -> None:
    """One thing's facts, a name and its value to a line."""
    rows = [[Styled(name, "bold"), _cell(value)] for name, value in values.items()]
    _write(sys.stdout, _aligned(rows))


def size(milli_mib: int) -> str:
    """Write a size in its largest unit, as in `512MiB` or `1.5GiB`."""
    value, unit = milli_mib, 0
    while value >= 1024 * MILLI and unit + 1 < len(_SIZE_UNITS):
        value, unit = round(value / 1024), unit + 1
    return format_amount(round(value, -1) if unit else value) + _SIZE_UNITS[unit]


def amount(name: str, milli: int) -> str:
    return size(milli) if name in SIZED_RESOURCES else format_amount(milli)


def amounts(milli: Quantities | Mapping[str, int]) -> str:
    """`cpus:2;mem:4GiB`, which options such as `--limit` read back."""
    return ";".join(f"{name}:{amount(name, n)}" for name, n in sorted(milli.items()))


def duration(seconds: float) -> str:
    """Write a duration to about two units: `45s`, `3m20s`, `2h5m`, `3d4h`."""
    step = 1 if seconds < 3600 else 60 if seconds < 86_400 else 3600
    return format_duration(max(0, round(seconds / step)) * step)


def time_to(moment: float) -> str:
    """`in 2h`, for what is expected to happen."""
    seconds = moment - time.time()
    return f"in {duration(seconds)}" if seconds >= 1 else "now"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def percent(fraction: float) -> str:
    return f"{fraction:.0%}"


def _cell(value: object) -> Styled:
    text, style = value if isinstance(value, Styled) else ("" if value is None else str(value), "")
    return Styled(safe(text) or NOTHING, style)


def _aligned(rows: Sequence[Sequence[Styled]]) -> Iterable[list[object]]:
    widths = [max(cell_len(cell.text) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        line: list[object] = []
        for cell, width in zip(row, widths, strict=True):
            line += [cell, " " * (width - cell_len(cell.text) + 2)]
        yield line[:-1]


def _write(stream: TextIO, lines: Iterable[Sequence[object]]) -> None:
    colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    for parts in lines:
        stream.write("".join(_painted(part, colour) for part in parts) + "\n")
    stream.flush()


def _painted(part: object, colour: bool) -> str:
    if not isinstance(part, Styled):
        return safe(str(part))
    text = safe(part.text)
    return f"\x1b[{_STYLE_CODES[part.style]}m{text}\x1b[0m" if colour and part.style else text
