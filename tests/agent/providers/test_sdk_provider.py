"""The provider base class, against a real agent's hub."""

import asyncio

import pytest

from prorata_core.errors import Invalid, ProrataError, Unavailable
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.wire import common_pb2 as pb
from tests.agent.providers.rig import (
    Mine,
    cancel,
    capacities,
    create_disk,
    destroy,
    destroy_disk,
    raw_disk,
    until,
    volume,
)

SEAT = parse_resources("seats@mine:1")


async def subscribed(rig, provider, **settings):
    """Settings reach only providers of type `command`, so this gives it an idle one."""
    entry = {"name": "mine", "type": "command", "command": ["sleep", 600], **settings}
    hub = await rig.hub(*[entry] * bool(settings))
    serving = rig.serve(provider)
    await until(lambda: hub.providers)
    return hub, serving


async def test_a_change_of_capacity_is_reported_once_with_a_new_version(rig):
    provider = Mine()
    hub, _ = await subscribed(rig, provider)
    provider.has = "seats:5"
    await until(lambda: capacities(hub) == ["seats@mine:5"])
    (before,), (after,) = rig.changes
    assert before.version != after.version


async def test_it_is_not_offered_while_it_cannot_tell_its_capacity(rig):
    provider = Mine()
    hub, _ = await subscribed(rig, provider)
    before = hub.providers
    provider.has = ConnectionError("the licence server is down")
    await until(lambda: not hub.providers)
    provider.has = "seats:2"
    await until(lambda: hub.providers == before)


async def test_it_waits_for_an_agent_and_follows_it_through_a_restart(rig):
    rig.serve(Mine())
    for _ in range(2):
        hub = await rig.hub()
        await until(lambda hub=hub: capacities(hub) == ["seats@mine:2"])
        await hub.stop()


async def test_a_second_instance_stands_by_for_the_first(rig):
    hub, first = await subscribed(rig, Mine())
    rig.serve(Mine("seats:3"))
    await cancel(first)
    await until(lambda: capacities(hub) == ["seats@mine:3"])


@pytest.mark.parametrize(
    ("provider", "reason"),
    [(Mine(name=""), "is not a provider's name"), (Mine("seats(eng):1"), "not plain capacity")],
)
async def test_a_refusal_that_would_only_come_again_ends_it(rig, provider, reason):
    await rig.hub()
    with pytest.raises(Invalid, match=reason):
        await rig.serve(provider)


async def test_a_capacity_of_the_wrong_type_ends_it_with_the_fix(rig):
    await rig.hub()
    with pytest.raises(Invalid, match='returned 4; return text such as "seats:4"'):
        await rig.serve(Mine(4))


async def test_the_operators_settings_overrule_the_providers(rig):
    provider = Mine(external=True, smallest_unit="seats:1")
    hub, _ = await subscribed(rig, provider, scope="local", smallest_unit={"seats": 2})
    info = hub.providers[0].info
    assert (info.external, dict(info.smallest_unit.amounts)) == (False, {"seats": 2})
    assert info.type == "command"


async def test_started_by_hand_it_finds_the_local_clusters_agents(rig, monkeypatch):
    monkeypatch.setenv("PRORATA_HOME", str(rig.root))
    with pytest.raises(Unavailable, match="no agent is running"):
        await Mine().serve()
    hubs = [await rig.hub(agent=f"agents/{name}") for name in "ab"]
    with pytest.raises(Invalid, match="set PRORATA_AGENT_DIR to one of them"):
        await Mine().serve()

    serving = asyncio.create_task(Mine(external=True).serve())
    await until(lambda: all(hub.providers for hub in hubs))
    await cancel(serving)
    await until(lambda: not any(hub.providers for hub in hubs))


async def test_publish_gives_the_task_environment_and_links(rig):
    async def publish(grant):
        grant.env["SEAT"] = f"{grant.units['seats']} of {len(grant.resources)}"
        grant.links["licence/file"] = grant.sandbox.parent

    hub, _ = await subscribed(rig, Mine(publish=publish))
    sandbox, units = rig.sandbox(), [pb.Units(provider="mine", resource="seats", numbers=[1])]
    published = await hub.publish(SEAT + parse_resources("cpus:1"), units, sandbox)
    assert published.environment == {"SEAT": "(1,) of 1"}
    assert (sandbox / "licence/file").readlink() == rig.root


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (lambda grant: 1 / 0, "ZeroDivisionError: division by zero"),
        (lambda grant: grant.env.update(SEAT=1), "TypeError"),
        (lambda grant: grant.env.update({"A=B": ""}), "no environment can hold"),
        (lambda grant: grant.links.update({"../out": "/"}), "would leave the sandbox"),
        (lambda grant: grant.links.update(data="../elsewhere"), "not an absolute path"),
    ],
)
async def test_a_publish_that_fails_has_the_reason(rig, act, reason):
    async def publish(grant):
        act(grant)

    hub, _ = await subscribed(rig, Mine(publish=publish))
    with pytest.raises(ProrataError, match=f"provider mine could not publish: .*{reason}"):
        await rig.publish(hub, SEAT)
    assert hub.providers


async def test_a_publish_that_hangs_times_out(rig):
    provider = Mine(publish=lambda grant: asyncio.Event().wait())
    hub, _ = await subscribed(rig, provider, timeout="50ms")
    with pytest.raises(Unavailable, match=r"provider mine did not publish within 0\.05s"):
        await rig.publish(hub, SEAT)


async def test_a_publish_that_hangs_holds_up_no_other_and_ends_with_the_provider(rig):
    grants = []

    async def publish(grant):
        grants.append(grant)
        if len(grants) == 1:
            await asyncio.Event().wait()

    hub, serving = await subscribed(rig, Mine(publish=publish))
    stuck = asyncio.create_task(rig.publish(hub, SEAT))
    await until(lambda: grants)
    await rig.publish(hub, SEAT)
    await cancel(serving)
    with pytest.raises(Unavailable, match="it went away before it answered"):
        await stuck


async def test_the_operations_on_data_reach_their_methods(rig):
    calls = []

    def record(name):
        async def method(kind, *size):
            calls.append((name, kind.volume.id if kind.volume else kind.source.id, *size))

        return method

    methods = {name: record(name) for name in ("create_disk", "destroy_disk", "destroy_volume")}
    hub, _ = await subscribed(rig, Mine("disk:100", **methods))
    order = create_disk(raw_disk("mine", mib=10))
    disk = resources_from_wire((await hub.apply(order)).converted_resources)
    await hub.apply(order)
    assert (await hub.apply(destroy(volume(provider="mine")))).state == pb.OPERATION_FINISHED
    freed = await hub.apply(destroy_disk(disk))

    assert resources_from_wire(freed.converted_resources) == raw_disk("mine", mib=10)
    disk_id = order.uuid.hex()
    assert calls == [
        ("create_disk", disk_id, 10),
        ("destroy_volume", "data"),
        ("destroy_disk", disk_id),
    ]


async def test_an_operation_that_it_lacks_fails_by_name(rig):
    hub, _ = await subscribed(rig, Mine("disk:100"))
    assert await hub.apply(create_disk(raw_disk("mine"))) == pb.OperationStatus(
        state=pb.OPERATION_FAILED, message="provider mine: it does not make disks"
    )


async def test_its_successor_finishes_an_operation_that_it_died_in(rig):
    attempts = []

    async def make(disk, size_mib):
        attempts.append(disk.source.id)
        if len(attempts) == 1:
            await asyncio.Event().wait()

    hub, serving = await subscribed(rig, Mine("disk:100", create_disk=make))
    order = create_disk(raw_disk("mine"))
    order.version = hub.providers[0].version
    applying = asyncio.create_task(hub.apply(order))
    await until(lambda: attempts)
    await cancel(serving)
    rig.serve(Mine("disk:100", create_disk=make))
    assert (await applying).state == pb.OPERATION_FINISHED
    assert attempts == [order.uuid.hex()] * 2
