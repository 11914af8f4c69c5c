"""`prorata chaos`."""

import asyncio
import secrets
from typing import Annotated, Any

import typer

from prorata_cli import options, output
from prorata_core.errors import Invalid, ProrataError

app = typer.Typer()

_LONGEST_MINUTES = 24 * 60
_VIOLATIONS_SHOWN = 20


@app.command()
def chaos(
    minutes: Annotated[float, typer.Option(metavar="N", help="How long to go on striking.")] = 2,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Picks the faults. Default: a new one.")
    ] = None,
    standby: Annotated[
        bool,
        typer.Option(
            "--standby",
            help="Add a standby master, and strike the leader's host and PostgreSQL too. "
            "It needs PostgreSQL's programs, and starts a server of its own.",
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Kill parts of a scratch cluster under load, and check that nothing is lost or run twice.

    It has its own home and ports, and touches no other cluster.
    """
    from prorata_cluster.chaos.campaign import run

    if not 0 < minutes <= _LONGEST_MINUTES:
        raise Invalid(f"--minutes is {minutes:g}; use more than 0, up to {_LONGEST_MINUTES}")
    seed = secrets.randbelow(1_000_000) if seed is None else seed
    options.clean_up_on_termination()
    output.note(f"Seed {seed}. Starting three Ray nodes, two frameworks and a provider.")
    report = asyncio.run(run(minutes, seed, standby=standby))
    if as_json:
        output.print_json(report)
    else:
        _show(report)
    if broken := len(report["violations"]):
        how = f"--seed {seed}" + " --standby" * standby
        raise ProrataError(f"{output.count(broken, 'promise')} broken with {how}")


def _show(report: dict[str, Any]) -> None:
    output.table(
        ["fault", "times", "noticed", "at worst", "recovered", "at worst"],
        [
            [
                fault,
                entry["count"],
                *(
                    f"{s:.2f} s"
                    for key in ("noticed_seconds", "recovered_seconds")
                    for s in entry[key].values()
                ),
            ]
            for fault, entry in report["faults"].items()
        ],
    )
    ends = ", ".join(f"{count} {state.lower()}" for state, count in report["tasks"].items())
    output.say()
    output.say(f"{sum(report['tasks'].values())} tasks: {ends}. Two in five fail on purpose.")
    for violation in report["violations"][:_VIOLATIONS_SHOWN]:
        output.say(output.Styled("broken: ", "red"), violation)
    if not report["violations"]:
        output.say(
            output.Styled("Every promise held: ", "green"),
            "one end for each task, true exit codes, no launch run twice, nothing overcommitted, "
            "no process orphaned, and all resources free at the end.",
        )
