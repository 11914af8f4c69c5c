"""Tasks that were launched as borrowers, and became firm when their role's quota had room.

An agent keeps each as it was launched. So a promotion is stored, and applied again whenever the
master learns of the task from its agent.
"""

from collections.abc import Iterable

from prorata_core.records import Record
from prorata_core.resources.messages import resources_to_wire
from prorata_master.allocator.model import Grant
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.state.entities import Agent, Task
from prorata_master.protocol.state.state import State

KIND = "promotion"


def record(state: State, promoted: Iterable[Grant]) -> None:
    """The allocator has made these grants firm."""
    for task in dict.fromkeys(map(state.holder, promoted)):
        assert isinstance(task, Task)
        task.agent.promoted.add(task.record.launch_id)
        state.store(KIND, task.record.launch_id, {"agent": task.agent.id})
        apply_to_task(task)
        ledger.change_terms(state, task, borrowed=False)
        state.log(f"task {task.id} of {task.record.framework_id.value} is no longer borrowed")


def apply_to_task(task: Task) -> None:
    if task.record.launch_id in task.agent.promoted:
        task.resources = task.resources.relabel(lambda kind: kind._replace(revocable=False))
        del task.record.resources[:]
        task.record.resources.extend(resources_to_wire(task.resources, task.role))
        if task.record.leased_as_borrower:
            task.record.ClearField("lease_seconds")
            task.gone_at = None


def forget(state: State, agent: Agent, launch_ids: Iterable[str]) -> None:
    for launch_id in sorted(agent.promoted.intersection(launch_ids)):
        agent.promoted.remove(launch_id)
        state.store(KIND, launch_id, None)


def restore(state: State, launch_id: str, stored: Record) -> None:
    state.agents[stored["agent"]].promoted.add(launch_id)
