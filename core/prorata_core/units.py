"""Amounts, sizes and durations as people type them.

Amounts are integers in thousandths, so ten tenths of a CPU are exactly one.
"""

import re
from datetime import datetime
from decimal import Decimal

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted

MILLI = 1000
SIZED_RESOURCES = frozenset({"mem", "disk"})

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_AMOUNT = re.compile(rf"(?P<number>{_NUMBER}(?:e[+-]?[0-9]{{1,3}})?)\s*(?P<unit>[a-z]*)")
_DURATION_PART = re.compile(rf"({_NUMBER})\s*([a-z]*)\s*")
# Slurm's forms: [HH:]MM:SS and D-HH[:MM[:SS]].
_SLURM_DURATIONS = (
    re.compile(r"(?:(?P<h>[0-9]+):)?(?P<m>[0-9]+):(?P<s>[0-9]+(?:\.[0-9]+)?)"),
    re.compile(r"(?P<d>[0-9]+)-(?P<h>[0-9]+)(?::(?P<m>[0-9]+)(?::(?P<s>[0-9]+(?:\.[0-9]+)?))?)?"),
)
_TWO_FIELDS = re.compile(r"([0-9]{1,9}):([0-9]{1,9})")

# As in Mesos, GB and GiB both mean 1024 MiB.
_MIB_PER_UNIT = {"b": Decimal(1) / 1024**2} | {
    prefix + suffix: Decimal(1024) ** power
    for power, prefix in enumerate("kmgtp", start=-1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS_PER_UNIT = {
    spelling: seconds
    for seconds, spellings in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86_400: "d day days",
        604_800: "w week weeks",
    }.items()
    for spelling in spellings.split()
}


def to_milli(value: float, name: str) -> int:
    """`value` rounded to thousandths. `name` says what it is an amount of."""
    if not 0 <= value <= limits.AMOUNT:  # also true of NaN
        raise Invalid(f"{name} is {value}; use a number from 0 to {limits.AMOUNT:,}")
    return round(value * MILLI)


def parse_amount(name: str, text: str | float) -> int:
    """Thousandths of resource `name`. `mem` and `disk` are in MiB, and take units."""
    sized = name in SIZED_RESOURCES
    match = _AMOUNT.fullmatch(str(text).strip().lower()[: limits.NAME_LENGTH])
    if not match or (match["unit"] and not (sized and match["unit"] in _MIB_PER_UNIT)):
        example = "a size such as 512 (MiB) or 4GiB" if sized else "a number such as 2 or 0.5"
        raise Invalid(f"{name} is {quoted(str(text))}; use {example}")
    value = float(Decimal(match["number"]) * _MIB_PER_UNIT.get(match["unit"], 1))
    milli = to_milli(value, name)
    if value and not milli:
        raise Invalid(f"{name} is {quoted(str(text))}; the smallest amount is 0.001")
    return milli


def parse_bytes(name: str, text: str) -> int:
    """The bytes in a size that has its unit, such as `100B` or `4KiB`."""
    match = _AMOUNT.fullmatch(text.strip().lower()[: limits.NAME_LENGTH])
    if not match or match["unit"] not in _MIB_PER_UNIT:
        raise Invalid(f"{name} is {quoted(text)}; give a size with its unit, such as 4KiB")
    return min(round(Decimal(match["number"]) * _MIB_PER_UNIT[match["unit"]] * 2**20), 2**63)


def format_amount(milli: int) -> str:
    """The shortest exact decimal: `2`, `0.5`."""
    whole, fraction = divmod(abs(milli), MILLI)
    return "-" * (milli < 0) + f"{whole}.{fraction:03}".rstrip("0").rstrip(".")


def size_in_bytes(milli: int) -> int:
    """The bytes in an amount of `mem` or `disk`."""
    return (milli << 20) // MILLI


def format_size(size_bytes: int) -> str:
    """`48 MiB`, `1,536.2 MiB`: fine enough to tell a use from the limit that it has passed."""
    return f"{size_bytes / 2**20:,.1f}".removesuffix(".0") + " MiB"


def parse_duration(text: str | float) -> float:
    """Seconds in `90`, `30s`, `1.5h` or `1h30m`, or in Slurm's `1:30:00`, `30:00` or `2-12`.

    A bare number is seconds, where Slurm would read minutes.
    """
    parts = _duration_parts(str(text).strip().lower()[: limits.NAME_LENGTH])
    if not parts or {unit for _, unit in parts} - {*_SECONDS_PER_UNIT}:
        raise Invalid(
            f"{quoted(str(text))} is not a duration; write it like 30s, 10m, 1h30m or 1:30:00"
        )
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    if seconds > limits.DURATION_SECONDS:
        raise OverLimit(f"{quoted(str(text))} is too long; use at most 100 years")
    return seconds


def parse_duration_beside_times(text: str) -> float:
    """For where `09:00` is a time of day, so that `1:30` may not mean what it does to Slurm."""
    if match := _TWO_FIELDS.fullmatch(text.strip()):
        first, second = map(int, match.groups())
        raise Invalid(
            f"{quoted(text)} could be hours and minutes, or minutes and seconds; "
            f"write {first}h{second}m or {first}m{second}s"
        )
    return parse_duration(text)


def _duration_parts(typed: str) -> list[tuple[str, str]]:
    """Each number with its unit, or nothing if there is anything else."""
    for form in _SLURM_DURATIONS:
        if match := form.fullmatch(typed):
            return [(number, unit) for unit, number in match.groupdict("0").items()]
    parts = [] if _DURATION_PART.sub("", typed) else _DURATION_PART.findall(typed)
    return [(parts[0][0], "s")] if len(parts) == 1 and not parts[0][1] else parts


def format_duration(seconds: float) -> str:
    """`45s`, `1h30m`, `2d4h`: what `parse_duration` reads."""
    rest = round(seconds * MILLI)
    text = ""
    for unit in "dhm":
        count, rest = divmod(rest, round(_SECONDS_PER_UNIT[unit] * MILLI))
        text += f"{count}{unit}" if count else ""
    return f"{text}{format_amount(rest)}s" if rest or not text else text


def format_moment(epoch_seconds: float) -> str:
    """Write a timestamp in the local time zone."""
    return datetime.fromtimestamp(epoch_seconds).strftime("%Y-%m-%d %H:%M:%S")
