"""The commands. Every module here has an `app`, a `typer.Typer` whose commands join `prorata`'s.

`prorata NAME` imports the module NAME first, and the others only if the command is not there.
Import Ray, pydantic and the master inside the function that needs them: `--help` loads them all.
"""
