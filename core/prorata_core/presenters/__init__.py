"""The master's and the queue's answers as plain data, for the CLI and the dashboard alike.

This is what `--json` prints, so its keys are public. Tables and pages are drawn from it.
"""

from typing import Any

Json = dict[str, Any]


def select(row: Json, *keys: str, **renamed: str) -> Json:
    """The `keys` of a row as they are, and each value of `renamed` under its new key."""
    return {key: row[key] for key in keys} | {new: row[old] for new, old in renamed.items()}
