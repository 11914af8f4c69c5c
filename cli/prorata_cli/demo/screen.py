"""The demo's pictures. They move on a terminal; elsewhere only each act's last is printed."""

from collections.abc import Mapping, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from prorata_cli import output
from prorata_cli.demo.script import CPUS_PER_NODE, NODES, TEAMS, WEIGHTS, Act
from prorata_cli.demo.timesheet import Run

_COLOURS = dict(zip(TEAMS, ("cyan", "magenta", "yellow"), strict=True))
_BAR_CELLS = 40


def introduction() -> RenderableType:
    text = Text(f"Three teams share {NODES} Ray nodes of {CPUS_PER_NODE} CPUs each.\n", "bold")
    tree = Text()
    for role, weight in WEIGHTS.items():
        indented = "  " * role.count("/") + role
        tree.append(f"  {indented:<13}", _COLOURS.get(role, "")).append(f"weight {weight}\n")
    return Group(text, tree)


def shares(act: Act, measured: Mapping[str, float], *, final: bool) -> RenderableType:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    table.add_column("role")
    table.add_column("share of the time that tasks ran", no_wrap=True)
    table.add_column("measured", justify="right")
    table.add_column("due", justify="right")
    table.add_column()
    for team, due in act.due.items():
        share = measured.get(team, 0.0)
        verdict = Text("wrong", "red") if team in act.misses(measured) else Text("ok", "green")
        table.add_row(
            Text(team, _COLOURS[team]),
            _bar(share, due, _COLOURS[team]),
            output.percent(share),
            output.percent(due),
            verdict if final else "",
        )
    return table


def nodes(names: Mapping[str, str], running: Sequence[Run]) -> RenderableType:
    """A cell for each CPU, with the team that is on it now."""
    picture = Text()
    for agent_id, name in names.items():
        teams = sorted(run.role for run in running if run.agent_id == agent_id)
        picture.append(f"\n  {name:<11}", "dim")
        for team in teams:
            picture.append(f"{team.rpartition('/')[2]:^9}", f"reverse {_COLOURS[team]}").append(" ")
        picture.append(f"{'·':^9} " * (CPUS_PER_NODE - len(teams)), "dim")
    return picture


def _bar(share: float, due: float, colour: str) -> Text:
    """Filled to `share`, and shaded on to `due`."""
    filled = round(share * _BAR_CELLS)
    owed = max(0, round(due * _BAR_CELLS) - filled)
    rest = _BAR_CELLS - filled - owed
    return Text.assemble(("█" * filled + "░" * owed, colour), ("·" * rest, "dim"))
