"""What becomes of tasks when their booking no longer has room for them."""

from prorata_core.resources import Quantities
from prorata_core.roles import parent
from prorata_core.wire.master_pb2 import RoleConfig
from prorata_master.allocator.model import Grant
from prorata_master.plan.follower import CapacityByAgent
from prorata_master.plan.model import only
from prorata_master.protocol.resources import offers
from prorata_master.protocol.resources.roles import config_of
from prorata_master.protocol.state.entities import Executor, Task
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import demotions, executors, tasks


def expire(
    state: State, task_role: str, rooms: CapacityByAgent, promised: Quantities
) -> list[Grant]:
    """Make borrowers of the firm tasks that `rooms` do not cover, and return their grants.

    Only the resources in `promised` count. The youngest tasks stay, since the others have had more
    of their time; but executors come first, since their tasks end with them.
    """
    offers.rescind_grants(state, state.allocator.grants(task_role))
    firm = [
        (grant, holder)
        for grant in reversed(state.allocator.grants(task_role))
        if isinstance(holder := state.holder(grant), Task | Executor)
        and grant.pool_id == holder.agent.id
        and not any(kind.revocable for kind in grant.resources)
    ]
    left, expired = dict(rooms), []
    for grant, holder in sorted(firm, key=lambda pair: isinstance(pair[1], Task)):
        used = only(grant.resources.scalars, promised)
        room = left.get(grant.pool_id, Quantities())
        if rooms and used <= room:
            left[grant.pool_id] = room - used
            continue
        demotions.demote(state, holder, parent(task_role))
        expired.append(grant)
    return expired


def kills_on_expiry(state: State, task_role: str) -> bool:
    return config_of(state, parent(task_role)).on_expiry == RoleConfig.KILL


def end(state: State, grant: Grant, grace_seconds: float, why: str) -> None:
    match holder := state.holder(grant):
        case Task():
            tasks.preempt(state, holder, grace_seconds, why)
        case Executor():
            executors.shut_down(state, holder)
