"""The agent as a plain process, for as long as Ray cannot host it. SIGTERM leaves its tasks."""

import asyncio
import logging
import signal
import sys
from pathlib import Path

from prorata_agent.spec import AgentSpec
from prorata_agent.work_directory import WorkDirectory
from prorata_core import logs
from prorata_core.errors import ProrataError
from prorata_core.garbage import collect_seldom

log = logging.getLogger("prorata.agent")


async def serve(work_dir: Path) -> None:
    leave = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, leave.set)
    service = AgentSpec.load(work_dir).service(work_dir)
    await service.start()
    log.warning("Ray does not host this agent at present, so it runs as a plain process")
    await leave.wait()
    await service.stop(keep_tasks=True)


async def end_tasks(work_dir: Path) -> str:
    """End the tasks and the supervisor that an agent has left there. Returns its node's id."""
    spec = AgentSpec.load(work_dir)
    if WorkDirectory(work_dir).is_supervised:
        service = spec.service(work_dir)
        await service.start()
        await service.stop()
    return spec.node.id


if __name__ == "__main__":
    collect_seldom()
    logs.log_to(Path(sys.argv[1], "agent.log"))
    try:
        asyncio.run(serve(Path(sys.argv[1])))
    except ProrataError as error:
        sys.exit(f"the agent cannot start: {error}")
