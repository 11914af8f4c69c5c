"""What must be true of the protocol state between any two events."""

from prorata_core.resources import Resources
from prorata_master.protocol.resources import pools
from prorata_master.protocol.state.entities import Agent, Framework, Pool, Presence, Task
from prorata_master.protocol.state.state import State


def audit(state: State) -> None:
    state.allocator.validate()
    state.bookings.validate()
    state.suspicions.validate()
    for agent in state.agents.values():
        _audit_agent(state, agent)
    for framework in state.frameworks.values():
        _audit_framework(state, framework)
    for pool in state.pools.values():
        _audit_pool(state, pool)
    offers = set(state.offers.values())
    assert offers == {o for f in state.frameworks.values() for o in f.offers.values()}
    assert offers == {o for pool in state.pools.values() for o in pool.offers.values()}
    assert {o for o in offers if o.grant.bundle} == {
        offer for bundle in state.bundles.values() for offer in bundle.values()
    }
    assert all(agent.link == link for link, agent in state.agent_links.items())
    assert all(framework.link == link for link, framework in state.framework_links.items())


def _audit_agent(state: State, agent: Agent) -> None:
    assert (agent.presence is Presence.CONNECTED) == (agent.link in state.agent_links)
    assert (agent.presence is Presence.RECOVERING) == (agent.id in state.recovering_agents)
    assert (agent.presence is Presence.GONE) == (agent in state.gone_agents)
    assert agent.active or not agent.pool.offers
    for task in agent.tasks.values():
        assert task.framework is None or task.framework.tasks[task.id] is task
        holds_nothing = task.ended or task.record.follows
        drawn_on = () if holds_nothing else pools.split(state, task.resources, agent)
        assert task.grants.keys() == {
            i for i in drawn_on if pools.is_counted(state, state.pools[i])
        }
        assert all(state.pools[i].holders[grant] is task for i, grant in task.grants.items())


def _audit_framework(state: State, framework: Framework) -> None:
    assert framework.link is not None or not framework.offers
    for task in framework.tasks.values():
        assert task.framework is framework
        assert task.updates if task.ended else task.agent.tasks[task.record.launch_id] is task
    assert all(state.operations[o.uuid] is o for o in framework.operations.values())


def _audit_pool(state: State, pool: Pool) -> None:
    if not pools.is_counted(state, pool):
        assert not pool.holders
        return
    total = state.allocator.total(pool.id)
    assert total == pools.total(state, pool)
    if not pool.holders and not pool.offers:
        assert state.allocator.free(pool.id) == total
    held: dict[tuple[str, str], list[int]] = {}
    for grant, holder in pool.holders.items():
        for units in holder.record.units if isinstance(holder, Task) else ():
            if _provides(grant.resources, units.provider):
                held.setdefault((units.provider, units.resource), []).extend(units.numbers)
    assert {key: sorted(numbers) for key, numbers in held.items()} == {
        key: sorted(numbers) for key, numbers in pool.units_held.items() if numbers
    }


def _provides(resources: Resources, provider: str) -> bool:
    return any(kind.provider == provider for kind in resources)
