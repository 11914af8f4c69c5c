"""Which agents a plan's capacity is set aside on, and how much on each."""

import heapq
from collections.abc import Mapping

from prorata_core.resources import Quantities
from prorata_core.units import MILLI

ByAgent = Mapping[str, Quantities]


def choose_shares(
    target: Quantities, rooms: ByAgent, current: ByAgent, booked: ByAgent
) -> dict[str, Quantities]:
    """As much of `target` as `rooms` allow, on as few agents as a greedy choice finds.

    The `current` shares stay unless others are larger or fewer. In any case, what is `booked`
    on an agent stays there as far as it can.
    """
    floors = _floors(target, rooms, booked)
    fresh = _divide(target, rooms, floors, _pick_agents(target, rooms, floors, current))
    still_good = (
        len(current) <= len(fresh)
        and Quantities.sum(current.values()) == Quantities.sum(fresh.values())
        and all(share <= rooms.get(agent, Quantities()) for agent, share in current.items())
        and all(floor <= current.get(agent, Quantities()) for agent, floor in floors.items())
    )
    return dict(current) if still_good else fresh


def _floors(target: Quantities, rooms: ByAgent, booked: ByAgent) -> dict[str, Quantities]:
    floors = {}
    for agent_id in sorted(booked, key=lambda a: (-_coverage(booked[a], target, target), a)):
        if floor := booked[agent_id] & rooms.get(agent_id, Quantities()) & target:
            floors[agent_id] = floor
            target -= floor
    return floors


def _pick_agents(
    target: Quantities, rooms: ByAgent, floors: ByAgent, current: ByAgent
) -> list[str]:
    """Pick the agents with bookings, then always the one that covers most of what is missing."""
    picked = list(floors)
    missing = target - Quantities.sum(rooms[agent_id] for agent_id in picked)

    def rank(agent_id: str) -> tuple[float, bool, str]:
        return -_coverage(rooms[agent_id], missing, target), agent_id not in current, agent_id

    # Coverage only falls as less is missing, so a rank needs renewing only when it comes first.
    heap = sorted(rank(agent_id) for agent_id in rooms if agent_id not in floors)
    while missing and heap and heap[0][0]:
        known = heapq.heappop(heap)
        agent_id = known[-1]
        if known == rank(agent_id):
            picked.append(agent_id)
            missing -= rooms[agent_id]
        else:
            heapq.heappush(heap, rank(agent_id))
    return picked


def _coverage(room: Quantities, missing: Quantities, target: Quantities) -> float:
    return sum(min(room[name], milli) / target[name] for name, milli in sorted(missing.items()))


def _divide(
    target: Quantities, rooms: ByAgent, floors: ByAgent, agent_ids: list[str]
) -> dict[str, Quantities]:
    """Divide first in the target's proportions, so that no agent has GPUs without CPUs."""
    shares = {agent_id: floors.get(agent_id, Quantities()) for agent_id in agent_ids}
    left = target - Quantities.sum(shares.values())
    for in_proportion in (True, False):
        for agent_id, share in shares.items():
            room = _in_proportion(rooms[agent_id], target) if in_proportion else rooms[agent_id]
            more = (room - share) & left
            shares[agent_id] += more
            left -= more
    return {agent_id: share for agent_id, share in shares.items() if share}


def _in_proportion(room: Quantities, target: Quantities) -> Quantities:
    """The most of `room`, in whole units, that has the proportions of `target`."""
    names = [name for name in target if name in room]
    scarcest = min(names, key=lambda name: room[name] / target[name])
    exact = {name: target[name] * room[scarcest] // target[scarcest] for name in names}
    return Quantities({name: milli - milli % MILLI for name, milli in exact.items()})
