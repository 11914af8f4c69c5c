"""Changing the time limit of a task that has been launched. Its agent stores and enforces it."""

from prorata_core.demands import check_duration
from prorata_core.errors import Unsupported
from prorata_core.wire.agent_link_pb2 import Order
from prorata_core.wire.scheduler_pb2 import Call
from prorata_master.protocol.resources import allocations
from prorata_master.protocol.state.entities import Framework, Task
from prorata_master.protocol.state.state import State


def update_on_request(state: State, framework: Framework, call: Call.UpdateTask) -> None:
    seconds = call.max_completion_time.nanoseconds / 1e9
    check_duration(seconds, "max_completion_time")
    task = framework.tasks.get(call.task_id.value)
    if task is None or task.ended:
        return
    if task.record.HasField("executor_id"):
        raise Unsupported("the time limit of an executor's task cannot be changed")
    if seconds != task.record.duration_seconds:
        task.record.duration_seconds = seconds
        for grant in task.grants.values():
            state.allocator.set_duration(grant, seconds)
        if task.stored:
            allocations.store(state, task)
    tell_agent(state, task)


def tell_agent(state: State, task: Task) -> None:
    limit = Order.TimeLimit(launch_id=task.record.launch_id, seconds=task.record.duration_seconds)
    state.order(task.agent, Order(time_limit=limit))
