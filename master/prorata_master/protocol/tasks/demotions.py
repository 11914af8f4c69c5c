"""Tasks and executors that have outlived their booking, and run on as borrowers.

An agent keeps each as it was launched. So a demotion is stored, and applied again whenever the
master learns of the launch from its agent.
"""

from collections.abc import Iterable, MutableSequence

from prorata_core.records import Record
from prorata_core.resources import Resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.wire import agent_link_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.allocator.model import as_revocable
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.resources import allocations
from prorata_master.protocol.state.entities import Agent, Executor, Task
from prorata_master.protocol.state.state import State

KIND = "demotion"


def demote(state: State, holder: Task | Executor, role: str) -> None:
    agent, launch_id = holder.agent, holder.record.launch_id
    agent.demoted[launch_id] = role
    state.store(KIND, launch_id, {"agent": agent.id, "role": role})
    if isinstance(holder, Executor):
        state.allocator.make_revocable(holder.grant, role)
        apply_to_executor(agent, holder.record)
        ledger.change_terms(state, holder, borrowed=True)
        return
    for grant in holder.grants.values():
        state.allocator.make_revocable(grant, role)
    apply_to_task(holder)
    ledger.change_terms(state, holder, borrowed=True)
    if holder.stored:
        allocations.store(state, holder)


def apply_to_task(task: Task) -> None:
    if role := task.agent.demoted.get(task.record.launch_id):
        task.record.role, task.resources = role, _borrow(task.record.resources, role)
        task.record.ClearField("promotable")


def apply_to_executor(agent: Agent, record: agent_link_pb2.Executor) -> Resources | None:
    """Rewrite a demoted executor's record, and return the resources that it now holds."""
    if role := agent.demoted.get(record.launch_id):
        record.role = role
        return _borrow(record.info.resources, role)
    return None


def forget(state: State, agent: Agent, launch_ids: Iterable[str]) -> None:
    for launch_id in list(launch_ids):
        if agent.demoted.pop(launch_id, None):
            state.store(KIND, launch_id, None)


def restore(state: State, launch_id: str, record: Record) -> None:
    state.agents[record["agent"]].demoted[launch_id] = record["role"]


def _borrow(messages: MutableSequence[pb.Resource], role: str) -> Resources:
    borrowed = as_revocable(resources_from_wire(messages))
    del messages[:]
    messages.extend(resources_to_wire(borrowed, role))
    return borrowed
