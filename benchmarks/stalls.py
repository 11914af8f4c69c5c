"""The longest that the master answers nobody, under each request or event that is long work.

Each scene has a real master, with its store and its HTTP port, in a process of its own.
"""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

from benchmarks.allocator import in_fresh_processes
from benchmarks.report import Target
from benchmarks.staged_master import Stage, demand, staged, watch
from prorata_core.errors import Conflict
from prorata_core.garbage import collect_in_short_pauses
from prorata_core.settings import RoleSettings

Rows = AsyncIterator[tuple[str, Awaitable[object]]]
"""Each is watched while the scene waits at its `yield`."""

STALL = Target("at most", 0.25)
WHY_GROWTH = Target("at most", 2)
HOUR = 3600
DAY = 24 * HOUR


def scaled(count: int, scale: float) -> int:
    return max(round(count * scale), 2)


async def fill_and_queue(stage: Stage, agents: int, shapes: int, **terms: Any) -> None:
    """No two agents have the same left, and none has room for any of the shapes that wait."""
    chance = random.Random(0)
    queue = await stage.framework(["eng"])
    running = [[f"cpus:2;mem:{chance.randint(2000, 8000)}"] * 3 for _ in range(agents)]
    sizes = [f"cpus:7;mem:{32_000 + number}" for number in range(agents)]
    await stage.agents(sizes, queue, running, **terms)
    waiting = [demand(f"d{n}", f"cpus:{2 + n % 4};mem:{1000 + n}", **terms) for n in range(shapes)]
    await stage.call(queue, "request", demands=[{"role": "eng", "demands": waiting}])


async def explain(stage: Stage, scale: float) -> Rows:
    await fill_and_queue(stage, agents := scaled(1_000, scale), 256, duration_seconds=HOUR)
    yield f"EXPLAIN of 256 shapes, on {agents:,} full agents", stage.ask("explain")


async def bookable(stage: Stage, agents: int, cpus: int) -> None:
    await stage.agents([f"cpus:{cpus}"] * agents)
    await stage.set_roles({"eng": {"guarantee": {"cpus": cpus * agents}, "bookable": True}})


async def book(stage: Stage, name: str, cpus: int, count: int, seconds: int, **more: Any) -> None:
    work = {"shape": {"amounts": {"cpus": cpus}}, "count": count, "duration_seconds": seconds}
    definition = {"name": name, "role": "eng", "stages": [work]} | more
    await stage.ask("bookings", type="CREATE", definition=definition)


async def book_daily(stage: Stage, name: str, cpus: int, days: int) -> None:
    start = int(time.time()) + HOUR
    series = {"placement": "SPREAD", "recurrence": {"period": "DAILY", "times": days}}
    await book(stage, name, cpus, 24, HOUR, start=start, deadline=start + DAY, **series)
    await stage.rest()


async def lose_a_busy_agent(stage: Stage) -> None:
    await stage.change("mark_agent_gone", agent_id={"value": "a0"})


async def series(stage: Stage, scale: float) -> Rows:
    await bookable(stage, 100, 8)
    days = scaled(366, scale)
    yield f"A daily spread of {days} times 24 tasks, on 100 agents", book_daily(stage, "b", 1, days)
    yield "Cancelling it", stage.change("bookings", type="CANCEL", name="b")


async def four_series(stage: Stage, scale: float) -> Rows:
    await bookable(stage, 10, 8)
    for number in range(4):
        await book_daily(stage, f"b{number}", 2, scaled(366, scale))
    yield "Losing 1 of 10 agents under four such series", lose_a_busy_agent(stage)


async def restart(stage: Stage) -> None:
    await stage.server.stop()
    await stage.start()


async def full_plan(stage: Stage, scale: float) -> Rows:
    """The plan is that of `benchmarks plan`, in CPUs alone."""
    await bookable(stage, 8, 32)
    chance, count, soon = random.Random(0), scaled(10_000, scale), int(time.time()) + HOUR

    async def one_more(name: str) -> None:
        while True:
            seconds, start = chance.randint(HOUR // 2, 3 * HOUR), chance.randrange(count * 900)
            deadline = start + seconds + chance.randint(0, 6 * HOUR)
            size = chance.choice([4, 8, 16]), chance.choice([1, 2, 2, 4])
            with suppress(Conflict):
                window = {"start": soon + start, "deadline": soon + deadline}
                return await book(stage, name, *size, seconds, **window)

    for first in range(0, count, 100):
        await asyncio.gather(*(one_more(f"b{n}") for n in range(first, min(first + 100, count))))
    yield f"Listing {count:,} bookings", stage.ask("bookings", type="LIST")
    yield f"Losing 1 of 8 agents under {count:,} bookings", lose_a_busy_agent(stage)
    yield f"{RESTART} with those bookings", restart(stage)


async def new_role(stage: Stage, scale: float) -> Rows:
    """The calls are those that the job queue makes."""
    await stage.agents(["cpus:8"] * 100)
    roles = [f"team{number}" for number in range(scaled(2_000, scale))]
    demands = [{"role": role, "demands": [demand("d", "cpus:9")]} for role in roles]
    queue = await stage.framework(roles, demands=demands)
    queue.info.roles.append("new")
    demands = [{"role": "new", "demands": [demand("d", "cpus:1")]}]
    yield (
        f"A job in a new role, beside {len(roles):,} with unrunnable jobs",
        stage.call(queue, "update_framework", framework_info=queue.info, demands=demands),
    )
    yield "EXPLAIN of them all", stage.ask("explain")
    yield "GET_DEMAND of them all", stage.ask("get_demand")


async def role_tree(stage: Stage, scale: float) -> Rows:
    count = scaled(49_900, scale)
    await stage.set_roles({f"team{number}": {"weight": 2} for number in range(count)})
    yield f"GET_ROLE_TREE of {count:,} roles", stage.ask("get_role_tree")
    version = (await stage.ask("get_role_tree")).get_role_tree.settings_version
    yield "A submit's look at them", stage.ask("get_role_tree", known_settings_version=version)
    yield "GET_ROLES of them", stage.ask("get_roles")
    yield "Setting one of them", stage.set_roles({"team0": {"weight": 3}})


async def views(stage: Stage, scale: float) -> Rows:
    count, queue = scaled(10_000, scale), await stage.framework(["eng"])
    await stage.agents(
        ["cpus:4;mem:16384"] * count,
        queue,
        [["cpus:1;mem:1024"] * 4] * count,
        duration_seconds=HOUR,
    )
    yield f"GET_AGENTS of {count:,} agents with {4 * count:,} tasks", stage.ask("get_agents")
    yield "The same again, as the node controller asks", stage.ask("get_agents")
    for kind in ("get_state", "get_tasks", "get_frameworks", "get_metrics"):
        yield f"{kind.upper()} of them", stage.ask(kind)
    yield "A new subscriber to their events", stage.subscribe_to_events()
    yield "A page of the ledger", stage.ask("get_usage", by="ROLE")
    yield "/metrics", stage.http("/metrics")
    yield "Mesos's /state", stage.http("/state")
    yield "Mesos's GET_TASKS in JSON", stage.http("/api/v1", "GET_TASKS")
    yield "Reconciling all the tasks", stage.call(queue, "reconcile")
    yield "The first quota", stage.set_roles({"eng": {"limit": {"cpus": 4 * count}}})
    await stage.call(
        queue, "request", demands=[{"role": "eng", "demands": [demand("d", "cpus:2")]}]
    )
    yield "EXPLAIN of a job that waits under it", stage.ask("explain")
    yield "Tearing down their framework", stage.call(queue, "teardown")
    yield f"{RESTART} with those agents", restart(stage)


async def first_cycle(stage: Stage, scale: float) -> Rows:
    await stage.agents(["cpus:4;mem:16384"] * (count := scaled(10_000, scale)))
    queue = await stage.framework(["eng"])
    demands = [{"role": "eng", "demands": [demand("d", "cpus:4;mem:1024", count)]}]
    yield f"A first cycle over {count:,} agents", stage.call(queue, "request", demands=demands)
    assert len(stage.engine.core.state.offers) == count
    yield "Its framework leaves with all those offers", stage.call(queue, "teardown")
    plan = {"guarantee": {"cpus": 400}, "bookable": True}
    yield "Setting a plan aside on them", stage.set_roles({"ml": plan})


async def large_calls(stage: Stage, scale: float) -> Rows:
    await stage.agents(["cpus:4;mem:16384"] * (count := scaled(10_000, scale)))
    queue = await stage.framework(["eng"])
    jobs = [{"role": "eng", "demand": demand(f"d{n}", "cpus:4;mem:1024")} for n in range(count)]
    yield f"A dry run of {count:,} jobs", stage.ask("explain", what_if=jobs)
    demands = [{"role": "eng", "demands": [demand("d", "cpus:4;mem:1024", count, gang=count)]}]
    yield f"A gang of {count:,}, one to an agent", stage.call(queue, "request", demands=demands)
    assert len(stage.engine.core.state.offers) == count
    yield "Losing one of its agents before it answers", lose_a_busy_agent(stage)
    roles = [RoleSettings(weight=2).to_wire(f"team{number}") for number in range(count)]
    yield (
        f"A settings file of {count:,} roles",
        stage.change("update_roles", roles=roles, from_file=True),
    )


async def reclaim(stage: Stage, scale: float) -> Rows:
    count = scaled(1_000, scale)
    await stage.set_roles({"ml": {"guarantee": {"cpus": count}}})
    borrower, claimant = await stage.framework(["eng"]), await stage.framework(["ml"])
    await stage.agents(["cpus:4"] * count, borrower, [["cpus:1"] * 4] * count, borrowed=True)
    demands = [{"role": "ml", "demands": [demand("d", "cpus:1", count)]}]
    yield (
        f"Reclaiming {count:,} of {4 * count:,} borrowed tasks",
        stage.call(claimant, "request", demands=demands),
    )
    assert stage.engine.core.state.counters["tasks_preempted"] == count


RESTART = "Starting again"
"""A master serves nobody until it has read its store, so these rows have no target."""

SCENES: dict[str, Callable[[Stage, float], Rows]] = {
    scene.__name__: scene
    for scene in (
        explain, series, four_series, full_plan, new_role, role_tree, views, first_cycle,
        large_calls, reclaim,
    )
}  # fmt: skip


def play(scene_and_scale: tuple[str, float]) -> dict[str, dict[str, float]]:
    async def rows(name: str, scale: float) -> dict[str, dict[str, float]]:
        async with staged() as stage:
            scene = SCENES[name](stage, scale)
            return {row: (await watch(work))._asdict() async for row, work in scene}

    collect_in_short_pauses()
    return asyncio.run(rows(*scene_and_scale))


def why_milliseconds(case: tuple[int, int, bool]) -> float:
    """The master's CPU time for one EXPLAIN, just after a change of what is offered."""
    agents, shapes, timed = case

    async def measure() -> float:
        async with staged() as stage:
            await fill_and_queue(stage, agents, shapes, duration_seconds=HOUR if timed else None)
            samples, other = [], await stage.framework(["ops"])
            for number in range(15):
                small = [demand(f"d{number}", "cpus:0.01")]
                await stage.call(other, "request", demands=[{"role": "ops", "demands": small}])
                began = time.process_time()
                await stage.ask("explain", role="eng")
                samples.append(time.process_time() - began)
            return statistics.median(samples) * 1000

    return asyncio.run(measure())


def why(scale: float) -> dict[str, dict[str, float]]:
    figures = {}
    for shapes, timed in ((1, False), (256, False), (1, True), (256, True)):
        few, many = (why_milliseconds((scaled(n, scale), shapes, timed)) for n in (100, 1_000))
        name = f"why, {shapes} waiting, {'with' if timed else 'no'} time limits"
        figures[name] = {"ms_on_few": few, "ms_on_many": many, "growth": many / few}
    return figures


def main(argv: list[str]) -> None:
    names = [*SCENES, "why"]
    parser = argparse.ArgumentParser("python -m benchmarks stalls", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--scale", type=float, default=1.0, help="a fraction of the usual sizes")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(argv)
    if not 0 < options.scale <= 1:
        parser.error("--scale must be above 0, and at most 1")
    results: dict[str, dict[str, float]] = {}

    def show(line: str) -> None:
        if not options.json:
            print(line, flush=True)

    show(f"{'Seconds':<60}{'CPU':>8}{'clock':>8}{'in all':>8}")
    for name in filter(SCENES.__contains__, options.only):
        (rows,) = in_fresh_processes(1, play, (name, options.scale))
        results |= rows
        for row, figures in rows.items():
            verdict = "" if row.startswith(RESTART) else STALL.verdict(figures["cpu_seconds"])
            show(f"{row:<60}{''.join(f'{n:>8.3f}' for n in figures.values())}   {verdict}")
    if "why" in options.only:
        show(f"\n{'Milliseconds of CPU':<60}{'few':>8}{'many':>8}{'ratio':>8}")
        for row, figures in why(options.scale).items():
            results[row] = figures
            verdict = WHY_GROWTH.verdict(figures["growth"])
            show(f"{row:<60}{''.join(f'{n:>8.2f}' for n in figures.values())}   {verdict}")
    if options.json:
        print(json.dumps(results, indent=2))
