"""`prorata demo`."""

import typer

from prorata_cli import options, output
from prorata_cli.demo.script import ACTS, TOLERANCE
from prorata_core.errors import ProrataError

app = typer.Typer()


@app.command()
def demo(as_json: options.Json = False) -> None:
    """Watch three teams share a scratch cluster.

    It has its own home and ports, so it can run beside a real cluster. It leaves nothing behind.
    """
    from rich.console import Console

    from prorata_cli.demo import show

    options.clean_up_on_termination()
    results = list(zip(ACTS, show.run(Console(quiet=as_json, highlight=False)), strict=True))
    if as_json:
        output.print_json(
            [
                {"act": act.title, "due": act.due, "measured": dict.fromkeys(act.due, 0) | shares}
                for act, shares in results
            ]
        )
    if missed := sorted({team for act, shares in results for team in act.misses(shares)}):
        raise ProrataError(
            f"{' and '.join(missed)} missed the due share by more than {TOLERANCE * 100:g} points"
        )
    if not as_json:
        output.say("Next: `prorata up`, and then `prorata run -- echo hello`.")
