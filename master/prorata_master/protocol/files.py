"""Reading sandboxes: the master asks the agent, so that agents need no port open to users."""

from functools import partial

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.errors import Invalid, NotFound, ProrataError, Unavailable, quoted
from prorata_core.refusals import refusal_from_wire
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.protocol.entities import Agent
from prorata_master.protocol.state import State

_TIMEOUT_SECONDS = 15.0


def ask(state: State, request: int, principal: Principal, call: Call) -> None:
    """The reply goes out when the agent answers."""
    listing = call.type == Call.LIST_FILES
    body = call.list_files if listing else call.read_file
    agent = _find_agent(state, principal, body.sandbox)
    if agent.link is None:
        raise NotFound(f"the sandbox is on agent {agent.id}, which is {agent.presence}")
    length = call.read_file.length if call.read_file.HasField("length") else limits.FILE_READ_BYTES
    question = Order.FileQuestion(
        request=request,
        framework_id=body.sandbox.framework_id.value,
        task_id=body.sandbox.task_id.value,
        path=body.path,
        list=listing,
        offset=call.read_file.offset,
        length=min(length, limits.FILE_READ_BYTES),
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
        content = Response.ReadFile(size=report.size, data=report.data)
        outcome = Response(type=Response.READ_FILE, read_file=content)
    _reply(state, report.request, outcome)


def fail_all(state: State, agent: Agent) -> None:
    for request, (asked, _) in list(state.file_requests.items()):
        if asked is agent:
            _reply(state, request, Unavailable(f"agent {agent.id} disconnected; try again"))


def _reply(state: State, request: int, outcome: Response | ProrataError) -> None:
    del state.file_requests[request]
    state.timers.cancel(("file", request))
    state.reply(request, outcome)


def _find_agent(state: State, principal: Principal, sandbox: Call.Sandbox) -> Agent:
    framework_id, task_id = sandbox.framework_id.value, sandbox.task_id.value
    if not framework_id or not task_id:
        raise Invalid("the master has no files of its own; name a task in `sandbox`")
    framework = state.frameworks.get(framework_id)
    known = framework or next((f for f in state.completed_frameworks if f.id == framework_id), None)
    principal.check_owner(known.principal.name if known else "", f"task {quoted(task_id)}")
    if sandbox.agent_id.value:
        return state.agent(sandbox.agent_id.value)
    if framework and task_id in framework.tasks:
        return framework.tasks[task_id].agent
    for _, record in reversed(state.completed_tasks):
        if (record.framework_id.value, record.task_id.value) == (framework_id, task_id):
            return state.agent(record.agent_id.value)
    raise NotFound(f"no task {quoted(task_id)} is remembered; name its agent too")
