"""Each module starts one system on this machine, and has it run many copies of one program.

It has `missing()`, which names what is not installed, and `started(at_once)`, a context manager
whose value is a `Run`.
"""

from collections.abc import Callable

PROGRAM = "/bin/true"

Run = Callable[[int], None]
"""Runs so many copies, and returns once it has heard that all have succeeded."""
