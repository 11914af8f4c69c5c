"""Constraints, in the terms that an autoscaler can act on."""

import re

from prorata_core.wire.master_pb2 import Response
from prorata_master.allocator.model import Constraint, Constraints

_Requirement = Response.GetDemand.Requirement
_LIST_OF_WORDS = re.compile(r"[\w|-]+")


def requirements(alternatives: Constraints) -> list[_Requirement]:
    """The lists of values that every alternative insists on, with at most one for an attribute."""
    common = set(alternatives[0]).intersection(*alternatives) if alternatives else set()
    allowed: dict[str, set[str]] = {}
    forbidden: dict[str, set[str]] = {}
    for constraint in common:
        if (name := constraint.attribute) and (values := _values(constraint)):
            if constraint.negated:
                forbidden[name] = forbidden.get(name, set()) | values
            else:
                allowed[name] = allowed.get(name, values) & values
    return [
        _Requirement(attribute=name, values=sorted(allowed[name] - forbidden.get(name, set())))
        if name in allowed
        else _Requirement(attribute=name, values=sorted(forbidden[name]), negated=True)
        for name in sorted(allowed.keys() | forbidden.keys())
    ]


def _values(constraint: Constraint) -> set[str]:
    if constraint.test == "matches" and _LIST_OF_WORDS.fullmatch(constraint.value):
        return set(constraint.value.split("|"))
    return {constraint.value} if constraint.test == "equals" else set()
