"""Launching tasks on accepted offers. One that is invalid or does not fit takes nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from prorata_core.errors import Conflict, Invalid, ProrataError, Unsupported, quoted
from prorata_core.resources import Resources, format_resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.units import MILLI, format_amount
from prorata_core.wire import agent_link_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order
from prorata_master.allocator.model import Demand
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.resources import allocations, offers, pools
from prorata_master.protocol.resources.accepted_offers import AcceptedOffers
from prorata_master.protocol.state.entities import (
    Agent,
    Capability,
    Executor,
    Framework,
    Offer,
    Task,
)
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import (
    executors,
    leases,
    older_agents,
    owners,
    prefetch,
    quarantine,
    refusals,
    tasks,
)
from prorata_master.protocol.tasks.task_checks import (
    check_executor,
    check_same_executor,
    check_task,
)


@dataclass(slots=True)
class _Launch:
    """One task, or a group, that has passed every check."""

    agent: Agent
    owner: agent_link_pb2.Owner
    tasks: list[tuple[pb.TaskInfo, Resources]]
    executor_info: pb.ExecutorInfo | None = None
    executor_resources: Resources | None = None
    """This is set if the executor is yet to be started."""


def task(state: State, accepted: AcceptedOffers, info: pb.TaskInfo) -> None:
    if info.HasField("executor"):
        _launch(state, accepted, [info], info.executor, in_group=False)
    elif leader := accepted.leader_for(info.resources):
        _follow(state, accepted, info, leader)
    else:
        _launch(state, accepted, [info], None, in_group=False)


def group(
    state: State, accepted: AcceptedOffers, operation: pb.Offer.Operation.LaunchGroup
) -> None:
    if operation.task_group.tasks:
        _launch(state, accepted, operation.task_group.tasks, operation.executor, in_group=True)


def _launch(
    state: State,
    accepted: AcceptedOffers,
    infos: Sequence[pb.TaskInfo],
    executor_info: pb.ExecutorInfo | None,
    *,
    in_group: bool,
) -> None:
    try:
        launch = _checked(state, accepted, infos, executor_info, in_group)
    except ProrataError as error:
        refusals.turn_down(state, accepted.framework, infos, error, in_group=in_group)
        return
    order = Order()
    order.launch.group = in_group
    order.launch.owner.CopyFrom(launch.owner)
    if launch.executor_info:
        executor = _executor_for(state, accepted, launch).record
        order.launch.executor.CopyFrom(executor)
        order.launch.start_executor = launch.executor_resources is not None
        order.launch.framework_info.CopyFrom(accepted.framework.info)
        if order.launch.start_executor:
            token = owners.token_for(state, launch.owner, launch.agent.id, executor.launch_id)
            order.launch.executor_token = token
    for info, resources in launch.tasks:
        started = _start(state, accepted, launch, info, resources)
        item = _add_to_order(state, order.launch, info, started)
        if launch.executor_info:
            _fill_in(item.info, started.record)
    state.usage_changed[launch.agent.id] = None
    state.order(launch.agent, order)


def _follow(state: State, accepted: AcceptedOffers, info: pb.TaskInfo, leader: Task) -> None:
    """Launch a command that is to wait for the resources of another, which have been checked."""
    framework, agent, resources = accepted.framework, leader.agent, leader.resources
    try:
        owner = owners.owner_of(state, framework, [info])
        check_task(info, in_group=False)
        _check_ids(framework, agent, info)
        older_agents.check(state, framework, agent, owner, [(info, resources)])
    except ProrataError as error:
        refusals.turn_down(state, framework, [info], error, in_group=False)
        return
    offer, record = accepted.take_place_of_leader()
    follower = Task(record, resources, agent, framework)
    _describe(state, accepted, follower, info, owner, is_command=True)
    prefetch.launched(state, follower, offer, leader)
    accepted.let_lead(follower)
    _add(state, accepted, follower, info, owner, f"behind {record.follows}")
    order = Order()
    order.launch.owner.CopyFrom(owner)
    _add_to_order(state, order.launch, info, follower)
    state.order(agent, order)


def _add_to_order(
    state: State, order: Order.Launch, info: pb.TaskInfo, task: Task
) -> Order.Launch.Item:
    record, item = task.record, order.items.add()
    item.info.CopyFrom(info)
    item.task.CopyFrom(record)
    item.token = owners.token_for(state, order.owner, task.agent.id, record.launch_id)
    if record.lease_seconds:
        order.leased_at = leases.agents_time(state, task.agent)
    if record.duration_seconds:
        item.info.max_completion_time.nanoseconds = math.ceil(record.duration_seconds * 1e9)
    return item


def _fill_in(info: pb.TaskInfo, record: pb.Task) -> None:
    """An executor may count on what Mesos's master adds to a task, whatever its framework sent."""
    del info.resources[:]
    info.resources.extend(record.resources)
    if info.HasField("executor"):
        info.executor.framework_id.CopyFrom(record.framework_id)


def _checked(
    state: State,
    accepted: AcceptedOffers,
    infos: Sequence[pb.TaskInfo],
    executor_info: pb.ExecutorInfo | None,
    in_group: bool,
) -> _Launch:
    if accepted.agent is None:
        raise Invalid("a task needs an agent; accept one's offer together with the provider's")
    launch = _Launch(accepted.agent, owners.owner_of(state, accepted.framework, infos), [])
    is_repeated = len({info.task_id.value for info in infos}) < len(infos)
    for info in infos:
        check_task(info, in_group=in_group)
        if in_group and executor_info and info.HasField("executor"):
            check_same_executor(info, executor_info, accepted.framework.id)
        _check_ids(accepted.framework, launch.agent, info, is_repeated=is_repeated)
        resources = _read_resources(state, launch.agent, info.resources, alone=not executor_info)
        launch.tasks.append((info, resources))
    wanted = [resources for _, resources in launch.tasks]
    if not all(wanted):
        raise Invalid("the task uses no resources; give it some of its offer")
    if executor_info:
        _check_executor(state, accepted.framework, launch, executor_info, in_group)
        wanted.append(launch.executor_resources or Resources())
        if not _runs_commands(launch) and any(i.HasField("rerun_after_seconds") for i in infos):
            raise Unsupported("only a command can be held to a lease; give it no rerun_after")
        if accepted.duration and not _runs_commands(launch):
            raise Unsupported("only a command can be held to a demand's duration; declare none")
    total = wanted[0] if len(wanted) == 1 else _sum_of_distinct(wanted)
    accepted.check_holds(total, "the task")
    _check_devices(state, launch.agent, total)
    older_agents.check(state, accepted.framework, launch.agent, launch.owner, launch.tasks)
    return launch


def _check_ids(
    framework: Framework, agent: Agent, info: pb.TaskInfo, *, is_repeated: bool = False
) -> None:
    if is_repeated or info.task_id.value in framework.tasks:
        raise Conflict(f"the task id {quoted(info.task_id.value)} is in use; choose another")
    if info.agent_id.value != agent.id:
        raise Invalid(f"the task names another agent than that of its offers, {agent.id}")


def _sum_of_distinct(parts: list[Resources]) -> Resources:
    """Adding would let two tasks ask for the same port and count it once."""
    total = Resources.sum(parts)
    unshared = [part.where(lambda kind: not kind.size).quantities for part in parts]
    if sum(unshared[1:], unshared[0]) != total.where(lambda kind: not kind.size).quantities:
        raise Invalid("the same port or set member is asked for twice; give each its own")
    return total


def _check_devices(state: State, agent: Agent, resources: Resources) -> None:
    """An offer's GPUs may be what is left of several devices, and a task cannot join those up."""
    gpus = resources.where(lambda kind: kind.name == "gpus" and not kind.provider).scalars["gpus"]
    if gpus and not state.allocator.gpus_fit(agent.id, gpus):
        raise Conflict(
            f"the task needs gpus:{format_amount(gpus)}, and what is free lies on GPUs that "
            "others share; launch tasks of the shape that was declared"
        )


def _read_resources(
    state: State, agent: Agent, messages: Sequence[pb.Resource], *, alone: bool = False
) -> Resources:
    """A command that runs `alone`, with no executor, may have a fraction of one of its GPUs."""
    resources = resources_from_wire(messages)
    shares_gpu = alone and resources.scalars["gpus"] < MILLI
    for kind, amount in resources.items():
        if shares_gpu and kind.name == "gpus" and not kind.provider:
            continue
        whole = kind.name in agent.info.whole_units or allocations.is_numbered(agent, kind.provider)
        if whole and isinstance(amount, int) and amount % MILLI:
            raise Invalid(f"{kind.name} is {format_amount(amount)}; use a whole number")
        if kind.size and amount != kind.size:
            raise Invalid("a volume or disk is named twice; name each once")
        if kind.provider and pools.pool_id_of(state, kind, agent) != agent.id:
            state.require_store()
    return resources


def _check_executor(
    state: State, framework: Framework, launch: _Launch, given: pb.ExecutorInfo, in_group: bool
) -> None:
    check_executor(given, framework.id, of_group=in_group)
    if given.type == given.DEFAULT and not all(i.HasField("command") for i, _ in launch.tasks):
        raise Invalid("each task under a DEFAULT executor needs a command")
    resources = _read_resources(state, launch.agent, given.resources)
    if any(kind.provider for kind in resources):
        raise Unsupported("an executor cannot hold a provider's resources; give them to its task")
    info = launch.executor_info = pb.ExecutorInfo.FromString(given.SerializeToString())
    info.framework_id.value = framework.id
    running = framework.executors.get((launch.agent.id, info.executor_id.value))
    if running is None:
        launch.executor_resources = resources
    elif (running.record.info.command, running.record.info.data) != (info.command, info.data):
        raise Conflict(f"executor {running.id} is running with another command; choose another id")
    elif (running.record.principal or framework.principal.name) != launch.owner.name:
        raise Conflict(f"executor {running.id} is running for another owner; choose another id")


def _executor_for(state: State, accepted: AcceptedOffers, launch: _Launch) -> Executor:
    assert launch.executor_info
    if launch.executor_resources is None:
        return accepted.framework.executors[launch.agent.id, launch.executor_info.executor_id.value]
    accepted.take(launch.executor_resources)
    del launch.executor_info.resources[:]
    launch.executor_info.resources.extend(
        resources_to_wire(launch.executor_resources, accepted.role)
    )
    record = agent_link_pb2.Executor(
        info=launch.executor_info,
        launch_id=state.new_id("E"),
        role=accepted.role,
        principal=launch.owner.name,
        launched_at=state.now,
    )
    return executors.add(state, launch.agent, accepted.framework, record, launch.executor_resources)


def _start(
    state: State, accepted: AcceptedOffers, launch: _Launch, info: pb.TaskInfo, resources: Resources
) -> Task:
    agent, framework = launch.agent, accepted.framework
    record = pb.Task(
        framework_id=framework.info.id,
        agent_id=agent.info.id,
        state=pb.TASK_STAGING,
        resources=resources_to_wire(resources, accepted.role),
        executor_id=launch.executor_info.executor_id if launch.executor_info else None,
        role=accepted.role,
        launched_at=state.now,
        charged_to=ledger.job_of(framework),
        units=allocations.choose_units(state, agent, resources),
        sends_starting=None if framework.can(Capability.PIPELINED_UPDATES) else True,
    )
    started = Task(record, resources, agent, framework)
    offer = accepted.offer_for(resources)
    accepted.take(resources)
    if offer and (demand := offer.demand):
        _copy_terms(state, offer, demand, record)
        is_as_declared = resources.is_plain and resources.scalars == demand.shape
        if demand.prefetch and is_as_declared and not launch.executor_info:
            prefetch.launched(state, started, offer, None)
            accepted.begin_chain(started)
    _describe(state, accepted, started, info, launch.owner, is_command=_runs_commands(launch))
    _add(state, accepted, started, info, launch.owner, f"with {format_resources(resources)}")
    ledger.open_task(state, started)
    allocations.record_task(state, started, offer.grant.demand_id if offer else None)
    return started


def _describe(
    state: State,
    accepted: AcceptedOffers,
    task: Task,
    info: pb.TaskInfo,
    owner: agent_link_pb2.Owner,
    *,
    is_command: bool,
) -> None:
    """Add to its record what is the task's own, and not its offer's."""
    record = task.record
    record.name, record.task_id.value, record.priority = (
        info.name,
        info.task_id.value,
        info.priority,
    )
    record.launch_id, record.principal = state.new_id("L"), owner.name
    if info.HasField("labels"):
        record.labels.CopyFrom(info.labels)
    if info.HasField("discovery"):
        record.discovery.CopyFrom(info.discovery)
    if accepted.framework.principal.operator and (said := info.provenance).job:
        record.charged_to, record.queued_at = said.job, said.queued_at
    if is_command:
        durations = (info.max_completion_time.nanoseconds / 1e9, accepted.duration)
        if any(durations):
            record.duration_seconds = min(filter(None, durations))
        leases.grant(state, task, info)


def _add(
    state: State,
    accepted: AcceptedOffers,
    task: Task,
    info: pb.TaskInfo,
    owner: agent_link_pb2.Owner,
    place: str,
) -> None:
    framework = accepted.framework
    tasks.add(state, task)
    quarantine.launched(state, task, framework, owner, info.provenance)
    state.counters["tasks_launched"] += 1
    state.log(
        f"task {task.id} of {framework.id} launched as {task.record.launch_id} on {task.agent.id} "
        f"in {accepted.role} {place} from offer {accepted.offer_ids}"
    )


def _runs_commands(launch: _Launch) -> bool:
    """The agent runs the tasks itself, unless they have an executor of the framework's."""
    return not launch.executor_info or launch.executor_info.type == pb.ExecutorInfo.DEFAULT


def _copy_terms(state: State, offer: Offer, demand: Demand, record: pb.Task) -> None:
    """The agent keeps the record, so the next master learns of them too."""
    # An executor stays borrowed, and would take its tasks with it.
    alone = not record.HasField("executor_id")
    terms = pb.Task(
        owner=demand.owner or None,
        job=demand.job or None,
        gang_id=offers.bundle_id(state, offer) if demand.gang > 1 else None,
        promotable=(alone and demand.revocable in ("allowed", "by_role")) or None,
        brief=(alone and offer.prefetch > 0) or None,
    )
    record.MergeFrom(terms)
