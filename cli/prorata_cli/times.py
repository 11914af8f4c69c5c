"""Times as people type them, and as they are shown back."""

import re
from datetime import UTC, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfoNotFoundError

import tzlocal

from prorata_core.errors import Invalid, quoted
from prorata_core.units import parse_duration, parse_duration_beside_times

_TIME_OF_DAY = re.compile(r"([01]?[0-9]|2[0-3]):([0-5][0-9])")
_DATE = re.compile(r"\d{4}-|\d{8}(t|$)")
_UTC_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")


def parse_time(
    text: str, now: datetime, zone: tzinfo | None, after: datetime | None = None
) -> datetime:
    """`now`, `+10m`, the next `09:00` that is also `after`, or ISO 8601.

    `zone`, or the local one, is the default.
    """
    typed = text.strip().upper()
    if typed == "NOW":
        return now
    if typed.startswith("+"):
        return now + timedelta(seconds=parse_duration_beside_times(text.strip()[1:]))
    if match := _TIME_OF_DAY.fullmatch(typed):
        here = max(now, after or now).astimezone(zone).replace(tzinfo=None)
        today = datetime.combine(here, time(int(match[1]), int(match[2])))
        return _in_zone(today if today > here else today + timedelta(days=1), zone)
    try:
        parsed = datetime.fromisoformat(typed)
        if 1970 < parsed.year < 9999:
            return parsed if parsed.tzinfo else _in_zone(parsed, zone)
    except Invalid:
        raise
    except ValueError:
        pass
    raise Invalid(
        f"{quoted(text)} is not a time; write +10m, 09:00, 2030-01-31T09:00 "
        "or 2030-01-31T09:00+01:00"
    )


def parse_past(typed: str | None) -> float | None:
    """A date and time, the latest `09:00`, or how long ago, as seconds since 1970.

    How long ago needs its unit, since `12-01` or `20300131` would be meant as a date.
    """
    if typed is None:
        return None
    now, text = datetime.now(UTC), typed.strip().lower()
    try:
        if _TIME_OF_DAY.fullmatch(text):
            return parse_time(text, now - timedelta(days=1), None).timestamp()
        if text == "now" or _DATE.match(text):
            return parse_time(text, now, None).timestamp()
        if text[-1:].isalpha():
            return max(now.timestamp() - parse_duration(text), 0)
    except Invalid:
        pass
    raise Invalid(f"{quoted(typed)} is not a time; write 30d, 2h, 2030-01-31 or 2030-01-31T09:00")


def _in_zone(naive: datetime, zone: tzinfo | None) -> datetime:
    first, second = (naive.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    if first != second:
        raise Invalid(
            f"the clocks change at {naive.isoformat()}, so that is no one time; "
            "add an offset such as +01:00"
        )
    return datetime.fromtimestamp(first, UTC)


def local_zone_name() -> str:
    try:
        return tzlocal.get_localzone_name() or "UTC"
    except ZoneInfoNotFoundError:
        raise Invalid("this machine's time zone has no IANA name; give --time-zone") from None


def show_time(seconds: float) -> str:
    """Write a time in the local zone, in a form that `parse_time` reads."""
    local = datetime.fromtimestamp(seconds, UTC).astimezone()
    return local.isoformat(timespec="seconds").replace("+00:00", "Z")


def localized(message: str) -> str:
    """The master writes its times in UTC."""
    return _UTC_TIME.sub(lambda m: show_time(datetime.fromisoformat(m[0]).timestamp()), message)
