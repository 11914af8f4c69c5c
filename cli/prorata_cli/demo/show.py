"""Running the demo."""

import time
from collections.abc import Mapping

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from prorata_cli.demo import screen, timesheet
from prorata_cli.demo.script import ACTS, CPUS_PER_NODE, NODES, TEAMS, WEIGHTS, Act
from prorata_cluster.scratch import ScratchCluster
from prorata_sdk import run_as_actor
from prorata_sdk.testing import Batch

# Unlike one another, so that tasks do not end in step.
_TASK_SECONDS = dict(zip(TEAMS, (0.5, 0.6, 0.7), strict=True))
_SETTLE_SECONDS = 1.2
_MEASURE_SECONDS = 3.0
# On a busy machine one stall can skew a short measurement, so one that misses goes on.
_LONGEST_SECONDS = 8.0
_FRAME_SECONDS = 0.1


def run(console: Console) -> list[dict[str, float]]:
    """Returns the shares measured in each act."""
    console.print(screen.introduction())
    roles = {role: {"weight": weight} for role, weight in WEIGHTS.items()}
    settings = {"roles": roles, "agent": {"isolation": "watch"}}
    cluster = ScratchCluster(settings, NODES, f"cpus:{CPUS_PER_NODE};mem:1GiB;disk:1GiB")
    try:
        with console.status("Starting Ray, a master and an agent on each node"):
            cluster.up()
        with cluster.ray():
            return _play(console, cluster)
    finally:
        with console.status("Clearing up"):
            cluster.close()


def _play(console: Console, cluster: ScratchCluster) -> list[dict[str, float]]:
    sheet = timesheet.Timesheet(cluster.directory / "timesheet")
    with console.status("Starting a framework for each team"):
        actors = {
            team: run_as_actor(Batch(sheet.command(seconds), role=team), cluster.endpoint())
            for team, seconds in _TASK_SECONDS.items()
        }
        names = {agent["id"]: agent["name"] for agent in cluster.json("agents")}
        for actor in actors.values():
            actor.ready()
    results = []
    for number, act in enumerate(ACTS, start=1):
        for team, due in act.due.items():
            actors[team].call("resume" if due else "pause")
        console.print(Text(f"{number}. {act.title}\n", "bold"))
        shares = _watch(console, act, sheet, names)
        moral = "These shares are wrong." if act.misses(shares) else act.moral
        console.print(screen.shares(act, shares, final=True), Text(f"\n  {moral}\n"))
        results.append(shares)
    console.print(Text(f"Measured by {len(sheet)} real tasks, which each wrote down when it ran."))
    return results


def _watch(
    console: Console, act: Act, sheet: timesheet.Timesheet, names: Mapping[str, str]
) -> dict[str, float]:
    start = timesheet.now() + _SETTLE_SECONDS
    with Live(console=console, transient=True, auto_refresh=False) as live:
        while True:
            now = timesheet.now()
            sheet.catch_up()
            # While it settles, the bars follow the last moments.
            shares = sheet.shares(min(start, now - 1), now)
            if now - start > (_LONGEST_SECONDS if act.misses(shares) else _MEASURE_SECONDS):
                return shares
            nodes = screen.nodes(names, sheet.running())
            live.update(Group(screen.shares(act, shares, final=False), nodes), refresh=True)
            time.sleep(_FRAME_SECONDS)
