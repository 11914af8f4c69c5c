"""A framework's life: it subscribes, changes, loses its connection, fails over and is removed."""

from dataclasses import replace
from functools import partial

from prorata_core import limits
from prorata_core.access import ADMIN, Principal
from prorata_core.errors import Denied, Invalid, NotFound, quoted
from prorata_core.records import Record
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import master_pb2
from prorata_core.wire.scheduler_pb2 import Call, Event, OfferConstraints
from prorata_master.allocator.model import Subscription
from prorata_master.protocol.frameworks import subscriptions
from prorata_master.protocol.frameworks.subscriptions import Declarations
from prorata_master.protocol.operations import operations
from prorata_master.protocol.resources import offers
from prorata_master.protocol.state.checks import check_count, checked_id
from prorata_master.protocol.state.entities import Framework
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import executors, tasks, updates
from prorata_master.protocol.views import views


def subscribe(state: State, link: int, principal: Principal, call: Call.Subscribe) -> None:
    known = _find(state, principal, call)
    # An operator who takes over another's framework does not lend it an operator's rights.
    owner = known.principal if known and known.principal.name != principal.name else principal
    subscription, declarations = _read(state, owner, call, known)

    if known:
        framework = known
        framework.principal, framework.reregistered_at = owner, state.now
        _send_error(state, framework, "Framework failed over")
        _hang_up(state, framework)
    else:
        state.framework_parts.check(owner.name, 1, limits.FRAMEWORKS)
        state.require_store()
        framework_id = call.framework_info.id.value or state.new_id("F")
        framework = Framework(framework_id, pb.FrameworkInfo(), owner, call.key, state.now)
        _add(state, framework)
    framework.link, framework.recovered = link, False
    state.framework_links[link] = framework
    state.timers.cancel(framework)
    _apply(state, framework, call, subscription)
    _declare(state, framework, declarations)

    subscribed = Event.Subscribed(
        framework_id=framework.info.id,
        heartbeat_interval_seconds=state.settings.heartbeat_interval,
        master_info=state.info,
    )
    state.tell(framework, Event(type=Event.SUBSCRIBED, subscribed=subscribed))
    for task in framework.tasks.values():
        updates.deliver(state, task)
    for operation in framework.operations.values():
        operations.deliver(state, operation)
    state.log(f"framework {framework.id} {quoted(framework.info.name)} of {owner.name} subscribed")
    _publish(state, framework, "framework_updated" if known else "framework_added")


def update(state: State, framework: Framework, call: Call.UpdateFramework) -> None:
    if call.framework_info.id.value not in ("", framework.id):
        raise Invalid("a framework cannot change its id")
    subscription, declarations = _read(state, framework.principal, call, framework)
    left = framework.roles - subscription.roles
    offers.rescind(
        state, [offer for offer in framework.offers.values() if offer.grant.role in left]
    )
    _apply(state, framework, call, subscription)
    _declare(state, framework, declarations)
    _publish(state, framework)


def suppress(state: State, framework: Framework, call: Call.Suppress) -> None:
    chosen = subscriptions.own_roles(framework.roles, call.roles) or framework.roles
    state.allocator.suppress(framework.id, sorted(chosen))


def revive(state: State, framework: Framework, call: Call.Revive) -> None:
    chosen = subscriptions.own_roles(framework.roles, call.roles) or framework.roles
    state.allocator.revive(framework.id, sorted(chosen))


def request(state: State, framework: Framework, call: Call.Request) -> None:
    requested = subscriptions.read_requests(framework.roles, call.requests)
    declared = subscriptions.read_declarations(
        framework.roles, framework.capabilities, call.demands
    )
    _declare(state, framework, requested | declared)
    framework.requested_roles |= requested.keys() - declared.keys()


def disconnect(state: State, framework: Framework) -> None:
    """The framework's link has closed. Its tasks go on until its failover timeout."""
    _unlink(state, framework)
    state.log(f"framework {framework.id} disconnected")
    _await_return(state, framework, framework.info.failover_timeout)
    _publish(state, framework)


def tear_down_for(state: State, principal: Principal, call: master_pb2.Call.Teardown) -> None:
    framework = state.framework(call.framework_id.value)
    principal.check_owner(framework.principal.name, f"framework {framework.id}")
    _send_error(state, framework, f"Framework has been removed by {principal.name}")
    tear_down(state, framework)


def tear_down(state: State, framework: Framework) -> None:
    state.require_store()
    _hang_up(state, framework)
    _remove(state, framework, "it was torn down")


def restore(state: State, framework_id: str, record: Record) -> None:
    info = pb.FrameworkInfo.FromString(record["info"])
    owner = state.principal(record["principal"]) or Principal(record["principal"])
    framework = Framework(framework_id, info, owner, record["key"], record["registered_at"])
    framework.recovered = True
    _set_roles(state, framework, subscriptions.roles_of(info))
    framework.capabilities = subscriptions.capabilities_of(info)
    _add(state, framework)
    # It was not the framework that failed, so even one with no failover timeout gets some time.
    _await_return(state, framework, max(info.failover_timeout, state.settings.agent_timeout))


def _add(state: State, framework: Framework) -> None:
    state.frameworks[framework.id] = framework
    state.framework_parts.add(framework.principal.name, 1)
    state.allocator.set_principal_of(framework.id, framework.principal.name)


def _set_roles(state: State, framework: Framework, roles: frozenset[str]) -> None:
    """The admin's are not counted: the job queue's roles have a limit of their own."""
    if framework.principal.name != ADMIN.name:
        state.subscription_parts.add(framework.principal.name, len(roles) - len(framework.roles))
    framework.roles = roles


def _find(state: State, principal: Principal, call: Call.Subscribe) -> Framework | None:
    """The framework that this subscription takes over."""
    if framework_id := call.framework_info.id.value:
        known = state.frameworks.get(checked_id(framework_id, "framework"))
        if known:
            principal.check_owner(known.principal.name, f"framework {framework_id}")
            return known
        # An id from another cluster is welcome: it may be moving here from Mesos.
        removed = framework_id.startswith(state.id_prefix) or any(
            framework.id == framework_id for framework in state.completed_frameworks
        )
        if removed:
            raise NotFound(f"Framework has been removed: {framework_id}; subscribe without an id")
    elif call.key:
        check_count(len(call.key), limits.NAME_LENGTH, "characters in a framework's key")
        for framework in state.frameworks.values():
            if (framework.key, framework.principal.name) == (call.key, principal.name):
                return framework
    return None


def _read(
    state: State,
    principal: Principal,
    call: Call.Subscribe | Call.UpdateFramework,
    known: Framework | None,
) -> tuple[Subscription, Declarations]:
    info = call.framework_info
    if info.principal and not principal.may_touch(info.principal):
        raise Denied(f"the token is {principal.name}'s, not {quoted(info.principal)}'s; change one")
    subscription = subscriptions.read_subscription(
        info, call.suppressed_roles, call.offer_constraints
    )
    if principal.name != ADMIN.name:
        more = len(subscription.roles) - len(known.roles if known else ())
        state.subscription_parts.check(principal.name, more, limits.SUBSCRIBED_ROLES)
    for role in sorted(subscription.roles):
        principal.check_role(role)
        state.bookings.check_use(principal, role)
    capabilities = subscriptions.capabilities_of(info)
    return subscription, subscriptions.read_declarations(
        subscription.roles, capabilities, call.demands
    )


def _apply(
    state: State,
    framework: Framework,
    call: Call.Subscribe | Call.UpdateFramework,
    subscription: Subscription,
) -> None:
    info = pb.FrameworkInfo.FromString(call.framework_info.SerializeToString())
    info.id.value = framework.id
    if info != framework.info:
        framework.info = info
        record = {
            "info": info.SerializeToString(),
            "principal": framework.principal.name,
            "key": framework.key,
            "registered_at": framework.registered_at,
        }
        state.store("framework", framework.id, record)
    _set_roles(state, framework, subscription.roles)
    framework.capabilities = subscriptions.capabilities_of(info)
    framework.requested_roles &= framework.roles
    framework.constraints = OfferConstraints.FromString(call.offer_constraints.SerializeToString())
    state.allocator.set_framework(framework.id, subscription)


def _declare(state: State, framework: Framework, declarations: Declarations) -> None:
    framework.requested_roles -= declarations.keys()
    for role, demands in declarations.items():
        state.allocator.declare(framework.id, role, demands)


def _hang_up(state: State, framework: Framework) -> None:
    if (link := framework.link) is not None:
        _unlink(state, framework)
        state.close(link)


def _send_error(state: State, framework: Framework, message: str) -> None:
    state.tell(framework, Event(type=Event.ERROR, error=Event.Error(message=message)))


def _unlink(state: State, framework: Framework) -> None:
    """A framework's offers, filters and demand go with its link."""
    assert framework.link is not None
    del state.framework_links[framework.link]
    framework.link = None
    framework.requested_roles.clear()
    offers.rescind(state, framework.offers.values())
    state.allocator.remove_framework(framework.id)


def _await_return(state: State, framework: Framework, seconds: float) -> None:
    removal = partial(_remove, state, framework, "its failover timeout passed")
    wait = state.await_return if framework.recovered else state.after
    wait(min(seconds, limits.DURATION_SECONDS), framework, removal)


def _remove(state: State, framework: Framework, why: str) -> None:
    state.timers.cancel(framework)
    tasks.orphan_all(state, framework, f"its framework was removed: {why}")
    for executor in framework.executors.values():
        executors.shut_down(state, executor)
        executor.framework = None
    for operation in list(framework.operations.values()):
        operations.abandon(state, operation)
    del state.frameworks[framework.id]
    owner = framework.principal.name
    state.completed_frameworks.put(replace(framework, removed_at=state.now, executors={}), 1, owner)
    state.completed_frameworks.trim(limits.COMPLETED_FRAMEWORKS)
    state.framework_parts.add(owner, -1)
    state.allocator.set_principal_of(framework.id, None)
    _set_roles(state, framework, frozenset())
    state.store("framework", framework.id, None)
    state.log(f"framework {framework.id} removed: {why}")
    state.publish("framework_removed", lambda: {"framework_info": framework.info}, owner)


def _publish(state: State, framework: Framework, name: str = "framework_updated") -> None:
    owner = framework.principal.name
    state.publish(name, lambda: {"framework": views.framework(state, framework)}, owner)
