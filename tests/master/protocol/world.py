"""The pure master with scripted peers that speak the raw protocol, validated after every step."""

import itertools

import msgpack

from prorata_core.access import ADMIN, AGENT, OPEN
from prorata_core.errors import ProrataError
from prorata_core.pieces import unhurried
from prorata_core.records import is_row
from prorata_core.resources import Resources, format_resources, parse_resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.settings import RoleSettings, parse_settings
from prorata_core.states import TERMINAL_TASK_STATES
from prorata_core.wire import agent_link_pb2 as link_pb
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import master_pb2, scheduler_pb2
from prorata_master.protocol import Master, master_id
from prorata_master.protocol.state.events import (
    AgentReported,
    Close,
    FrameworkCalled,
    LinkClosed,
    OperatorCalled,
    Reply,
    Revoke,
)

Call, Event = scheduler_pb2.Call, scheduler_pb2.Event
MODERN = ("MULTI_ROLE", "PARTITION_AWARE", "RESERVATION_REFINEMENT", "SHARED_RESOURCES")
STORE_ID = "5f0c9a1e" * 4


def wire(resources):
    """Reservations in the notation are taken as dynamic."""

    def dynamic(kind):
        return kind._replace(
            reservations=tuple(r._replace(dynamic=True) for r in kind.reservations)
        )

    if isinstance(resources, str):
        resources = parse_resources(resources).relabel(dynamic)
    return resources_to_wire(resources)


def text(messages):
    return format_resources(resources_from_wire(messages))


def operation(kind, operation_id=None, **fields):
    body = {
        name: wire(value) if isinstance(value, str) else value for name, value in fields.items()
    }
    identity = {"value": operation_id} if operation_id else None
    return pb.Offer.Operation(type=kind.upper(), id=identity, **{kind: body})


def provider(name, resources, **info):
    owned = parse_resources(resources) if isinstance(resources, str) else resources
    owned = owned.relabel(lambda kind: kind._replace(provider=name))
    return link_pb.Provider(
        info=pb.ResourceProviderInfo(name=name, type="test", **info),
        resources=resources_to_wire(owned),
        version=format_resources(owned).encode(),
    )


class World:
    def __init__(self, keyring=OPEN, **settings):
        self.keyring = keyring
        self.settings = parse_settings(settings)
        self.now = 1_000_000.0
        self.records = {}
        self.rows = []
        self.peers = {}
        self.replies = {}
        self.numbers = itertools.count(1)
        self.epoch = 0
        self.pace = unhurried
        self.restart()

    def restart(self):
        self.epoch += 1
        for peer in self.peers.values():
            peer.link = None
        self.peers.clear()
        info = pb.MasterInfo(
            id=master_id(STORE_ID, str(self.epoch)), ip=0, port=1, epoch=self.epoch
        )
        stored = {key: msgpack.unpackb(body) for key, body in self.records.items()}
        self.master = Master(self.settings, info, STORE_ID, stored, self.now, self.keyring)
        self.step()

    def handle(self, event):
        self.master.handle(event, self.now)
        self.step()

    def step(self):
        effects = self.master.step(self.now, self.pace)
        self.master.validate()
        for key, record in effects.writes.items():
            if is_row(key):
                self.rows.append(record)
            elif record is None:
                self.records.pop(key, None)
            else:
                self.records[key] = msgpack.packb(record)
        for output in effects.outputs:
            if isinstance(output, Reply):
                self.replies[output.request] = output.outcome
            elif isinstance(output, Close):
                peer = self.peers.pop(output.link)
                peer.link, peer.closed_with = None, output.error
            elif not isinstance(output, Revoke):
                assert output.message.IsInitialized(), output.message
                self.peers[output.link].receive(output.message)

    def advance(self, seconds):
        end = self.now + seconds
        while (wake := self.master.next_wake()) <= end:
            self.now = max(wake, self.now + 1e-6)
            self.step()
        self.now = max(self.now, end)
        self.step()

    def ask(self, kind, principal=ADMIN, **body):
        """An operator's call. Returns the body of the answer, or raises the refusal."""
        has_body = kind in master_pb2.Call.DESCRIPTOR.fields_by_name
        call = master_pb2.Call(type=kind.upper(), **({kind: body} if has_body else {}))
        return getattr(self.execute(call, principal), kind, None)

    def execute(self, call, principal=ADMIN):
        request = next(self.numbers)
        self.handle(OperatorCalled(request, principal, call))
        outcome = self.replies.pop(request)
        if isinstance(outcome, ProrataError):
            raise outcome
        return outcome

    def slow_down(self, pieces=1):
        """From now on a turn has time for only so many pieces."""
        self.pace = lambda: range(pieces)

    def begin(self, kind, principal=ADMIN, **body):
        """An operator's call that may take many steps. Returns its request."""
        call = master_pb2.Call(type=kind.upper(), **({kind: body} if body else {}))
        self.handle(OperatorCalled(request := next(self.numbers), principal, call))
        return request

    def outcome(self, request):
        while request not in self.replies:
            assert self.master.next_wake() <= self.now
            self.step()
        return self.replies.pop(request)

    def set_roles(self, roles, from_file=False):
        configs = [RoleSettings(**own).to_wire(role) for role, own in roles.items()]
        return self.ask("update_roles", roles=configs, from_file=from_file)

    def agent(self, resources="cpus:4", name="a1", **options):
        return FakeAgent(self, name, resources, **options).register()

    def framework(self, *roles, **options):
        return FakeFramework(self, roles or ("*",), **options).subscribe()

    def free(self, pool_id="a1"):
        """What no task holds, offered or not."""
        state = self.master.state
        offered = (offer.grant.resources for offer in state.pools[pool_id].offers.values())
        return format_resources(state.allocator.free(pool_id) + Resources.sum(offered))


class Peer:
    link = None
    closed_with = None

    def connect(self):
        self.link = next(self.world.numbers)
        self.world.peers[self.link] = self

    def disconnect(self):
        link, self.link = self.link, None
        del self.world.peers[link]
        self.world.handle(LinkClosed(link))


class Watcher(Peer):
    def __init__(self, world, principal=ADMIN):
        self.world, self.events = world, []
        self.connect()
        world.handle(OperatorCalled(self.link, principal, master_pb2.Call(type="SUBSCRIBE")))

    def receive(self, event):
        self.events.append(event)


class FakeAgent(Peer):
    def __init__(self, world, name, resources, providers=(), principal=AGENT, **info):
        self.world, self.id, self.principal = world, name, principal
        self.providers = list(providers)
        self.info = pb.AgentInfo(
            hostname=name,
            id={"value": name},
            resources=resources_to_wire(parse_resources(resources)),
            **{"node_id": f"node-{name}"} | info,
        )
        self.tasks = {}
        self.executors = {}
        self.orders = []
        self.deaf = False

    def register(self, **fields):
        self.connect()
        self.report(
            register=link_pb.Report.Register(
                agent_info=self.info,
                providers=self.providers,
                tasks=self.tasks.values(),
                executors=self.executors.values(),
                **{"version": "test"} | fields,
            )
        )
        return self

    def report(self, **body):
        if self.link is not None:
            self.world.handle(AgentReported(self.link, self.principal, link_pb.Report(**body)))

    def receive(self, order):
        if self.deaf:
            return
        self.orders.append(order)
        for item in order.launch.items:
            self.tasks[item.task.launch_id] = link_pb.Report.Register.KnownTask(task=item.task)
        if order.launch.start_executor:
            self.executors[order.launch.executor.launch_id] = order.launch.executor
        if known := self.tasks.get(order.acknowledge.launch_id):
            while (
                known.unacknowledged
                and known.unacknowledged[0].sequence <= order.acknowledge.sequence
            ):
                del known.unacknowledged[0]
            if not known.unacknowledged and known.task.state in TERMINAL_TASK_STATES:
                del self.tasks[known.task.launch_id]

    def ordered(self, kind):
        return [getattr(order, kind) for order in self.orders if order.HasField(kind)]

    def task(self, task_id):
        return [k for k in self.tasks.values() if k.task.task_id.value == task_id][-1]

    def update(self, task_id, *states, held_seconds=None):
        known = self.task(task_id)
        for state in states:
            known.sequence += 1
            known.task.state = pb.TaskState.Value(f"TASK_{state}")
            status = pb.TaskStatus(
                task_id=known.task.task_id,
                agent_id=self.info.id,
                state=known.task.state,
                uuid=next(self.world.numbers).to_bytes(16),
                used={"held_seconds": held_seconds} if held_seconds else None,
            )
            update = link_pb.Update(
                launch_id=known.task.launch_id, sequence=known.sequence, status=status
            )
            known.unacknowledged.append(update)
            self.report(update=update)

    def set_providers(self, *providers):
        self.providers = list(providers)
        self.report(providers={"providers": providers})


class FakeFramework(Peer):
    def __init__(self, world, roles, can=(), base=MODERN, principal=ADMIN, demands=None, **info):
        self.world, self.principal, self.demands = world, principal, demands
        capabilities = [{"type": name} for name in (*base, *can)]
        named = {"roles": roles} if "MULTI_ROLE" in base else {"role": roles[0]}
        self.info = pb.FrameworkInfo(user="", name="f", capabilities=capabilities, **named, **info)
        self.events, self.offers, self.statuses, self.operation_statuses = [], {}, [], []

    @property
    def id(self):
        return self.info.id.value

    def subscribe(self, **fields):
        self.connect()
        self.offers.clear()
        if self.demands is not None:
            fields["demands"] = [{"role": self.info.roles[0], "demands": self.demands}]
        call = Call(type="SUBSCRIBE", subscribe={"framework_info": self.info, **fields})
        self.world.handle(FrameworkCalled(self.link, self.principal, call))
        if self.link is None:
            raise self.closed_with
        return self

    def call(self, kind, **body):
        """Raises the refusal."""
        call = Call(type=kind.upper(), **({kind: body} if hasattr(Call(), kind) else {}))
        request = next(self.world.numbers)
        self.world.handle(FrameworkCalled(self.link, self.principal, call, request))
        if isinstance(outcome := self.world.replies.pop(request), ProrataError):
            raise outcome

    def receive(self, event):
        self.events.append(event)
        if event.type == Event.SUBSCRIBED:
            self.info.id.CopyFrom(event.subscribed.framework_id)
        self.offers |= {offer.id.value: offer for offer in event.offers.offers}
        self.offers.pop(event.rescind.offer_id.value, None)
        if event.type == Event.UPDATE:
            self.statuses.append(event.update.status)
        if event.type == Event.UPDATE_OPERATION_STATUS:
            self.operation_statuses.append(event.update_operation_status.status)

    def seen(self, kind):
        return [event for event in self.events if event.type == Event.Type.Value(kind)]

    @property
    def offered(self):
        return text(item for offer in self.offers.values() for item in offer.resources)

    @property
    def states(self):
        return [pb.TaskState.Name(status.state).removeprefix("TASK_") for status in self.statuses]

    def answer(self, kind, offers, refuse_seconds, **body):
        offers = list(self.offers.values()) if offers is None else offers
        for offer in offers:
            self.offers.pop(offer.id.value, None)
        filters = {"refuse_seconds": refuse_seconds}
        self.call(kind, offer_ids=[offer.id for offer in offers], filters=filters, **body)

    def accept(self, *operations, offers=None, refuse_seconds=0):
        self.answer("accept", offers, refuse_seconds, operations=operations)

    def decline(self, refuse_seconds=0, offers=None):
        self.answer("decline", offers, refuse_seconds)

    def launch(self, *tasks, **options):
        self.accept(operation("launch", task_infos=tasks), **options)

    def acknowledge(self):
        """Until no more updates come."""
        done = None
        while (last := next((s for s in reversed(self.statuses) if s.uuid), None)) is not done:
            done = last
            self.call("acknowledge", agent_id=done.agent_id, task_id=done.task_id, uuid=done.uuid)

    def reconcile(self, task_id, agent_id=None):
        """The state that it is told, if any."""
        before = len(self.statuses)
        agent = {"value": agent_id} if agent_id else None
        self.call("reconcile", tasks=[{"task_id": {"value": task_id}, "agent_id": agent}])
        return self.states[before:]


def task(task_id="t", resources="cpus:1", agent="a1", **fields):
    if "executor" not in fields:
        fields.setdefault("command", {"value": "true"})
    return pb.TaskInfo(
        name=task_id,
        task_id={"value": task_id},
        agent_id={"value": agent},
        resources=wire(resources),
        **fields,
    )


def demand(shape, count=1, demand_id="d", **fields):
    amounts = parse_resources(shape).quantities.to_floats()
    return scheduler_pb2.Demand(id=demand_id, shape={"amounts": amounts}, count=count, **fields)


def running(world, resources="cpus:4", **options):
    """An agent, and a framework whose task "t" runs on it and has been acknowledged."""
    agent, framework = world.agent(resources), world.framework(**options)
    framework.launch(task())
    agent.update("t", "RUNNING")
    framework.acknowledge()
    return agent, framework
