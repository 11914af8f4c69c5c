"""Printing figures, for people or as JSON."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Target(NamedTuple):
    bound: Literal["at least", "at most"]
    value: float

    def verdict(self, figure: float) -> str:
        met = figure >= self.value if self.bound == "at least" else figure <= self.value
        return f"target {self.bound} {self.value:,g}: {'met' if met else 'MISSED'}"


def show_against(targets: Mapping[str, Target], title: str, figures: Mapping[str, float]) -> None:
    print(title)
    for name, figure in figures.items():
        verdict = f"   {targets[name].verdict(figure)}" if name in targets else ""
        print(f"  {name:<32}{figure:>10.5g}{verdict}", flush=True)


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
