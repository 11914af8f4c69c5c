"""The three commands that make up `prorata shell`.

The job's own command only waits on a pipe. The shell runs beside it, as for `prorata exec`, and
its exit code is then written to the pipe, and so becomes the job's.
"""

from collections.abc import Sequence

_PIPE = '"$PRORATA_PRIVATE_DIR/shell"'
_BEST_SHELL = "command -v bash >/dev/null && exec bash; exec sh"

HOLDER = ("sh", "-c", f'mkfifo {_PIPE} && read -r code <{_PIPE} && exit "$code"')


def once_ready(command: Sequence[str]) -> list[str]:
    """A Ray job's own command starts only when its Ray is up."""
    line = f'until [ -p {_PIPE} ]; do sleep 0.1; done; exec "$@"'
    return ["sh", "-c", line, "sh", *(command or ("sh", "-c", _BEST_SHELL))]


def ending_with(exit_code: int) -> list[str]:
    return ["sh", "-c", f"echo {exit_code} >{_PIPE}"]
