"""Plays a scripted scenario against the production allocator, under a virtual clock."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from prorata_core.errors import Conflict, Invalid, NotFound, ProrataError, quoted
from prorata_core.resources import Kind, Reservation, Resources, Volume, format_resources
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import Grant, Policy, Subscription
from prorata_sim import replay_format as steps


@dataclass(frozen=True, slots=True)
class Offer:
    framework: str
    role: str
    agent: str
    resources: str


@dataclass(frozen=True, slots=True)
class CycleResult:
    cpu_seconds: float
    offers: list[Offer]


def replay(scenario: steps.Scenario, fairness: Literal["hdrf", "mesos"]) -> list[CycleResult]:
    """What each `allocate` step offered."""
    player = Player(Policy(fairness, scenario.options.min_allocatable_resources))
    for index, step in enumerate(scenario.steps):
        try:
            player.play(step)
        except ProrataError as error:
            raise type(error)(f"steps[{index}], {step.op}: {error}") from None
    return player.cycles


class Player:
    """Stands in for the master and the frameworks."""

    def __init__(self, policy: Policy) -> None:
        self.allocator = Allocator(policy)
        self.cycles: list[CycleResult] = []
        self._now = 0.0
        self._agents: set[str] = set()
        self._roles: dict[str, frozenset[str]] = {}
        self._offers: dict[Grant, None] = {}
        self._tasks: dict[Grant, None] = {}

    def play(self, step: steps.Step) -> None:
        handler: Callable[[steps.Step], None] = getattr(self, f"_{step.op}")
        handler(step)

    def _add_agent(self, step: steps.AddAgent) -> None:
        if step.id in self._agents:
            raise Conflict(f"there is already an agent {quoted(step.id)}; use another id")
        self._agents.add(step.id)
        self.allocator.add_agent(step.id, step.resources, step.id, {})

    def _remove_agent(self, step: steps.Remove) -> None:
        if step.id not in self._agents:
            raise NotFound(f"there is no agent {quoted(step.id)}; add it first")
        self._release_all(steps.Selecting(agent=step.id))
        self._agents.remove(step.id)
        self.allocator.remove_pool(step.id)

    def _add_framework(self, step: steps.AddFramework) -> None:
        if step.id in self._roles:
            raise Conflict(f"there is already a framework {quoted(step.id)}; use another id")
        self._roles[step.id] = step.roles
        subscription = Subscription(
            step.roles,
            step.suppressed_roles,
            takes_gpus="GPU_RESOURCES" not in step.without_capabilities,
            takes_shared="SHARED_RESOURCES" not in step.without_capabilities,
            takes_refined="RESERVATION_REFINEMENT" not in step.without_capabilities,
            min_allocatable=step.min_allocatable_resources,
        )
        self.allocator.set_framework(step.id, subscription)

    def _remove_framework(self, step: steps.Remove) -> None:
        self._roles_of(step.id)
        self._release_all(steps.Selecting(framework=step.id))
        del self._roles[step.id]
        self.allocator.remove_framework(step.id)

    def _set_weight(self, step: steps.SetWeight) -> None:
        policy = replace(self.allocator.role_policy(step.role), weight=step.weight)
        self.allocator.set_roles({step.role: policy})

    def _set_quota(self, step: steps.SetQuota) -> None:
        policy = self.allocator.role_policy(step.role)
        policy = replace(policy, guarantee=step.guarantees, limit=step.limits)
        self.allocator.set_roles({step.role: policy})

    def _allocate(self, step: steps.Allocate) -> None:
        started = time.process_time()
        grants = self.allocator.allocate(self._now, everything=True)
        cpu_seconds = time.process_time() - started
        self._offers |= dict.fromkeys(grants)
        offers = [
            Offer(grant.framework_id, grant.role, grant.pool_id, format_resources(grant.resources))
            for grant in grants
        ]
        self.cycles.append(CycleResult(cpu_seconds, offers))

    def _decline(self, step: steps.Decline) -> None:
        for offer in self._take(self._offers, step):
            self.allocator.refuse(offer, offer.resources, step.refuse_seconds, self._now)

    def _launch(self, step: steps.Launch) -> None:
        for offer in self._take(self._offers, step):
            used = offer.resources if step.resources is None else _find(step.resources, offer)
            if used:
                self._tasks[self._hold(offer, used)] = None
            self.allocator.refuse(offer, offer.resources - used, step.refuse_seconds, self._now)

    def _finish(self, step: steps.Finish) -> None:
        self._take(self._tasks, step)

    def _reserve(self, step: steps.Reserve) -> None:
        def reserved(kind: Kind, amount: object, role: str) -> Kind:
            return kind._replace(reservations=(*kind.reservations, Reservation(role, dynamic=True)))

        self._convert(step, reserved)

    def _unreserve(self, step: steps.Reserve) -> None:
        self._convert(step, lambda kind, *_: kind._replace(reservations=kind.reservations[:-1]))

    def _create_volume(self, step: steps.CreateVolume) -> None:
        def volume(kind: Kind, amount: object, role: str) -> Kind:
            if not isinstance(amount, int):
                raise Invalid("a volume is made of disk, such as disk(db):200")
            return kind._replace(volume=Volume(step.id, step.shared), size=amount)

        self._convert(step, volume)

    def _suppress(self, step: steps.Suppress) -> None:
        roles = self._roles_of(step.framework)
        self.allocator.suppress(step.framework, step.roles or roles)

    def _revive(self, step: steps.Suppress) -> None:
        roles = self._roles_of(step.framework)
        self.allocator.revive(step.framework, step.roles or roles)

    def _advance(self, step: steps.Advance) -> None:
        self._now = round(self._now + step.seconds, 9)

    def _roles_of(self, framework_id: str) -> frozenset[str]:
        if framework_id not in self._roles:
            raise NotFound(f"there is no framework {quoted(framework_id)}; add it first")
        return self._roles[framework_id]

    def _convert(
        self, step: steps.Reserve | steps.CreateVolume, change: Callable[[Kind, object, str], Kind]
    ) -> None:
        """Apply an operation inside each offer, which stays outstanding."""
        for offer in _matching(self._offers, step):
            if before := _find(step.resources, offer):
                after = Resources.of((change(k, a, offer.role), a) for k, a in before.items())
                del self._offers[offer]
                self.allocator.release(offer)
                total = self.allocator.total(offer.pool_id)
                self.allocator.set_total(offer.pool_id, total - before + after)
                self._offers[self._hold(offer, offer.resources - before + after)] = None

    def _hold(self, offer: Grant, resources: Resources) -> Grant:
        return self.allocator.record_task(
            offer.framework_id, offer.role, offer.pool_id, resources, now=self._now
        )

    def _release_all(self, selector: steps.Selecting) -> None:
        self._take(self._offers, selector)
        self._take(self._tasks, selector)

    def _take(self, grants: dict[Grant, None], selector: steps.Selecting) -> list[Grant]:
        taken = _matching(grants, selector)
        for grant in taken:
            del grants[grant]
            self.allocator.release(grant)
        return taken


def _matching(grants: dict[Grant, None], selector: steps.Selecting) -> list[Grant]:
    return [
        grant
        for grant in grants
        if selector.framework in (None, grant.framework_id)
        and selector.agent in (None, grant.pool_id)
    ]


def _find(written: Resources, offer: Grant) -> Resources:
    """The part of an offer that is written so, or nothing.

    The notation does not tell a static reservation from a dynamic one, so either will do.
    """
    found = Resources()
    for kind, amount in sorted(offer.resources.items(), key=lambda item: _is_static(item[0])):
        offered = Resources({_as_written(kind): amount})
        used = offered - (offered - written)
        written -= used
        found += Resources.of((kind, part) for _, part in used.items())
    return Resources() if written else found


def _is_static(kind: Kind) -> bool:
    return kind == _as_written(kind)


def _as_written(kind: Kind) -> Kind:
    return kind._replace(reservations=tuple(Reservation(held.role) for held in kind.reservations))
