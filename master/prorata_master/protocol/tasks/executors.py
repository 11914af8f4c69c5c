"""Custom executors: processes of a framework's own that run its tasks on one agent."""

from prorata_core.resources import Resources
from prorata_core.wire import agent_link_pb2
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.resources import allocations
from prorata_master.protocol.state.entities import Agent, Executor, Framework
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import demotions


def add(
    state: State,
    agent: Agent,
    framework: Framework | None,
    record: agent_link_pb2.Executor,
    resources: Resources,
) -> Executor:
    resources = demotions.apply_to_executor(agent, record) or resources
    framework_id = record.info.framework_id.value
    grant = state.allocator.record_task(
        framework_id, record.role, agent.id, resources, now=state.steady
    )
    executor = Executor(record, agent, framework, grant)
    agent.executors[record.launch_id] = agent.pool.holders[grant] = executor
    if framework:
        framework.executors[agent.id, executor.id] = executor
    ledger.open_executor(state, executor, resources)
    return executor


def remove(state: State, executor: Executor) -> None:
    del executor.agent.executors[executor.record.launch_id]
    if executor.framework:
        del executor.framework.executors[executor.agent.id, executor.id]
    allocations.release(state, executor.grant)
    state.end_task_token(executor.record.principal, executor.record.launch_id)


def ended(state: State, agent: Agent, report: Report.ExecutorEnded) -> None:
    if executor := agent.executors.get(report.launch_id):
        remove(state, executor)
        ledger.end_executor(state, agent, report)
        demotions.forget(state, agent, [report.launch_id])
        failure = Event.Failure(
            agent_id=agent.info.id, executor_id=executor.record.info.executor_id
        )
        if report.HasField("exit_code"):
            failure.status = (report.exit_code & 0xFF) << 8  # Mesos sends a wait status
        state.tell(executor.framework, Event(type=Event.FAILURE, failure=failure))


def shut_down(state: State, executor: Executor) -> None:
    order = Order.ShutdownExecutor(launch_id=executor.record.launch_id)
    state.order(executor.agent, Order(shutdown_executor=order))


def shut_down_on_request(state: State, framework: Framework, call: Call.Shutdown) -> None:
    if executor := framework.executors.get((call.agent_id.value, call.executor_id.value)):
        shut_down(state, executor)


def pass_to_executor(state: State, framework: Framework, call: Call.Message) -> None:
    if executor := framework.executors.get((call.agent_id.value, call.executor_id.value)):
        message = Order.FrameworkMessage(launch_id=executor.record.launch_id, data=call.data)
        state.order(executor.agent, Order(framework_message=message))


def pass_to_framework(state: State, agent: Agent, report: Report.ExecutorMessage) -> None:
    if executor := agent.executors.get(report.launch_id):
        message = Event.Message(
            agent_id=agent.info.id, executor_id=executor.record.info.executor_id, data=report.data
        )
        state.tell(executor.framework, Event(type=Event.MESSAGE, message=message))
