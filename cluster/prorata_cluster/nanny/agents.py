"""The agents that a nanny runs as plain processes while Ray does not host them."""

import os
import sys
from pathlib import Path

from prorata_agent.drivers.environment import TASKS_PYTHONPATH
from prorata_cluster.nanny.commands import Command, Nanny, python_module
from prorata_core.ray_glue.processes import ProcessId

_PREFIX = "agent-"
# Ray restarts an actor within about 2 s, and then nothing has to change hands.
_DELAY_SECONDS = 5.0


def name_for(work_dir: Path) -> str:
    return _PREFIX + work_dir.name


def stand_by(nanny: Nanny, work_dir: Path) -> None:
    """Have the agent run there once this process has ended. If it runs now, it makes way."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        TASKS_PYTHONPATH: os.environ.get("PYTHONPATH", ""),
    }
    command = Command(
        python_module("prorata_agent.standalone", work_dir),
        environment,
        standby_for=ProcessId.of(os.getpid()),
        delay_seconds=_DELAY_SECONDS,
    )
    nanny.keep(name_for(work_dir), command)
    nanny.await_stop(name_for(work_dir))


def work_directories(nanny: Nanny) -> list[Path]:
    commands = (nanny.command(name) for name in nanny.names() if name.startswith(_PREFIX))
    return [Path(command.argv[-1]) for command in commands if command]


def living_actors(nanny: Nanny) -> list[ProcessId]:
    commands = (nanny.command(name_for(work_dir)) for work_dir in work_directories(nanny))
    return [c.standby_for for c in commands if c and c.standby_for and c.standby_for.alive]
