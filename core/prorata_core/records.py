"""What pure code hands to a store."""

from typing import Any

RecordKey = tuple[str, str]
"""The kind of a record, and its id."""
Record = dict[str, Any]
"""Anything that msgpack can hold. Tuples come back as lists."""
