"""Any call at all leaves the master sound, and a refused one changes nothing."""

import os
import random

import pytest
from google.protobuf.descriptor import FieldDescriptor

from prorata_core.access import ADMIN, AGENT, Principal
from prorata_core.errors import ProrataError
from prorata_core.wire import agent_link_pb2, master_pb2, scheduler_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.state.events import AgentReported, FrameworkCalled, OperatorCalled
from tests.master.protocol.world import FakeFramework, Watcher, World, provider, task, wire

SEEDS = int(os.environ.get("PRORATA_FUZZ_SEEDS", 12))
WORDS = [
    "a1",
    "a2",
    "provider:solver",
    "t",
    "e",
    "eng",
    "eng/ads",
    "*",
    "cpus",
    "disk",
    "logs",
    "solver",
]
ODD_WORDS = ["", "..", "/", "a\nb", "\0", "é" * 300, "(", "eng/.unbooked", "UTC"]
ODD_FLOATS = [0, -1, 0.0004, 1e13, 1e308, float("inf"), float("nan")]
RESOURCES = [
    "cpus:1",
    "cpus:9",
    "cpus(eng):1",
    "cpus{REV}:1",
    "disk(eng):100",
    "disk(eng)[logs]:100",
    "disk(eng)[all]<SHARED>:100",
    "ports:[80-80]",
    "seats@solver:1",
    "seats(eng)@solver:1",
]
INTEGER_RANGES = {
    FieldDescriptor.CPPTYPE_INT32: (-(2**31), 2**31 - 1),
    FieldDescriptor.CPPTYPE_INT64: (-(2**63), 2**63 - 1),
    FieldDescriptor.CPPTYPE_UINT32: (0, 2**32 - 1),
    FieldDescriptor.CPPTYPE_UINT64: (0, 2**64 - 1),
}


class Generator:
    """Mostly plausible values, so that calls get past the first check."""

    def __init__(self, seed, world):
        self.random, self.world = random.Random(seed), world

    def odd(self):
        return self.random.random() < 0.07

    def scalar(self, field):
        pick = self.random.choice
        if field.enum_type:
            return pick(field.enum_type.values).number
        if field.cpp_type in INTEGER_RANGES:
            return pick(INTEGER_RANGES[field.cpp_type] if self.odd() else [0, 1, 1, 2, 60])
        if field.type == field.TYPE_BYTES:
            return self.random.randbytes(2)
        if field.type == field.TYPE_STRING:
            return pick(ODD_WORDS if self.odd() else self.words_for(field) or WORDS)
        if field.type == field.TYPE_BOOL:
            return pick([True, False])
        return pick(ODD_FLOATS if self.odd() else [0.5, 1, 2, 100])

    def words_for(self, field):
        state = self.world.master.state
        if field.name == "launch_id":
            return [i for agent in state.agents.values() for i in (*agent.tasks, *agent.executors)]
        if field.name in ("role", "roles", "suppressed_roles"):
            return ["eng", "eng", "eng", "eng/ads", "sales"]
        return {
            "OfferID": [offer.id for offer in state.offers.values()],
            "FrameworkID": list(state.frameworks),
            "AgentID": ["a1", "a1", *state.pools],
        }.get(field.containing_type.name)

    def fill(self, message, depth=0):
        message.SetInParent()
        if isinstance(message, pb.Resource) and not self.odd():
            message.CopyFrom(wire(self.random.choice(RESOURCES))[0])
            return message
        if isinstance(message, pb.TaskInfo) and self.random.random() < 0.6:
            resources = ";".join(self.random.sample(RESOURCES, self.random.randint(1, 2)))
            message.CopyFrom(task(f"t{self.random.randrange(9)}", resources))
            return message
        for field in message.DESCRIPTOR.fields:
            if (
                field.is_required
                or field.name == "type"
                or self.random.random() < 0.75 - depth / 10
            ):
                self.fill_field(message, field, depth)
        return message

    def fill_field(self, message, field, depth):
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            key, entry = self.random.choice(WORDS), field.message_type.fields_by_name["value"]
            if entry.message_type:
                self.fill(value[key], depth + 1)
            else:
                value[key] = self.scalar(entry)
        elif field.is_repeated:
            for _ in range(self.random.choice([1, 1, 1, 2])):
                if field.message_type:
                    self.fill(value.add(), depth + 1)
                else:
                    value.append(self.scalar(field))
        elif field.message_type:
            self.fill(value, depth + 1)
        else:
            setattr(message, field.name, self.scalar(field))

    def call(self, cls, favourite=None):
        kind = self.random.choice(cls.Type.keys())
        call = cls(type=favourite if favourite and self.random.random() < 0.4 else kind)
        if hasattr(call, body := cls.Type.Name(call.type).lower()) and not self.odd():
            self.fill(getattr(call, body))
        return call


def busy_world():
    world = World()
    world.set_roles({"sales": {"guarantee": "cpus:2", "bookable": True}})
    seats = [provider("solver", "seats:2", external=True, numbered=True)]
    agents = [
        world.agent("cpus:8;disk:999;ports:[80-89]", n, providers=seats) for n in ("a1", "a2")
    ]
    return world, agents


def snapshot(world):
    state = world.master.state
    views = [world.ask(kind) for kind in ("get_state", "get_role_tree", "get_volumes")]
    demands = [
        state.allocator.demands(f.id, r) for f in state.frameworks.values() for r in sorted(f.roles)
    ]
    return views, demands, dict(world.records)


def next_event(generator, world, agents, framework):
    dice, request = generator.random.random(), next(world.numbers)
    if dice < 0.55:
        call = generator.call(scheduler_pb2.Call, "ACCEPT")
        if call.type == call.SUBSCRIBE:
            framework = Watcher(world)
            world.master.state.watchers.pop(framework.link)
        return FrameworkCalled(framework.link, ADMIN, call, request), request
    if dice < 0.9:
        call = generator.call(master_pb2.Call)
        if call.type == call.SUBSCRIBE:
            call.type = call.GET_STATE
        principal = generator.random.choice([ADMIN, ADMIN, Principal("ads-team", ("eng",))])
        return OperatorCalled(request, principal, call), request
    report = agent_link_pb2.Report()
    generator.fill(getattr(report, generator.random.choice(report.DESCRIPTOR.fields).name))
    return AgentReported(generator.random.choice(agents).link, AGENT, report), None


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_call_stops_the_master_and_a_refusal_changes_nothing(seed):
    world, agents = busy_world()
    generator, framework, refused, served = Generator(seed, world), None, 0, 0
    for _ in range(150):
        if framework is None or framework.link is None:
            can = ["REVOCABLE_RESOURCES", "EXTERNAL_RESOURCES"]
            framework = FakeFramework(world, ["eng"], can).subscribe()
        for agent in agents:
            if agent.link is None:
                agent.info.node_id += "+"
                agent.register()
        event, request = next_event(generator, world, agents, framework)
        before = snapshot(world)
        world.handle(event)
        if isinstance(world.replies.pop(request, None), ProrataError):
            refused += 1
            assert snapshot(world) == before, event
        else:
            served += 1
        if generator.random.random() < 0.3:
            world.advance(generator.random.choice([1, 1, 6, 40]))
        if generator.random.random() < 0.02:
            world.restart()
    assert min(refused, served) > 10
