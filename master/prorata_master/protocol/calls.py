"""Which rule answers which call. Each raises a `ProrataError`, having changed nothing, or works."""

from collections.abc import Callable, Hashable
from typing import Any

from google.protobuf.message import Message

from prorata_core import __version__, audit, limits
from prorata_core.access import Principal
from prorata_core.errors import Denied, Invalid, ProrataError, Unsupported, quoted
from prorata_core.pieces import Pieces
from prorata_core.wire import bookings_pb2, master_pb2, scheduler_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Report
from prorata_core.wire.master_pb2 import Response
from prorata_core.wire.principals_pb2 import AuditLog, AuditQuery
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.agents import agents, membership
from prorata_master.protocol.frameworks import frameworks, what_if
from prorata_master.protocol.operations import accept, operations, volumes
from prorata_master.protocol.principals import accounts, settings_file
from prorata_master.protocol.resources import offers, pools, roles
from prorata_master.protocol.state.checks import check_count, check_present, check_well_formed
from prorata_master.protocol.state.entities import Agent, Framework
from prorata_master.protocol.state.events import (
    AgentReported,
    Event,
    FrameworkCalled,
    OperatorCalled,
    Send,
)
from prorata_master.protocol.state.long_calls import CallFailed
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import (
    executors,
    files,
    leases,
    measuring,
    reconciliation,
    tasks,
    time_limits,
    updates,
)
from prorata_master.protocol.views import health, metrics, role_views, views

_Scheduler = scheduler_pb2.Call
_Operator = master_pb2.Call
_Fill = Callable[[State, Principal, _Operator, Any], Pieces[None]]

# Each call's body is the field that is named like its type.
_SCHEDULER_CALLS: dict[int, Callable[[State, Framework, Any], None]] = {
    _Scheduler.ACCEPT: accept.accept,
    _Scheduler.DECLINE: offers.decline,
    _Scheduler.ACKNOWLEDGE: updates.acknowledge,
    _Scheduler.REQUEST: frameworks.request,
    _Scheduler.REVIVE: frameworks.revive,
    _Scheduler.SUPPRESS: frameworks.suppress,
    _Scheduler.UPDATE_FRAMEWORK: frameworks.update,
    _Scheduler.KILL: tasks.kill_on_request,
    _Scheduler.UPDATE_TASK: time_limits.update_on_request,
    _Scheduler.MESSAGE: executors.pass_to_executor,
    _Scheduler.SHUTDOWN: executors.shut_down_on_request,
    _Scheduler.ACKNOWLEDGE_OPERATION_STATUS: operations.acknowledge,
    _Scheduler.RECONCILE_OPERATIONS: operations.reconcile,
}
_BODY_FIELDS = {n: name.lower() for name, n in _Scheduler.Type.items() if n in _SCHEDULER_CALLS}
_BODY_OPTIONAL = {_Scheduler.REVIVE, _Scheduler.SUPPRESS}

# Each decides what the caller sees. The answer is the Response field that is named like the type.
_QUERIES: dict[int, Callable[[State, Principal, _Operator], Message]] = {
    _Operator.GET_HEALTH: lambda s, p, c: Response.GetHealth(healthy=not health.problems(s)),
    _Operator.GET_VERSION: lambda s, p, c: Response.GetVersion(
        version_info=pb.VersionInfo(version=__version__)
    ),
    _Operator.GET_PRINCIPAL: lambda s, p, c: p.to_wire(),
    _Operator.GET_PRINCIPALS: lambda s, p, c: accounts.listing(s, p, c.get_principals),
    _Operator.GET_AUDIT: lambda s, p, c: _allow_audit(p, c.get_audit),
    _Operator.GET_USAGE: lambda s, p, c: ledger.begin_reading(s, c.get_usage),
    _Operator.GET_MASTER: lambda s, p, c: views.master(s),
}

# These grow with the cluster, so they fill that field in piece by piece.
_LONG_QUERIES: dict[int, _Fill] = {
    _Operator.GET_METRICS: lambda s, p, c, view: metrics.metrics(s, view),
    _Operator.GET_STATE: lambda s, p, c, view: views.whole_state(s, p, view),
    _Operator.GET_AGENTS: lambda s, p, c, view: views.agents(s, view),
    _Operator.GET_FRAMEWORKS: lambda s, p, c, view: views.frameworks(s, p, view),
    _Operator.GET_EXECUTORS: lambda s, p, c, view: views.executors(s, p, view),
    _Operator.GET_OPERATIONS: lambda s, p, c, view: views.operations(s, p, view),
    _Operator.GET_TASKS: lambda s, p, c, view: views.tasks(s, p, c.get_tasks, view),
    _Operator.GET_PROVIDERS: lambda s, p, c, view: views.providers(s, view),
    _Operator.GET_VOLUMES: lambda s, p, c, view: views.volumes(s, p, view),
    _Operator.GET_DEMAND: lambda s, p, c, view: views.demand(s, view),
    _Operator.GET_ROLE_TREE: lambda s, p, c, view: role_views.tree(s, p, c.get_role_tree, view),
    _Operator.GET_ROLES: lambda s, p, c, view: role_views.mesos_roles(s, view),
    _Operator.GET_WEIGHTS: lambda s, p, c, view: role_views.weights(s, view),
    _Operator.GET_QUOTA: lambda s, p, c, view: role_views.quota(s, view),
    _Operator.EXPLAIN: lambda s, p, c, view: (
        what_if.explain(s, p, c.explain.what_if, view)
        if c.explain.what_if
        else role_views.explain(s, p, c.explain, view)
    ),
    _Operator.BOOKINGS: lambda s, p, c, view: _call_bookings(s, p, c.bookings, view),
}
_BOOKING_QUERIES = bookings_pb2.Call.GET, bookings_pb2.Call.LIST

# These decide for themselves whom they serve.
_OWNERS_CHANGES: dict[int, Callable[[State, Principal, Any], None]] = {
    _Operator.TEARDOWN: frameworks.tear_down_for,
    _Operator.CREATE_NAMED_VOLUME: volumes.create_named,
    _Operator.DESTROY_NAMED_VOLUME: volumes.destroy_named,
    _Operator.ADD_PRINCIPAL: accounts.add,
    _Operator.UPDATE_PRINCIPAL: accounts.update,
    _Operator.ROTATE_TOKEN: accounts.rotate,
    _Operator.REMOVE_PRINCIPAL: accounts.remove,
}

# So do these, which are safe to repeat as they are.
_SETTINGS_CHANGES: dict[int, Callable[[State, Principal, Any], Message | None]] = {
    _Operator.APPLY_PRINCIPALS: settings_file.apply,
    _Operator.UPDATE_ROLES: roles.update,
    _Operator.UPDATE_WEIGHTS: roles.update_weights,
    _Operator.UPDATE_QUOTA: roles.update_quota,
    _Operator.SET_QUOTA: roles.set_quota,
    _Operator.REMOVE_QUOTA: roles.remove_quota,
}

_OPERATORS_CHANGES: dict[int, Callable[[State, Any], Message | None]] = {
    _Operator.DRAIN_AGENT: membership.drain,
    _Operator.DEACTIVATE_AGENT: membership.deactivate,
    _Operator.REACTIVATE_AGENT: membership.reactivate,
    _Operator.MARK_AGENT_GONE: membership.mark_gone,
    _Operator.RETIRE_AGENT: membership.retire,
}
_CHANGES = {*_OWNERS_CHANGES, *_SETTINGS_CHANGES, *_OPERATORS_CHANGES, *volumes.OPERATION_CALLS}
# These write their own entries in the audit log, which keeps tokens' digests out of it.
_SELF_AUDITED = {_Operator.ADD_PRINCIPAL, _Operator.ROTATE_TOKEN, _Operator.APPLY_PRINCIPALS}


def from_framework(state: State, event: FrameworkCalled) -> None:
    call = event.call
    check_well_formed(call)
    framework = state.framework_links.get(event.link)
    if framework is None:
        if call.type != _Scheduler.SUBSCRIBE:
            raise Denied("the framework is not subscribed; send SUBSCRIBE first")
        check_present(call, "subscribe")
        frameworks.subscribe(state, event.link, event.principal, call.subscribe)
        return
    event.principal.check_owner(framework.principal.name, "the framework")
    if call.framework_id.value not in ("", framework.id):
        raise Invalid(
            f"this subscription is {framework.id}'s, not {quoted(call.framework_id.value)}'s"
        )
    if field := _BODY_FIELDS.get(call.type):
        if call.type not in _BODY_OPTIONAL:
            check_present(call, field)
        _SCHEDULER_CALLS[call.type](state, framework, getattr(call, field))
    elif call.type == _Scheduler.RECONCILE:
        check_present(call, "reconcile")
        work = reconciliation.reconcile(state, framework, call.reconcile)
        state.long_calls.begin(event.link, event.link, _traced(event, work))
    elif call.type == _Scheduler.TEARDOWN:
        frameworks.tear_down(state, framework)
    elif call.type == _Scheduler.SUBSCRIBE:
        raise Invalid("the framework is subscribed already; use UPDATE_FRAMEWORK")
    else:
        raise _not_supported(_Scheduler.Type.Name(call.type))


def from_operator(state: State, event: OperatorCalled) -> None:
    call, principal = event.call, event.principal
    check_well_formed(call)
    name = _Operator.Type.Name(call.type)
    if call.type in _QUERIES:
        state.reply(event.request, _response(name, _QUERIES[call.type](state, principal, call)))
    elif call.type == _Operator.BOOKINGS and call.bookings.type not in _BOOKING_QUERIES:
        state.bookings.enqueue(principal, _traced(event, _answer(state, event)))
    elif call.type in _LONG_QUERIES:
        state.long_calls.begin(_lane(event), event.request, _traced(event, _answer(state, event)))
    elif call.type == _Operator.UPDATE_ROLES and call.update_roles.from_file:
        work = _answer(state, event, _apply_role_file)
        state.long_calls.begin(_lane(event), event.request, _traced(event, work))
    elif call.type in _CHANGES:
        state.reply(event.request, _response(name, _change(state, principal, call)))
    elif call.type in (_Operator.READ_FILE, _Operator.LIST_FILES):
        files.ask(state, event.request, principal, call)
    elif call.type == _Operator.MEASURE_TASKS:
        measuring.ask(state, event.request, principal, call.measure_tasks)
    elif call.type == _Operator.SUBSCRIBE:
        _watch(state, event)
    else:
        raise _not_supported(name)


def from_agent(state: State, event: AgentReported) -> None:
    report = event.report
    if not event.principal.agent:
        raise Denied(f"{event.principal.name} may not register as an agent; that takes their token")
    check_well_formed(report)
    agent, kind = state.agent_links.get(event.link), report.WhichOneof("report")
    if agent is None:
        if kind != "register":
            raise Invalid("the agent is not registered")
        agents.register(state, event.link, report.register)
        agent = state.agent_links[event.link]
    else:
        _from_registered_agent(state, agent, kind, report)
    membership.finish_drain(state, agent)


def _from_registered_agent(state: State, agent: Agent, kind: str | None, report: Report) -> None:
    if kind == "update":
        tasks.apply_update(state, agent, report.update)
    elif kind == "clock":
        leases.read_clock(state, agent, report.clock)
    elif kind == "providers":
        pools.set_providers(state, agent, pools.read_providers(report.providers.providers))
        operations.dispatch_pending(state)
    elif kind == "total":
        agents.set_total(state, agent, report.total)
    elif kind == "operation_ended":
        operations.ended(state, agent, report.operation_ended)
    elif kind == "executor_ended":
        executors.ended(state, agent, report.executor_ended)
    elif kind == "executor_message":
        executors.pass_to_framework(state, agent, report.executor_message)
    elif kind == "output":
        files.announce_output(state, agent, report.output)
    elif kind == "file_answer":
        files.answer(state, agent, report.file_answer)
    elif kind == "measured":
        measuring.answer(state, agent, report.measured)


def _change(
    state: State,
    principal: Principal,
    call: _Operator,
    apply: Callable[[], Message | None] | None = None,
) -> Message | None:
    field = _Operator.Type.Name(call.type).lower()
    action = field.replace("_", " ")
    if call.type not in _OWNERS_CHANGES and call.type not in _SETTINGS_CHANGES:
        principal.check_operator(action)
    check_present(call, field)
    check_count(len(call.request_id), limits.NAME_LENGTH, "characters in a request's id")
    request_id = call.request_id and f"{principal.name}/{call.request_id}"
    if request_id in state.applied_requests:
        return None
    state.require_store()
    state.audited.check(principal, state.now)
    body, writes_before = getattr(call, field), state.write_count
    answer = apply() if apply else _apply(state, principal, call, body)
    if state.write_count > writes_before and call.type not in _SELF_AUDITED:
        state.audit(principal, action, audit.describe(body))
    if request_id and call.type not in _SETTINGS_CHANGES and call.type not in _OPERATORS_CHANGES:
        state.remember_request(request_id)
    return answer


def _apply(state: State, principal: Principal, call: _Operator, body: Message) -> Message | None:
    if call.type in _OPERATORS_CHANGES:
        return _OPERATORS_CHANGES[call.type](state, body)
    if call.type in _SETTINGS_CHANGES:
        return _SETTINGS_CHANGES[call.type](state, principal, body)
    if call.type in _OWNERS_CHANGES:
        _OWNERS_CHANGES[call.type](state, principal, body)
    else:
        volumes.apply_call(state, principal, call)
    return None


def _lane(event: OperatorCalled) -> Hashable:
    """A caller's like calls wait for one another, and a narrowed one for none that is whole."""
    call = event.call
    fields = tuple(field.number for field, _ in call.ListFields())
    return event.principal.name, call.type, call.bookings.type, fields


def _traced(event: Event, work: Pieces[None]) -> Pieces[None]:
    """A bug in it is laid to its call, whichever step it comes out in."""
    try:
        yield from work
    except Exception as error:
        raise CallFailed(event) from error


def _answer(state: State, event: OperatorCalled, fill: _Fill | None = None) -> Pieces[None]:
    call, name = event.call, _Operator.Type.Name(event.call.type)
    response = Response(type=Response.Type.Value(name))
    view = getattr(response, name.lower())
    view.SetInParent()
    try:
        yield from (fill or _LONG_QUERIES[call.type])(state, event.principal, call, view)
    except ProrataError as error:
        state.counters["calls_refused"] += 1
        state.reply(event.request, error)
    else:
        state.reply(event.request, response)


def _apply_role_file(
    state: State, principal: Principal, call: _Operator, view: Response.UpdateRoles
) -> Pieces[None]:
    """It is read and answered in pieces. One piece between those changes all or nothing."""
    entries = yield from roles.read_file(principal, call.update_roles)
    changed: list[master_pb2.RoleConfig] = []
    _change(state, principal, call, lambda: changed.extend(roles.apply_file(state, entries)))
    yield
    view.warnings.extend(roles.warnings(state))
    for config in changed:
        view.changed.append(config)
        yield


def _call_bookings(
    state: State, principal: Principal, call: bookings_pb2.Call, view: bookings_pb2.Response
) -> Pieces[None]:
    is_change = call.type not in _BOOKING_QUERIES
    if is_change:
        state.audited.check(principal, state.now)
    view.CopyFrom((yield from state.bookings.execute(principal, call)))
    if is_change:
        detail = (
            f"name={call.name}" if call.type == call.CANCEL else audit.describe(call.definition)
        )
        state.audit(principal, f"{call.Type.Name(call.type).lower()} booking", detail)


def _allow_audit(principal: Principal, query: AuditQuery) -> AuditLog:
    """The entries are in the store, and the engine fills them in."""
    audit.check_query(principal, query)
    return AuditLog()


def _response(name: str, body: Message | None) -> Response:
    response = Response()
    if body is not None:
        response.type = Response.Type.Value(name)
        getattr(response, name.lower()).CopyFrom(body)
    return response


def _watch(state: State, event: OperatorCalled) -> None:
    link, principal = event.request, event.principal
    state.watcher_parts.check(principal.name, 1, limits.WATCHERS)
    state.watcher_parts.add(principal.name, 1)
    state.watchers[link], state.events_held[link] = principal, []
    state.long_calls.begin(_lane(event), link, _traced(event, _greet(state, link, principal)))


def _greet(state: State, link: int, principal: Principal) -> Pieces[None]:
    """Send a watcher what existed when this began, and then all that has happened since."""
    state.events_held[link].clear()
    event = master_pb2.Event(type=master_pb2.Event.SUBSCRIBED)
    event.subscribed.heartbeat_interval_seconds = state.settings.heartbeat_interval
    yield from views.whole_state(state, principal, event.subscribed.get_state)
    state.effects.outputs += Send(link, event), *state.events_held.pop(link)


def _not_supported(name: str) -> Exception:
    if name == "UNKNOWN":
        return Invalid("the call has no type, or one that this master does not know")
    return Unsupported(f"{name} is not supported")
