"""Printing figures, for people or as JSON."""

import json
from collections.abc import Mapping
from typing import Any


def report(figures: Mapping[str, Any], *, as_json: bool) -> None:
    rounded = {name: _rounded(value) for name, value in figures.items()}
    if as_json:
        print(json.dumps(rounded, indent=2))
        return
    width = max(map(len, rounded))
    for name, value in rounded.items():
        print(f"{name.replace('_', ' '):{width}}  {value}")


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return round(value, 3) if isinstance(value, float) else value
