"""Providers from end to end: their reports, the master's offers, and the tasks that use them."""

import asyncio

from prorata_core.resources import format_resources
from prorata_core.resources.messages import resources_from_wire
from prorata_sdk import Demand, Task, TaskState
from tests.agent.providers.rig import Mine, cancel, until
from tests.agent.providers.site import is_seat

TELL_SEATS = "echo $PRORATA_UNITS_SEATS"


async def tell_keys(grant):
    grant.env["KEYS"] = ",".join(map(str, grant.units["keys"]))


def keys(count, **overrides):
    return Mine(f"keys:{count}", external=True, numbered=True, **{"publish": tell_keys} | overrides)


def is_key(kind):
    return kind.name == "keys"


async def test_a_provider_with_no_cpu_is_offered_despite_the_operators_minimum(site):
    agent_id = await site.agent()
    framework = await site.framework(whole_offers=True)
    seats = await framework.offer(is_seat)
    assert (seats.agent_id, seats.reachable_from) == ("provider:solver", [agent_id])
    assert format_resources(seats.resources) == "seats@solver:2"

    machine = await framework.offer(lambda kind: kind.name == "cpus")
    machine.join(seats)
    task_id = machine.launch(Task(f"{TELL_SEATS} > out", "cpus:1;seats:2", result_file="out"))
    assert (await framework.succeed(task_id)).data == b"0,1\n"


async def test_a_local_provider_is_offered_when_its_agent_has_no_cpu_left(site):
    await site.agent(fpga="yes")
    await (await site.framework()).started("sleep 600", "cpus:4")
    framework = await site.framework(whole_offers=True)
    offer = await framework.offer(lambda kind: kind.name == "fpgas")
    assert format_resources(offer.resources) == "fpgas@fpga:1"


async def test_external_is_counted_once_and_kept_while_any_agent_reaches_it(site):
    for name in "abc":
        await site.agent(name, fpga="yes")
    assert (await site.total("seats"), await site.total("fpgas")) == (2, 3)
    await site.lose_agent("a")
    await site.stop_agent("b")
    assert await (await site.framework()).output(TELL_SEATS, "cpus:1;seats:1") == "0"
    await site.lose_agent("c")
    assert await site.total("seats") == 2  # A disconnected agent is given time to return.
    await site.agent("b")
    await site.lose_agent("b")
    assert await site.total("seats") == 0


async def test_a_limit_covers_a_providers_resources(site):
    await site.agent()
    await site.operator.set_role("eng", limit="seats:1")
    limited, other = await site.framework("eng/ads"), await site.framework("sales")
    await limited.started("sleep 600", "cpus:1;seats:1")
    limited.driver.declare(Demand("cpus:1;seats:1"))
    assert await other.output(TELL_SEATS, "cpus:1;seats:1") == "1"
    assert not limited.offers
    (eng,) = [role for role in (await site.operator.roles()).roles if role.config.role == "eng"]
    assert (eng.allocated.amounts["seats"], eng.share) == (1, 0.5)


async def test_two_frameworks_that_need_a_seat_and_a_cpu_never_hold_half_each(site):
    await site.agent()
    hog = await site.framework("ops")
    seat_holder = await hog.started("sleep 600", "cpus:3;seats:1")
    rivals = [await site.framework(role) for role in ("eng", "sales")]
    for rival in rivals:
        rival.driver.declare(Demand("cpus:1;seats:1", count=3))

    for _ in range(6):
        (rival,) = await until(lambda: [rival for rival in rivals if rival.offers])
        offer = await rival.offer()
        assert format_resources(offer.resources) == "cpus:1;seats@solver:1"
        await rival.succeed(offer.launch(Task("true")))
    assert hog.driver.tasks == {seat_holder: TaskState.RUNNING}


async def test_a_change_of_capacity_rescinds_what_no_longer_fits(site):
    await site.agent()
    site.serve(provider := keys(3))
    framework = await site.framework(whole_offers=True)
    stale = await framework.offer(is_key)
    provider.has = "keys:1"
    await until(lambda: stale in framework.rescinded)
    assert format_resources((await framework.offer(is_key)).resources) == "keys@mine:1"


async def test_less_capacity_than_is_in_use_kills_nothing_and_gives_out_nothing(site):
    await site.agent()
    site.serve(provider := keys(2))
    framework = await site.framework()
    first, second = [await framework.started("sleep 600", "cpus:1;keys:1") for _ in range(2)]
    provider.has = "keys:1"
    await site.until_total("keys", 1)
    framework.driver.declare(Demand("cpus:1;keys:1"))
    framework.driver.kill(first)
    await framework.outcome(first)
    await (await site.framework()).output("true")
    assert (framework.offers, framework.driver.tasks) == ([], {second: TaskState.RUNNING})
    framework.driver.kill(second)
    assert await framework.output("echo $KEYS", "cpus:1;keys:1") == "0"


async def test_a_provider_dies_and_returns_and_nothing_is_doubled_or_lost(site):
    await site.agent("a")
    await site.agent("b")
    serving = site.serve(keys(3))
    worker = await site.framework()
    running = await worker.started("sleep 600", "cpus:1;keys:1")
    watcher = await site.framework("sales", whole_offers=True)
    offered = await watcher.offer(is_key)

    await cancel(serving)
    await site.until_total("keys", 0)
    await until(lambda: offered in watcher.rescinded)

    site.serve(keys(3))
    assert format_resources((await watcher.offer(is_key)).resources) == "keys@mine:2"
    watcher.driver.teardown()
    assert await worker.output("echo $KEYS", "cpus:1;keys:2") == "1,2"
    assert (await site.total("keys"), worker.driver.tasks) == (3, {running: TaskState.RUNNING})


async def test_a_held_token_stays_held_through_restarts_of_master_and_agent(site):
    await site.agent("a", fpga="yes")
    framework = await site.framework()
    await framework.started("sleep 600", "cpus:1;seats:1;fpgas:1")
    await site.stop_agent("a", keep_tasks=True)
    await site.master.restart()
    await site.agent("b")
    assert await framework.output(TELL_SEATS, "cpus:1;seats:1") == "1"
    await site.agent("a", fpga="yes")
    assert await framework.output(TELL_SEATS, "cpus:1;seats:1") == "1"
    allocated = [r for p in await site.operator.providers() for r in p.allocated_resources]
    assert format_resources(resources_from_wire(allocated)) == "fpgas@fpga:1;seats@solver:1"


async def test_a_publish_that_fails_or_hangs_fails_only_its_own_task(site):
    async def refuse(grant):
        raise RuntimeError("the vault is sealed")

    await site.agent()
    site.serve(keys(1, publish=refuse))
    site.serve(Mine("locks:1", name="slow", publish=lambda grant: asyncio.Event().wait()))
    site.serve(Mine("latches:1", name="stuck", publish=lambda grant: asyncio.Event().wait()))
    framework = await site.framework()

    stuck = await framework.start("true", "cpus:1;latches:1")
    for shape, reason in [
        ("cpus:1;keys:1", "provider mine could not publish: RuntimeError: the vault is sealed"),
        ("cpus:1;locks:1", "provider slow did not publish within 0.2s"),
    ]:
        failed = await framework.outcome(await framework.start("true", shape))
        assert failed.state == TaskState.FAILED
        assert reason in failed.message
    assert await framework.output("echo served") == "served"

    framework.driver.kill(stuck)
    assert (await framework.outcome(stuck)).state == TaskState.KILLED
    assert not [p for p in await site.operator.providers() if p.allocated_resources]


async def test_part_of_a_token_is_never_given_to_a_task(site):
    await site.agent()
    framework = await site.framework(whole_offers=True)
    seats = await framework.offer(is_seat)
    machine = await framework.offer(lambda kind: kind.name == "cpus")
    machine.join(seats)
    refused = await framework.outcome(machine.launch(Task("true", "cpus:1;seats:0.5")))
    assert (refused.state, "whole" in refused.message) == (TaskState.ERROR, True)
