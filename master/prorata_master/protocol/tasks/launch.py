"""Launching tasks on accepted offers. One that is invalid or does not fit takes nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from prorata_core.errors import Conflict, Invalid, ProrataError, StorageError, Unsupported, quoted
from prorata_core.resources import Resources, format_resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.states import TaskState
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
    reconciliation,
    tasks,
    updates,
)
from prorata_master.protocol.tasks.task_checks import (
    check_executor,
    check_same_executor,
    check_task,
)

_Status = pb.TaskStatus


@dataclass(slots=True)
class _Launch:
    """One task, or a group, that has passed every check."""

    agent: Agent
    owner: agent_link_pb2.Owner
    tasks: list[tuple[pb.TaskInfo, Resources]]
    executor_info: pb.ExecutorInfo | None = None
    executor_resources: Resources | None = None
    """This is set if the executor is yet to be started."""
    leader: Task | None = None
    """This is set if the task is to wait for the resources of another."""


def task(state: State, accepted: AcceptedOffers, info: pb.TaskInfo) -> None:
    executor = info.executor if info.HasField("executor") else None
    _launch(state, accepted, [info], executor, in_group=False)


def group(
    state: State, accepted: AcceptedOffers, operation: pb.Offer.Operation.LaunchGroup
) -> None:
    if operation.task_group.tasks:
        _launch(state, accepted, operation.task_group.tasks, operation.executor, in_group=True)


def drop(state: State, framework: Framework, info: pb.TaskInfo, why: str) -> None:
    if info.task_id.value in framework.tasks:
        # A repeated accept must not announce the end of the task that the first one launched.
        reconciliation.tell_latest(state, framework, info.task_id.value, info.agent_id.value)
    else:
        _refuse(state, framework, info, pb.TASK_DROPPED, _Status.REASON_INVALID_OFFERS, why)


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
    except older_agents.AgentTooOld as error:
        for info in infos:
            reason = _Status.REASON_CONTAINER_LAUNCH_FAILED
            _refuse(state, accepted.framework, info, pb.TASK_FAILED, reason, str(error))
        return
    except ProrataError as error:
        outcome = pb.TASK_DROPPED if isinstance(error, StorageError) else pb.TASK_ERROR
        reason = _Status.REASON_TASK_GROUP_INVALID if in_group else _Status.REASON_TASK_INVALID
        for info in infos:
            _refuse(state, accepted.framework, info, outcome, reason, str(error))
        return
    order = Order()
    order.launch.group = in_group
    order.launch.owner.CopyFrom(launch.owner)
    token_for = partial(owners.token_for, state, launch.owner, launch.agent.id)
    if launch.executor_info:
        order.launch.executor.CopyFrom(_executor_for(state, accepted, launch).record)
        order.launch.start_executor = launch.executor_resources is not None
        order.launch.framework_info.CopyFrom(accepted.framework.info)
        if order.launch.start_executor:
            order.launch.executor_token = token_for(order.launch.executor.launch_id)
    for info, resources in launch.tasks:
        record = _start(state, accepted, launch, info, resources)
        item = order.launch.items.add(info=info, task=record, token=token_for(record.launch_id))
        if record.lease_seconds:
            order.launch.leased_at = leases.agents_time(state, launch.agent)
        if record.duration_seconds:
            item.info.max_completion_time.nanoseconds = math.ceil(record.duration_seconds * 1e9)
        if launch.executor_info:
            _fill_in(item.info, record)
    state.usage_changed[launch.agent.id] = None
    state.order(launch.agent, order)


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
    task_ids = {info.task_id.value for info in infos}
    for info in infos:
        check_task(info, in_group=in_group)
        if in_group and executor_info and info.HasField("executor"):
            check_same_executor(info, executor_info, accepted.framework.id)
        if info.task_id.value in accepted.framework.tasks or len(task_ids) < len(infos):
            raise Conflict(f"the task id {quoted(info.task_id.value)} is in use; choose another")
        if info.agent_id.value != launch.agent.id:
            raise Invalid(
                f"the task names another agent than that of its offers, {launch.agent.id}"
            )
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
    launch.leader = None if executor_info else accepted.leader_for(total)
    if launch.leader is None:
        accepted.check_holds(total, "the task")
        _check_devices(state, launch.agent, total)
    older_agents.check(state, accepted.framework, launch.agent, launch.owner, launch.tasks)
    return launch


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
) -> pb.Task:
    agent, framework = launch.agent, accepted.framework
    record = pb.Task(
        name=info.name,
        task_id=info.task_id,
        framework_id=framework.info.id,
        agent_id=agent.info.id,
        state=pb.TASK_STAGING,
        resources=resources_to_wire(resources, accepted.role),
        labels=info.labels if info.HasField("labels") else None,
        discovery=info.discovery if info.HasField("discovery") else None,
        executor_id=launch.executor_info.executor_id if launch.executor_info else None,
        launch_id=state.new_id("L"),
        role=accepted.role,
        principal=launch.owner.name,
        priority=info.priority,
        launched_at=state.now,
        charged_to=ledger.job_of(framework),
        units=allocations.choose_units(state, agent, resources),
        sends_starting=None if framework.can(Capability.PIPELINED_UPDATES) else True,
    )
    if framework.principal.operator and info.provenance.job:
        record.charged_to, record.queued_at = info.provenance.job, info.provenance.queued_at
    if _runs_commands(launch):
        durations = (info.max_completion_time.nanoseconds / 1e9, accepted.duration)
        if duration := min(filter(None, durations), default=None):
            record.duration_seconds = duration
    launched = Task(record, resources, agent, framework)
    offer = _take_place(state, accepted, launch, launched)
    if _runs_commands(launch):
        leases.grant(state, launched, info)
    tasks.add(state, launched)
    ledger.open_task(state, launched)
    allocations.record_task(state, launched, offer.grant.demand_id if offer else None)
    quarantine.launched(state, launched, framework, launch.owner, info.provenance)
    state.counters["tasks_launched"] += 1
    state.log(
        f"task {info.task_id.value} of {framework.id} launched as {record.launch_id} on {agent.id} "
        f"in {accepted.role} with {format_resources(resources)} from offer {accepted.offer_ids}"
    )
    return record


def _take_place(
    state: State, accepted: AcceptedOffers, launch: _Launch, task: Task
) -> Offer | None:
    """Use up the task's part of the offers. Returns the one whose demand it counts against."""
    offer: Offer | None
    if launch.leader:
        offer = accepted.take_place_of_leader()
    else:
        offer = accepted.offer_for(task.resources)
        accepted.take(task.resources)
    if offer and (demand := offer.demand):
        _copy_terms(state, offer, demand, task.record)
        is_as_declared = task.resources.is_plain and task.resources.scalars == demand.shape
        if demand.prefetch and is_as_declared and not launch.executor_info:
            prefetch.launched(state, task, offer, launch.leader)
            accepted.let_lead(task)
    return offer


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


def _refuse(
    state: State,
    framework: Framework,
    info: pb.TaskInfo,
    outcome: TaskState,
    reason: updates.Reason,
    why: str,
) -> None:
    task_id, name = info.task_id.value, pb.TaskState.Name(outcome)
    status = updates.master_status(state, task_id, info.agent_id.value, outcome, reason, why)
    if outcome == pb.TASK_FAILED:  # A task that is itself at fault is in error.
        status.node_fault = True
    updates.send(state, framework, status)
    state.counters[name.lower()] += 1
    state.log(f"task {quoted(task_id)} of {framework.id} is {name}: {why}")
