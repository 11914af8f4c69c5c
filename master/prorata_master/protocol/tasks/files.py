"""Reading sandboxes: the master asks the agent, so that agents need no port open to users."""

from functools import partial

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.errors import Invalid, NotFound, ProrataError, Unavailable, quoted
from prorata_core.refusals import refusal_from_wire
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_core.wire.master_pb2 import Call, Response
from prorata_core.wire.scheduler_pb2 import Event
from prorata_master.protocol.state.entities import Agent, Capability
from prorata_master.protocol.state.state import State

_TIMEOUT_SECONDS = 15.0


def ask(state: State, request: int, principal: Principal, call: Call) -> None:
    """The reply goes out when the agent answers."""
    listing = call.type == Call.LIST_FILES
    body = call.list_files if listing else call.read_file
    # Who copies output must tell an agent that is away from one that has nothing.
    absence = Unavailable if call.read_file.as_written else NotFound
    agent_id = _find_agent_id(state, principal, body.sandbox)
    agent = state.agents.get(agent_id)
    if agent is None or agent.link is None:
        where = agent.presence if agent else "not known"
        raise absence(f"the sandbox is on agent {quoted(agent_id)}, which is {where}")
    length = call.read_file.length if call.read_file.HasField("length") else limits.FILE_READ_BYTES
    question = Order.FileQuestion(
        request=request,
        framework_id=body.sandbox.framework_id.value,
        task_id=body.sandbox.task_id.value,
        path=body.path,
        list=listing,
        offset=call.read_file.offset,
        length=min(length, limits.FILE_READ_BYTES),
        as_written=call.read_file.as_written,
    )
    state.order(agent, Order(file_question=question))
    state.file_requests[request] = agent, listing
    silence = Unavailable(f"agent {agent.id} did not answer; try again")
    state.after(_TIMEOUT_SECONDS, ("file", request), partial(_reply, state, request, silence))


def answer(state: State, agent: Agent, report: Report.FileAnswer) -> None:
    asked, listing = state.file_requests.get(report.request, (None, False))
    if asked is not agent:
        return
    outcome: Response | ProrataError
    if report.HasField("refusal"):
        outcome = refusal_from_wire(report.refusal)
    elif listing:
        entries = Response.ListFiles(file_infos=report.entries)
        outcome = Response(type=Response.LIST_FILES, list_files=entries)
    else:
        content = Response.ReadFile(
            size=report.size, data=report.data, skipped=report.skipped or None
        )
        outcome = Response(type=Response.READ_FILE, read_file=content)
    _reply(state, report.request, outcome)


def announce_output(state: State, agent: Agent, report: Report.Output) -> None:
    task = agent.tasks.get(report.launch_id)
    if task and task.framework and task.framework.can(Capability.OUTPUT_EVENTS):
        output = Event.Output(task_id=task.record.task_id, sizes=report.sizes)
        state.tell(task.framework, Event(type=Event.OUTPUT, output=output))


def fail_all(state: State, agent: Agent) -> None:
    for request, (asked, _) in list(state.file_requests.items()):
        if asked is agent:
            _reply(state, request, Unavailable(f"agent {agent.id} disconnected; try again"))


def _reply(state: State, request: int, outcome: Response | ProrataError) -> None:
    del state.file_requests[request]
    state.timers.cancel(("file", request))
    state.reply(request, outcome)


def _find_agent_id(state: State, principal: Principal, sandbox: Call.Sandbox) -> str:
    framework_id, task_id = sandbox.framework_id.value, sandbox.task_id.value
    if not framework_id or not task_id:
        raise Invalid("the master has no files of its own; name a task in `sandbox`")
    framework = state.frameworks.get(framework_id)
    known = framework or next((f for f in state.completed_frameworks if f.id == framework_id), None)
    principal.check_owner(known.principal.name if known else "", f"task {quoted(task_id)}")
    if sandbox.agent_id.value:
        return sandbox.agent_id.value
    if framework and task_id in framework.tasks:
        return framework.tasks[task_id].agent.id
    for record in (ended.record for ended in reversed(state.completed_tasks)):
        if (record.framework_id.value, record.task_id.value) == (framework_id, task_id):
            return record.agent_id.value
    raise NotFound(f"no task {quoted(task_id)} is remembered; name its agent too")
