"""The follower's first step: finding each plan's real capacity on the agents that exist."""

from prorata_core.resources import Quantities
from prorata_master.allocator.allocator import Allocator
from prorata_master.plan.model import FOREVER, only
from prorata_master.plan.plan import Plan
from prorata_master.plan.registry import BookingRegistry
from prorata_master.plan.shares import choose_shares


class AgentSelector:
    """Chooses the plans' agents. It looks again only if something changed or a plan is short."""

    def __init__(self, registry: BookingRegistry, allocator: Allocator) -> None:
        self._registry = registry
        self._allocator = allocator
        self.sizes: dict[str, Quantities] = {}
        """For each agent that can take bookings, its own unreserved scalars."""
        self.expected: set[str] = set()
        """Agents that are missing and may soon be back. They count as they were."""
        self._rooms: dict[str, Quantities] | None = None
        self._due = FOREVER
        self._last = -FOREVER

    def set_agent(self, agent_id: str, size: Quantities | None) -> None:
        """A `size` of None means that the agent can no longer take bookings."""
        if size is None:
            self.sizes.pop(agent_id, None)
        else:
            self.sizes[agent_id] = size
        self._rooms = None
        plans = self._registry.plans.values()
        if any(agent_id in plan.shares or _is_short(plan) for plan in plans):
            self.invalidate()
        elif plans:  # it can at best let a plan use fewer agents, which is not urgent
            self._due = min(self._due, self._last + 1)

    def invalidate(self) -> None:
        self._due, self._rooms = -FOREVER, None

    def next_wake(self) -> int:
        return self._due

    def run(self, now: int) -> list[Plan]:
        """Returns the plans whose agents changed. Their bookings have yet to be made to fit."""
        if now < self._due:
            return []
        plans = self._registry.plans.values()
        rooms = {a: self._allocator.bookable(a) for a in self.sizes} if plans else {}
        changed = [p for p in plans if rooms != self._rooms and self._reassign(p, rooms, now)]
        self._rooms = None if changed else rooms
        # Nothing announces the end of the firm work that keeps a plan short.
        could_grow = any(self._could_grow(plan) for plan in plans)
        self._last, self._due = now, now + 1 if could_grow else FOREVER
        return changed

    def _could_grow(self, plan: Plan) -> bool:
        missing = plan.terms.target - plan.capacity
        if not missing:
            return False
        planned = Quantities.sum(other.capacity for other in self._registry.plans.values())
        return bool(missing & (Quantities.sum(self.sizes.values()) - planned))

    def _reassign(self, plan: Plan, rooms: dict[str, Quantities], now: int) -> bool:
        rooms, target = dict(rooms), plan.terms.target
        for other in self._registry.plans.values():
            for agent_id in other.shares.keys() & rooms.keys() if other is not plan else ():
                rooms[agent_id] -= other.shares[agent_id]
        sizes = self.sizes
        if absent := {a: plan.table.capacity[a] for a in plan.shares if a in self.expected}:
            rooms, sizes = absent | rooms, absent | sizes
        booked = {agent: plan.table.load(agent).peak(now, FOREVER) for agent in plan.shares}
        shares = choose_shares(target, rooms, plan.shares, booked)
        capacity = {
            agent_id: share + (sizes[agent_id] - only(sizes[agent_id], target))
            for agent_id, share in shares.items()
        }
        if (shares, capacity) == (plan.shares, plan.table.capacity):
            return False
        before, gone = plan.capacity, sorted(plan.shares.keys() - sizes.keys())
        plan.set_agents(shares, capacity)
        plan.refit_cause = plan.refit_cause or _cause(plan, before, gone)
        plan.lost_agent_ids.update(gone)
        return True


def _is_short(plan: Plan) -> bool:
    return plan.capacity != plan.terms.target


def _cause(plan: Plan, before: Quantities, gone: list[str]) -> str:
    causes = []
    if gone:
        causes.append(f"lost agent {gone[0]}" if len(gone) == 1 else f"lost {len(gone)} agents")
    if not before <= plan.capacity:
        causes.append(f"shrank from {before} to {str(plan.capacity) or 'nothing'}")
    return f"the plan of {plan.role} {' and '.join(causes) or 'lost room on an agent'}"
