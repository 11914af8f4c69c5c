"""Who may idle resources for a hold: a role within its due at once, and the rest in turns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from prorata_master.allocator.cycle.hold import Hold
from prorata_master.allocator.cycle.patience import EXPECTED_RUNS, LEAST_WASTE_SECONDS, RATION
from prorata_master.allocator.state.amounts import add, dominant_share, set_member
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Client, Pool
from prorata_master.allocator.state.fair_order import Share, competing_weight
from prorata_master.allocator.state.set_asides import Rank

# Work that ends in time fills a reservation in, so even one this far off binds everybody.
_FIRM_RESERVATION_SECONDS = 7 * 24 * 3600
_ROUNDING = 1e-9


@dataclass(slots=True)
class History:
    """How the holds of one group have fared since it was last served."""

    lapses: int = 0
    rests_until: float = -math.inf
    longest_run_seconds: float = 0.0
    """No task had been seen to run longer than this at the last lapse."""
    tried: set[Pool] = field(default_factory=set)


class Ration:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._drawing: dict[Hold, None] = {}  # These rationed holds are idling resources.
        self._repaid_at = -math.inf
        self._lapsed_priority: tuple[Client, History] | None = None
        self._histories: WeakKeyDictionary[DemandGroup, History] = WeakKeyDictionary()
        self._dues: dict[Share[Client], float] = {}
        self._weights: dict[Share[Client], tuple[object, float]] = {}

    def forget_dues(self) -> None:
        """Call it when the roles that hold or want something may have changed."""
        self._dues.clear()
        self._weights.clear()

    def is_entitled(self, client: Client, group: DemandGroup) -> bool:
        """A task larger than its role's due can get its share only over time."""
        return self.is_within_due(client, group) or self._state.usage.is_owed(client)

    def is_within_due(self, client: Client, group: DemandGroup, gangs: int = 1) -> bool:
        branch = client.branch
        if branch not in self._dues:
            self._dues[branch] = self._state.order.due(branch, self._competing_weight)
        add(held := dict(branch.allocated), group.shape, gangs * group.demand.gang)
        return dominant_share(held, self._state.order.total) <= self._dues[branch] + _ROUNDING

    def yields(self, hold: Hold) -> bool:
        """A role above its due binds those ahead of it only on its ration, or by a reservation."""
        state = self._state
        soon = max(state.horizon, state.now + _FIRM_RESERVATION_SECONDS)
        is_earned = hold.rationed if hold.start is None else hold.start <= soon
        if hold.rank is not Rank.HOLD or is_earned:
            return False
        return not self.is_within_due(hold.client, hold.group, 0)

    def has_room_for(self, group: DemandGroup) -> bool:
        """Holds may be rationed side by side only while together they are within the ration."""
        # The ration may be overdrawn by one shortest hold of the whole cluster.
        if self._state.now + self._state.policy.hold_seconds / RATION < self._repaid_at:
            return False
        groups = (group, *(hold.group for hold in self._drawing))
        total = self._state.order.total
        size = sum(dominant_share(each.shape, total) * each.demand.gang for each in groups)
        return not self._drawing or size <= RATION

    def history_of(self, group: DemandGroup) -> History:
        if group in self._histories and self._is_outdated(self._histories[group]):
            del self._histories[group]
        return self._histories.get(group) or History()

    def has_spent_priority(self, client: Client) -> bool:
        """When one demand's hold lapses, its client's others of high priority rest with it."""
        if self._lapsed_priority is None or self._lapsed_priority[0] is not client:
            return False
        history = self._lapsed_priority[1]
        return self._state.now < history.rests_until and not self._is_outdated(history)

    def served(self, group: DemandGroup) -> None:
        self._histories.pop(group, None)

    def arranged(self, hold: Hold) -> None:
        set_member(self._drawing, hold, hold.rationed and hold.start is None)

    def ended(self, hold: Hold) -> None:
        hold.count_waste(self._state.now)
        self._drawing.pop(hold, None)
        if hold.rationed:
            self._repaid_at = max(self._repaid_at, self._state.now) + hold.wasted_seconds / RATION

    def lapsed(self, hold: Hold) -> None:
        """The group of a hold that has ended rests until another has had the next ration."""
        now = self._state.now
        history = self._histories.setdefault(hold.group, History())
        history.tried = set(hold.tasks)
        history.longest_run_seconds = self._state.usage.longest_run_seconds
        if hold.outranks:
            self._lapsed_priority = hold.client, history
        if now >= history.rests_until:
            history.lapses += 1
        rest = 2 * max(self._repaid_at - now, 0) + self._state.policy.hold_seconds
        history.rests_until = now + rest

    def _competing_weight(self, parent: Share[Client]) -> float:
        """Each of a thousand siblings may ask for it before anything changes."""
        version = self._state.revision, len(parent.ready)
        if parent not in self._weights or self._weights[parent][0] != version:
            self._weights[parent] = version, competing_weight(parent)
        return self._weights[parent][1]

    def _is_outdated(self, history: History) -> bool:
        """A hold lapsed too soon if tasks have since been seen to end after far longer runs."""
        expected = max(history.longest_run_seconds, LEAST_WASTE_SECONDS)
        return self._state.usage.longest_run_seconds > EXPECTED_RUNS * expected
