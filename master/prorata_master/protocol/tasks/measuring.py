"""What running tasks have used so far. Their agents are asked each time, and nothing is kept."""

from functools import partial

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.errors import quoted
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.protocol.state.checks import check_count
from prorata_master.protocol.state.entities import Agent, Measurement
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import older_agents

_PATIENCE_SECONDS = 0.5


def ask(state: State, request: int, principal: Principal, call: Call.MeasureTasks) -> None:
    """The reply goes out once all have answered, or soon without those that have not."""
    framework = state.frameworks.get(call.framework_id.value)
    owner = framework.principal.name if framework else ""
    principal.check_owner(owner, f"framework {quoted(call.framework_id.value)}")
    check_count(len(call.task_ids), limits.MEASURED_TASKS, "tasks to measure")
    tasks, measurement = framework.tasks if framework else {}, Measurement(request)
    for task in filter(None, map(tasks.get, dict.fromkeys(call.task_ids))):
        agent, launch_id = task.agent, task.record.launch_id
        if not task.ended and agent.link is not None and older_agents.can_measure(agent):
            measurement.awaited[agent.id, launch_id] = task.id
            state.measurements.setdefault((agent.id, launch_id), {})[request] = measurement
            state.order(agent, Order(measure=Order.Measure(launch_id=launch_id)))
    if measurement.awaited:
        state.after(_PATIENCE_SECONDS, ("measure", request), partial(_reply, state, measurement))
    else:
        _reply(state, measurement)


def answer(state: State, agent: Agent, report: Report.Measured) -> None:
    key = agent.id, report.launch_id
    for measurement in state.measurements.pop(key, {}).values():
        task_id = measurement.awaited.pop(key)
        if report.HasField("used"):
            measurement.used[task_id] = report.used
        if not measurement.awaited:
            _reply(state, measurement)


def _reply(state: State, measurement: Measurement) -> None:
    for key in measurement.awaited:
        del state.measurements[key][measurement.request]
        if not state.measurements[key]:
            del state.measurements[key]
    state.timers.cancel(("measure", measurement.request))
    found = Response.MeasureTasks(used=measurement.used)
    state.reply(measurement.request, Response(type=Response.MEASURE_TASKS, measure_tasks=found))
