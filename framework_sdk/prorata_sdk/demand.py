"""What a framework is waiting for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Literal, TypeAlias

from prorata_core import limits
from prorata_core.demands import check_duration, check_gpus, check_topology
from prorata_core.errors import Invalid, quoted
from prorata_core.patterns import checked_regex
from prorata_core.resources import Quantities
from prorata_core.resources.identity import check_volume_id
from prorata_core.resources.messages import quantities_to_wire
from prorata_core.resources.quantities import parse_amounts
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import scheduler_pb2

Shape: TypeAlias = str | Mapping[str, str | float] | Quantities
"""`"cpus:2;mem:4GiB"` or `{"cpus": 2, "mem": "4GiB"}`. Ports are asked for by number."""

_REVOCABLE = {
    False: scheduler_pb2.Demand.NEVER,
    True: scheduler_pb2.Demand.ALLOWED,
    "by_role": scheduler_pb2.Demand.BY_ROLE,
    "only": scheduler_pb2.Demand.ONLY,
}
_CONSTRAINT = re.compile(
    r"\s*(?:!\s*(?P<absent>[^\s!=~]+)|(?P<name>[^\s!=~]+)(?:\s*(?P<test>!?[=~])=?(?P<value>.*))?)\s*"
)


@dataclass(frozen=True, slots=True)
class Demand:
    """`count` tasks of one shape that are not yet launched."""

    shape: Shape
    count: int = 1
    _: KW_ONLY
    id: str = "default"
    """Tells it from the framework's other demands in the role."""
    role: str | None = None
    """May be left out by a framework that has one role."""
    gang: int = 1
    """Offers come for this many tasks at once, on any agents, or not at all."""
    priority: int = 0
    """Orders the framework's own demands in the role, highest first."""
    revocable: bool | Literal["by_role", "only"] = False
    """Whether borrowed resources, which can be taken back, will do when there are no others.

    "by_role" is True in a role that bursts revocably, and False in any other.
    """
    constraints: Sequence[str] = ()
    """Tests of an agent's attributes or `hostname`: `a=x`, `a!=x`, `a~re`, `a!~re`, `a`, `!a`."""
    agent_id: str | None = None
    volumes: Sequence[str] = ()
    """Ids of the persistent volumes that each task needs beside its shape."""
    avoid: Sequence[str] = ()
    """Ids of agents that are offered only if no others could hold it, even with nothing running."""
    owner: str = ""
    """Whose work it is. Owners take turns, and tasks name theirs in `TaskInfo.provenance`."""
    retry: bool = False
    """Its tasks have failed before, so they are not used to try a quarantined agent."""
    duration_seconds: float | None = None
    """Each task is killed after this long. In return it can fill a gap before a larger demand."""
    same: str = ""
    """An attribute, or `hostname`. A gang stays within one value of it, as does all of `job`."""
    spread: str = ""
    """An attribute, or `hostname`. Tasks go to the value that has room and the fewest of `job`."""
    job: str = ""
    """Names the tasks that `same` or `spread` counts together. By default, this demand's."""
    prefetch: bool = False
    """While its tasks are brief, offers take more than fit, to be run in turn. See `returned`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class WholeAgents:
    """Asks for Mesos's offers, of all that is free on an agent, while no demand is declared."""

    constraints: Sequence[str] = ()
    revocable: bool = False
    external: bool = False
    """Also be offered the resources of external providers, in offers of their own."""


def to_quantities(shape: Shape) -> Quantities:
    if isinstance(shape, Quantities):
        return shape
    return _parse_shape(shape) if isinstance(shape, str) else Quantities.parse(shape)


_parse_shape = lru_cache(maxsize=1024)(Quantities.parse)


def amounts_to_wire(amounts: Shape | None) -> pb.Quantities | None:
    """Keeps zeros: a limit of 0 is not the same as none."""
    if amounts is None:
        return None
    return quantities_to_wire(
        amounts if isinstance(amounts, Quantities) else parse_amounts(amounts)
    )


def several(texts: Sequence[str]) -> tuple[str, ...]:
    """A lone string is one item, and not a sequence of letters."""
    return (texts,) if isinstance(texts, str) else tuple(texts)


def demand_to_wire(demand: Demand) -> scheduler_pb2.Demand:
    """Frameworks declare the same demands again and again, so their encodings are cached."""
    try:
        encoded = _encode_cached(demand)
    except TypeError:  # It holds a list or a dict, which cannot be hashed.
        encoded = _encode(demand)
    return scheduler_pb2.Demand.FromString(encoded)


def _encode(demand: Demand) -> bytes:
    shape = to_quantities(demand.shape)
    if not shape:
        raise Invalid(f"demand {quoted(demand.id)} asks for nothing; give a shape like 'cpus:1'")
    if not 0 <= demand.count <= limits.TASKS_PER_DEMAND:
        raise Invalid(f"count is {demand.count}; use 0 to {limits.TASKS_PER_DEMAND:,}")
    if not 1 <= demand.gang <= limits.GANG_SIZE:
        raise Invalid(f"gang is {demand.gang}; use 1 to {limits.GANG_SIZE:,}")
    if demand.count % demand.gang:
        raise Invalid(f"count is {demand.count}; use a multiple of the gang, {demand.gang}")
    if demand.revocable not in _REVOCABLE:
        raise Invalid(f"revocable is {demand.revocable!r}; use False, True, 'by_role' or 'only'")
    if demand.duration_seconds is not None:
        check_duration(demand.duration_seconds, "the duration")
    check_gpus(shape["gpus"])
    check_topology(demand.same, demand.spread)
    message = scheduler_pb2.Demand(
        id=demand.id,
        shape=quantities_to_wire(shape),
        count=demand.count,
        gang=demand.gang,
        priority=demand.priority,
        revocable=_REVOCABLE[demand.revocable],
        volumes=map(check_volume_id, several(demand.volumes)),
        owner=demand.owner or None,
        retry=demand.retry or None,
        duration_seconds=demand.duration_seconds,
        same=demand.same or None,
        spread=demand.spread or None,
        job=demand.job or None,
        prefetch=demand.prefetch or None,
    )
    for agent_id in several(demand.avoid):
        message.avoid.add(value=agent_id)
    if demand.constraints:
        message.constraints.CopyFrom(constraints_to_wire(demand.constraints))
    if demand.agent_id:
        message.agent_id.value = demand.agent_id
    return message.SerializeToString()


_encode_cached = lru_cache(maxsize=4096)(_encode)


def constraints_to_wire(texts: Sequence[str]) -> scheduler_pb2.OfferConstraints.RoleConstraints:
    message = scheduler_pb2.OfferConstraints.RoleConstraints()
    message.groups.add(attribute_constraints=[_parse_constraint(text) for text in several(texts)])
    return message


def _parse_constraint(text: str) -> scheduler_pb2.AttributeConstraint:
    match = _CONSTRAINT.fullmatch(text)
    if not match:
        raise Invalid(
            f"cannot read the constraint {quoted(text)}; "
            "write name=value, name!=value, name~regex, name!~regex, name or !name"
        )
    constraint = scheduler_pb2.AttributeConstraint()
    name, value = match["name"] or match["absent"], (match["value"] or "").strip()
    if name == "hostname":
        constraint.selector.pseudoattribute_type = constraint.Selector.HOSTNAME
    else:
        constraint.selector.attribute_name = name
    predicate = constraint.predicate
    match match["test"]:
        case "=":
            predicate.text_equals.value = value
        case "!=":
            predicate.text_not_equals.value = value
        case "~":
            predicate.text_matches.regex = checked_regex(value)
        case "!~":
            predicate.text_not_matches.regex = checked_regex(value)
        case _:
            (predicate.not_exists if match["absent"] else predicate.exists).SetInParent()
    return constraint
