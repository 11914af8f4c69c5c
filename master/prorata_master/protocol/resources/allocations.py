"""What tasks, executors and pending operations hold, from their start to their end."""

from functools import lru_cache

from prorata_core.resources import Resources
from prorata_core.units import MILLI
from prorata_core.wire import common_pb2 as pb
from prorata_master.allocator.model import Grant, TaskTerms
from prorata_master.protocol.resources import pools
from prorata_master.protocol.state.entities import Agent, Pool, Task
from prorata_master.protocol.state.state import State


def record_task(state: State, task: Task, demand_id: str | None = None) -> None:
    """Charge a task to each pool that it draws on, is not yet charged to, and the allocator has."""
    record = task.record
    if record.follows:
        return
    for pool_id, resources in pools.split(state, task.resources, task.agent).items():
        pool = state.pools[pool_id]
        if pool_id in task.grants or not pools.is_counted(state, pool):
            continue
        grant = state.allocator.record_task(
            record.framework_id.value,
            record.role,
            pool_id,
            resources,
            now=_started_at(state, record),
            demand_id=None if task.grants else demand_id,
            terms=_terms(record),
            gpu_slot=record.gpu_slot if record.HasField("gpu_slot") else None,
            paired_with=task.grants.get(task.agent.id),
        )
        task.grants[pool_id] = grant
        if grant.gpu_slot is not None:
            record.gpu_slot = grant.gpu_slot
        pool.holders[grant] = task
        for units in _units_in(task, resources):
            held = pool.units_held.setdefault((units.provider, units.resource), set())
            held.update(units.numbers)
        if pool.external and not task.stored:
            # Its agent may not return after a restart, and others must not get what it holds.
            store(state, task)


def pass_on(state: State, task: Task, follower: Task) -> None:
    """Release an ended task and charge its follower. As a rule, that changes no total."""
    old, new = task.record, follower.record
    if (
        follower.resources is task.resources
        and (new.priority, new.duration_seconds) == (old.priority, old.duration_seconds)
        and task.kill is None
        and (grant := task.grants.pop(task.agent.id, None))
    ):
        follower.grants[grant.pool_id], task.agent.pool.holders[grant] = grant, follower
        state.allocator.pass_on(grant, _started_at(state, new))
        erase(state, task)
    else:
        release_task(state, task)
        record_task(state, follower)


def store(state: State, task: Task) -> None:
    task.stored = True
    state.store("task", task.record.launch_id, {"task": task.record.SerializeToString()})


def release_task(state: State, task: Task, pool_id: str | None = None) -> None:
    """Release what a task holds in one pool or, by default, in all."""
    for held_in in [pool_id] if pool_id else list(task.grants):
        if grant := task.grants.pop(held_in, None):
            for units in _units_in(task, grant.resources):
                held = state.pools[held_in].units_held[units.provider, units.resource]
                held.difference_update(units.numbers)
            release(state, grant)
    if not task.grants and (task.ended or not task.record.lease_seconds):
        erase(state, task)


def erase(state: State, task: Task) -> None:
    if task.stored:
        task.stored = False
        state.store("task", task.record.launch_id, None)
        if state.store_failure:
            state.unerased.setdefault(task.record.launch_id, (task.agent, 0))


def release(state: State, grant: Grant) -> None:
    pool = state.pools[grant.pool_id]
    del pool.holders[grant]
    pool.idle_since = state.now
    state.usage_changed[pool.id] = None
    state.allocator.release(grant)


def choose_units(state: State, agent: Agent, resources: Resources) -> list[pb.Units]:
    """The lowest free numbers of each numbered resource."""
    wanted: dict[tuple[Pool, str, str], int] = {}
    for kind, amount in resources.items():
        if is_numbered(agent, kind.provider) and isinstance(amount, int):
            key = state.pools[pools.pool_id_of(state, kind, agent)], kind.provider, kind.name
            wanted[key] = wanted.get(key, 0) + amount // MILLI
    chosen = []
    for (pool, provider, name), count in wanted.items():
        held = pool.units_held.get((provider, name), set())
        numbers = [number for number in range(count + len(held)) if number not in held][:count]
        chosen.append(pb.Units(provider=provider, resource=name, numbers=numbers))
    return chosen


def is_numbered(agent: Agent, provider: str) -> bool:
    return provider in agent.providers and agent.providers[provider].info.numbered


def _started_at(state: State, record: pb.Task) -> float:
    """Its launch, on the steady clock."""
    return state.steady - max(0.0, state.now - record.launched_at)


def _terms(record: pb.Task) -> TaskTerms:
    duration = record.duration_seconds or None
    return _shared_terms(
        record.priority, record.owner, duration, record.job, record.gang_id, record.promotable
    )


_shared_terms = lru_cache(maxsize=1024)(TaskTerms)


def _units_in(task: Task, resources: Resources) -> list[pb.Units]:
    if resources.is_plain:
        return []
    return [u for u in task.record.units if any(kind.provider == u.provider for kind in resources)]
