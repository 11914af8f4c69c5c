"""`prorata sim`: the production allocator under a virtual clock."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from prorata_cli import options, output
from prorata_cli.commands.sim_trace import trace

app = typer.Typer()
group = typer.Typer(help="Try the allocator on a scenario or a workload, with no cluster.")
app.add_typer(group, name="sim")

Fairness = Annotated[
    Literal["hdrf", "mesos"], typer.Option(help="How a parent role's share is reckoned.")
]


@group.command()
def replay(
    file: Annotated[Path, typer.Argument(help="A scenario, as JSON.")],
    fairness: Fairness = "hdrf",
    as_json: options.Json = False,
) -> None:
    """Play a scripted scenario, and show what each cycle offers."""
    from prorata_sim.replay import replay
    from prorata_sim.replay_format import read_scenario

    cycles = replay(read_scenario(file), fairness)
    if as_json:
        output.print_json([asdict(cycle) for cycle in cycles])
        return
    rows: list[list[object]] = []
    for number, cycle in enumerate(cycles, start=1):
        offers = [[number, o.framework, o.role, o.agent, o.resources] for o in cycle.offers]
        rows += offers or [[number, None, None, None, output.Styled("no offers", "dim")]]
    columns = ["cycle", "framework", "role", "agent", "resources"]
    output.table(columns, rows, empty="The scenario has no allocate step.")


@group.command(name="fairness")
def fairness_under_churn(
    file: Annotated[Path, typer.Argument(help="A list of role trees, as JSON.")],
    fairness: Fairness = "hdrf",
    as_json: options.Json = False,
) -> None:
    """Show how many tasks each role holds on average while tasks keep ending."""
    from prorata_sim.fairness import mean_tasks, read_cases

    results = [(case, mean_tasks(case, fairness)) for case in read_cases(file)]
    if as_json:
        output.print_json({case.name: means for case, means in results})
        return
    rows = []
    for case, means in results:
        for role, mean in means.items():
            fair = case.fair_tasks.get(role)
            shortfall = None if fair is None else f"{max(case.shortfall(role, mean), 0):.1%}"
            rows.append([case.name, role, f"{mean:.1f}", fair, shortfall])
    columns = ["case", "role", "mean tasks", "fair tasks", "shortfall"]
    output.table(columns, rows, empty="No role in the file has a task.")


group.command()(trace)
