"""`prorata chaos`."""

import asyncio
import secrets
import time
from statistics import median
from typing import Annotated, Any

import typer

from prorata_cli import options, output
from prorata_core.errors import Invalid, ProrataError, Unavailable

app = typer.Typer()

_LONGEST_MINUTES = 24 * 60
_VIOLATIONS_SHOWN = 20


@app.command()
def chaos(
    minutes: Annotated[float, typer.Option(metavar="N", help="How long to go on striking.")] = 2,
    seed: Annotated[
        int | None, typer.Option(metavar="S", help="Picks the faults. Default: a new one.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Kill parts of a scratch cluster under load, and check that nothing is lost or run twice.

    It has its own home and ports, and touches no other cluster.
    """
    if not 0 < minutes <= _LONGEST_MINUTES:
        raise Invalid(f"--minutes is {minutes:g}; use more than 0, up to {_LONGEST_MINUTES}")
    seed = secrets.randbelow(1_000_000) if seed is None else seed
    options.clean_up_on_termination()
    output.note(f"Seed {seed}. Starting three Ray nodes, two frameworks and a provider.")
    report = asyncio.run(_run(minutes, seed))
    if as_json:
        output.print_json(report)
    else:
        _show(report)
    if broken := len(report["violations"]):
        raise ProrataError(f"{output.count(broken, 'promise')} broken with --seed {seed}")


async def _run(minutes: float, seed: int) -> dict[str, Any]:
    from prorata_cluster.chaos import checker
    from prorata_cluster.chaos.storm import Recovery, storm

    recoveries: dict[str, list[Recovery]] = {}
    stuck = []
    async with storm(seed) as running:
        end = time.monotonic() + 60 * minutes
        for fault, node in running.schedule():
            await asyncio.sleep(running.dice.uniform(0, 2))
            try:
                recovery = await running.faults[fault](node)
                await running.await_calm()
            except Unavailable as error:
                stuck.append(f"no recovery from {fault}: {error}")
                break
            recoveries.setdefault(fault, []).append(recovery)
            output.note(f"{fault}: recovered in {recovery.recovered_seconds:.1f} s")
            if time.monotonic() > end:
                break
        violations = stuck + await running.verdict()
        outcomes = checker.outcomes(running.evidence.entries())
    faults = {
        fault: {
            "count": len(all_of_them),
            "noticed_seconds": _spread([each.noticed_seconds for each in all_of_them]),
            "recovered_seconds": _spread([each.recovered_seconds for each in all_of_them]),
        }
        for fault, all_of_them in sorted(recoveries.items())
    }
    return {
        "seed": seed,
        "faults": faults,
        "tasks": dict(outcomes.most_common()),
        "violations": violations,
    }


def _spread(seconds: list[float]) -> dict[str, float]:
    return {"median": round(median(seconds), 2), "longest": round(max(seconds), 2)}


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
