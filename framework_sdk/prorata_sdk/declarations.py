"""All that the master must be told again on a new connection: who this is, and what it wants."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.roles import check_role
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import scheduler_pb2
from prorata_core.wire.scheduler_pb2 import Call
from prorata_sdk.demand import Demand, WholeAgents, constraints_to_wire, demand_to_wire, several
from prorata_sdk.task import labels_to_wire

_Capability = pb.FrameworkInfo.Capability
_CAPABILITIES = (
    _Capability.MULTI_ROLE,
    _Capability.PARTITION_AWARE,
    _Capability.TASK_KILLING_STATE,
    _Capability.GPU_RESOURCES,
    _Capability.SHARED_RESOURCES,
    _Capability.RESERVATION_REFINEMENT,
    _Capability.PIPELINED_UPDATES,
    _Capability.EXACT_RECONCILIATION,
)
_UNDOABLE_UPDATES = 8


@dataclass(frozen=True, slots=True)
class Identity:
    name: str
    roles: tuple[str, ...]
    key: str | None
    id: str | None
    failover_seconds: float
    labels: Mapping[str, str]
    whole_agents: WholeAgents | None
    follows_output: bool = False


@dataclass(slots=True)
class _Declared:
    demand: Demand
    message: scheduler_pb2.Demand
    """Its count goes down with each launch, as the master's does."""


class Declarations:
    def __init__(self, identity: Identity) -> None:
        self.identity = identity
        self.framework_id = identity.id
        # Without a key, a subscription whose answer was lost would leave a framework behind.
        self._key = identity.key or secrets.token_hex(16)
        self._earlier: list[tuple[Identity, dict[str, dict[str, _Declared]], set[str]]] = []
        """The identity, demands and suppressed roles before each update that may be refused."""
        self._demands: dict[str, dict[str, _Declared]] = {role: {} for role in identity.roles}
        self._demand_count = 0
        self._suppressed: set[str] = set()

        # What the master has yet to hear.
        self._updated = False
        self._joined: set[str] = set()
        self._redeclared: set[str] = set()
        self._revived: set[str] = set()
        self._newly_suppressed: set[str] = set()
        self._unsent = self._joined, self._redeclared, self._revived, self._newly_suppressed

    @property
    def takes_whole_agents(self) -> bool:
        return self.identity.whole_agents is not None

    def demand(self, role: str, demand_id: str) -> Demand | None:
        declared = self._demands.get(role, {}).get(demand_id)
        return declared.demand if declared else None

    def wanted(self, role: str, demand_id: str) -> int:
        declared = self._demands.get(role, {}).get(demand_id)
        return declared.message.count if declared else 0

    def declare(self, demand: Demand) -> None:
        role, message = self.role_or_only(demand.role), demand_to_wire(demand)
        known = self._demands[role].get(demand.id)
        if not demand.count:
            self.withdraw(role, demand.id)
            return
        if not known and self._demand_count >= limits.DEMANDS_PER_FRAMEWORK:
            raise _too_many_demands()
        self._demand_count += not known
        self._demands[role][demand.id] = _Declared(demand, message)
        if not known or known.message != message:
            self._redeclared.add(role)

    def declare_all(self, role: str, demands: Sequence[Demand]) -> None:
        old, new = self._demands[role], {}
        for demand in demands:
            if demand.role not in (None, role) or demand.id in new:
                raise Invalid(f"demand {quoted(demand.id)} is repeated, or is not in {role}")
            known = old.get(demand.id)
            if known and known.demand is demand and known.message.count == demand.count:
                new[demand.id] = known
            elif demand.count:
                new[demand.id] = _Declared(demand, demand_to_wire(demand))
        count = self._demand_count + len(new) - len(old)
        if count > limits.DEMANDS_PER_FRAMEWORK:
            raise _too_many_demands()
        self._demands[role], self._demand_count = new, count
        if [each.message for each in old.values()] != [each.message for each in new.values()]:
            self._redeclared.add(role)

    def withdraw(self, role: str, demand_id: str) -> None:
        if self._demands[role].pop(demand_id, None):
            self._demand_count -= 1
            self._redeclared.add(role)

    def launched(self, role: str, demand_id: str) -> None:
        declared = self._demands.get(role, {}).get(demand_id)
        if declared:
            declared.message.count -= 1
            if not declared.message.count:
                del self._demands[role][demand_id]
                self._demand_count -= 1
                if self.takes_whole_agents:
                    self._redeclared.add(role)

    def restate(self, role: str) -> None:
        """After a launch that failed, the master's count may differ from ours."""
        if role in self._demands:
            self._redeclared.add(role)

    def suppress(self, roles: Sequence[str]) -> None:
        chosen = self._chosen(roles)
        self._newly_suppressed |= chosen - self._suppressed
        self._suppressed |= chosen

    def revive(self, roles: Sequence[str]) -> None:
        chosen = self._chosen(roles)
        self._revived |= chosen
        self._suppressed -= chosen
        self._newly_suppressed -= chosen

    def update(self, roles: Sequence[str] | None, labels: Mapping[str, str] | None) -> None:
        identity = self.identity
        if roles is not None:
            identity = replace(identity, roles=checked_roles(roles))
        if labels is not None:
            identity = replace(identity, labels=dict(labels))
        if identity != self.identity:
            # The first stays, since the master is known to accept it.
            del self._earlier[1:-_UNDOABLE_UPDATES]
            self._earlier.append((self.identity, self._demands, set(self._suppressed)))
            self._set_identity(identity)

    def move_to(self, role: str) -> None:
        """Take another role in the place of its only one, with all that was declared there."""
        [demands], suppressed = self._demands.values(), bool(self._suppressed)
        self._demands = {role: demands}
        self._set_identity(replace(self.identity, roles=(role,)))
        self._suppressed = {role} if suppressed else set()

    def undo_update(self) -> bool:
        """Step back after a refusal. If it was an earlier update's, another refusal follows."""
        if not self._earlier:
            return False
        identity, demands, suppressed = self._earlier.pop()
        dropped = demands.keys() - self._demands.keys()
        self._demands = demands | self._demands
        self._suppressed |= suppressed & dropped
        self._joined |= dropped
        self._redeclared |= dropped
        self._set_identity(identity)
        return True

    def subscribed(self, framework_id: str) -> None:
        self.framework_id = framework_id
        self._redeclared.update(role for role, demands in self._demands.items() if demands)
        if not self._updated:
            self._earlier.clear()

    def subscribe_call(self) -> Call:
        self._mark_sent()
        subscribe = Call.Subscribe(
            framework_info=self._info(),
            suppressed_roles=sorted(self._suppressed),
            offer_constraints=self._constraints(),
            # The demands follow. Here, one that was refused would take the subscription with it.
            demands=map(self._empty_declaration, self._demands),
        )
        if self.identity.key or not self.framework_id:
            subscribe.key = self._key
            subscribe.framework_info.ClearField("id")
            return Call(type=Call.SUBSCRIBE, subscribe=subscribe)
        return Call(
            type=Call.SUBSCRIBE, subscribe=subscribe, framework_id=subscribe.framework_info.id
        )

    def take_calls(self) -> list[Call]:
        calls = []
        if self._updated:
            update = Call.UpdateFramework(
                framework_info=self._info(),
                suppressed_roles=sorted(self._suppressed),
                offer_constraints=self._constraints(),
                demands=map(self._empty_declaration, sorted(self._joined)),
            )
            calls.append(Call(type=Call.UPDATE_FRAMEWORK, update_framework=update))
        # A call for each role, so that a refusal in one does not cost the others theirs.
        for demand in map(self._declaration, sorted(self._redeclared)):
            calls.append(Call(type=Call.REQUEST, request=Call.Request(demands=[demand])))
        if self._revived:
            calls.append(Call(type=Call.REVIVE, revive=Call.Revive(roles=sorted(self._revived))))
        if self._newly_suppressed:
            suppress = Call.Suppress(roles=sorted(self._newly_suppressed))
            calls.append(Call(type=Call.SUPPRESS, suppress=suppress))
        self._mark_sent()
        return calls

    def role_or_only(self, role: str | None) -> str:
        roles = self.identity.roles
        if role is None and len(roles) != 1:
            raise Invalid(f"the framework has {len(roles)} roles; say which one is meant")
        if role is not None and role not in self._demands:
            raise Invalid(f"the framework lacks the role {quoted(role)}; add it with update()")
        return roles[0] if role is None else role

    def _chosen(self, roles: Sequence[str]) -> set[str]:
        return {self.role_or_only(role) for role in roles or self.identity.roles}

    def _set_identity(self, identity: Identity) -> None:
        kept = set(identity.roles)
        self._joined |= kept - set(self._demands)
        for roles in (self._suppressed, *self._unsent):
            roles.intersection_update(kept)
        self._demands = {role: self._demands.get(role, {}) for role in identity.roles}
        self._demand_count = sum(map(len, self._demands.values()))
        self.identity = identity
        self._updated = True

    def _mark_sent(self) -> None:
        self._updated = False
        for roles in self._unsent:
            roles.clear()

    def _empty_declaration(self, role: str) -> scheduler_pb2.RoleDemand:
        whole_agents = self.takes_whole_agents and not self._demands[role]
        return scheduler_pb2.RoleDemand(role=role, whole_agents=whole_agents)

    def _declaration(self, role: str) -> scheduler_pb2.RoleDemand:
        declaration = self._empty_declaration(role)
        for declared in self._demands[role].values():
            declaration.demands.append(declared.message)
            if rest := declared.message.count % declared.message.gang:
                declaration.demands[-1].count -= rest  # of a gang that was launched in part
        return declaration

    def _info(self) -> pb.FrameworkInfo:
        identity, whole = self.identity, self.identity.whole_agents
        capabilities = list(_CAPABILITIES)
        # A demand says for itself what it will take.
        if whole is None or whole.revocable:
            capabilities.append(_Capability.REVOCABLE_RESOURCES)
        if whole is None or whole.external:
            capabilities.append(_Capability.EXTERNAL_RESOURCES)
        if self.identity.follows_output:
            capabilities.append(_Capability.OUTPUT_EVENTS)
        return pb.FrameworkInfo(
            id=pb.FrameworkID(value=self.framework_id) if self.framework_id else None,
            user="",
            name=identity.name,
            roles=identity.roles,
            failover_timeout=identity.failover_seconds,
            checkpoint=True,
            labels=labels_to_wire(identity.labels),
            capabilities=[_Capability(type=capability) for capability in capabilities],
        )

    def _constraints(self) -> scheduler_pb2.OfferConstraints | None:
        whole = self.identity.whole_agents
        if whole is None or not whole.constraints:
            return None
        each = dict.fromkeys(self.identity.roles, constraints_to_wire(whole.constraints))
        return scheduler_pb2.OfferConstraints(role_constraints=each)


def _too_many_demands() -> OverLimit:
    return OverLimit(
        f"a framework may declare {limits.DEMANDS_PER_FRAMEWORK:,} demands; "
        "count tasks of one shape in one demand"
    )


def checked_roles(roles: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(check_role, several(roles))))
