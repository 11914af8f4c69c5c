"""Tests of an agent's attributes."""

from collections.abc import Callable
from functools import lru_cache

import re2

from prorata_master.allocator.model import Constraint, Constraints
from prorata_master.allocator.state.entities import Pool


def satisfies(agent: Pool, alternatives: Constraints) -> bool:
    return not alternatives or any(
        all(_holds(constraint, agent) != constraint.negated for constraint in group)
        for group in alternatives
    )


def _holds(constraint: Constraint, agent: Pool) -> bool:
    attribute, test, expected, _ = constraint
    value = agent.hostname if attribute is None else agent.attributes.get(attribute)
    if value is None or test == "exists":
        return value is not None
    return value == expected if test == "equals" else bool(_matcher(expected)(value))


@lru_cache(maxsize=1024)
def _matcher(pattern: str) -> Callable[[str], object]:
    fullmatch: Callable[[str], object] = re2.compile(pattern).fullmatch
    return fullmatch
