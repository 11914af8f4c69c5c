"""The resources of the offers in one accept, as its operations use them up."""

from collections import deque
from collections.abc import Iterator, Sequence

from prorata_core.errors import Conflict, ProrataError
from prorata_core.resources import Resources, format_resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.resources import pools
from prorata_master.protocol.state.entities import Framework, Offer, Task
from prorata_master.protocol.state.state import State


class AcceptedOffers:
    def __init__(self, state: State, framework: Framework, offers: list[Offer]) -> None:
        self.framework = framework
        self.role = offers[0].grant.role
        self.offer_ids = ",".join(offer.id for offer in offers)
        self.agent = next((state.agents[o.pool.id] for o in offers if not o.pool.external), None)
        durations = (offer.demand.duration for offer in offers if offer.demand)
        self.duration = min(filter(None, durations), default=None)
        """The time for which the offers were given, which no task on them may pass."""
        self.followers = 0
        """How many tasks have been launched behind others."""
        self._state = state
        self._offers = offers
        self._left = Resources.sum(offer.grant.resources for offer in offers)
        self._touched = Resources()
        """Shared volumes that tasks use, and what operations made: neither was turned down."""
        self._slots = {o: o.grant.tasks for o in offers if o.grant.tasks and not o.pool.external}
        self._prefetch = offers[0].prefetch if len(offers) == 1 else 0
        self._unfollowed: deque[Task] = deque()
        self._pattern = pb.Task()

    def check_holds(self, wanted: Resources, who: str) -> None:
        if wanted <= self._left:
            return
        missing = (wanted - self._left).where(lambda k: not (k.shared and k in self._left))
        if missing:
            names = {kind.name for kind in missing}
            left = format_resources(self._left.where(lambda kind: kind.name in names))
            asked = format_resources(wanted.where(lambda kind: kind in missing))
            raise Conflict(f"{who} needs {asked}, and its offers have {left or 'none'} left")

    def take(self, resources: Resources) -> None:
        """Use up resources. A shared volume stays, for other tasks."""
        if any(kind.shared for kind in resources):
            self._touched += resources.where(lambda kind: kind.shared)
            resources = resources.where(lambda kind: not kind.shared)
        self._left -= resources

    def convert(self, consumed: Resources, converted: Resources | None) -> None:
        self._left = (self._left - consumed).where(lambda k: not (k.shared and k in consumed))
        if converted:
            self._left += converted
            self._touched += converted

    def leader_for(self, wanted: Sequence[pb.Resource]) -> Task | None:
        """The task that one of these resources would follow, now that nothing else is left."""
        if self._left or not (self.followers < self._prefetch and self._unfollowed):
            return None
        leader = self._unfollowed[0]
        try:
            is_like = wanted == self._pattern.resources
            return leader if is_like or resources_from_wire(wanted) == leader.resources else None
        except ProrataError:
            return None  # The checks of an ordinary launch say what is wrong.

    def take_place_of_leader(self) -> tuple[Offer, pb.Task]:
        """Returns the follower's offer, and the part of its record that comes from that."""
        self.followers += 1
        self._unfollowed.popleft()
        record = pb.Task()
        record.CopyFrom(self._pattern)
        return self._offers[0], record

    def begin_chain(self, task: Task) -> None:
        """Call it while the task's record has only what comes from its offer."""
        if self._prefetch:
            self._pattern.CopyFrom(task.record)
            self.let_lead(task)

    def let_lead(self, task: Task) -> None:
        self._unfollowed.append(task)

    def offer_for(self, resources: Resources) -> Offer | None:
        """The offer whose demand a task counts against, if one has room for another task."""
        open_offers = [offer for offer, slots in self._slots.items() if slots]
        if not open_offers:
            return None
        offer = open_offers[0]
        if any(other.demand is not offer.demand for other in open_offers):
            shape = resources.where(lambda kind: not kind.volume).quantities
            offer = next((o for o in open_offers if o.demand and o.demand.shape == shape), offer)
        self._slots[offer] -= 1
        return offer

    def leftovers(self) -> Iterator[tuple[Offer, Resources]]:
        """What the framework turned down, with an offer of each pool."""
        unused = self._left - self._touched if self._touched else self._left
        if unused:
            offer_of = {offer.pool.id: offer for offer in self._offers}
            for pool_id, resources in pools.split(self._state, unused, self.agent).items():
                yield offer_of[pool_id], resources
