"""The order of prorata's versions."""

import re

FIRST = "0.1.0"


def is_before(version: str, other: str) -> bool:
    """A version that does not start with numbers is before none, and none is before it."""
    ours, theirs = _numbers(version), _numbers(other)
    return bool(ours and theirs) and ours < theirs


def _numbers(version: str) -> tuple[int, ...]:
    found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", version)
    return tuple(map(int, found.groups())) if found else ()
