"""Second processes inside a running task's isolation, such as health checks."""

import asyncio
import uuid

from prorata_agent.drivers import process
from prorata_agent.supervisor import messages
from prorata_agent.supervisor.confinement import Confinement
from prorata_agent.supervisor.group import Supervisors
from prorata_core.wire import common_pb2 as pb


class Execs:
    def __init__(self, supervisor: Supervisors) -> None:
        self._supervisor = supervisor
        self._running: dict[str, asyncio.Future[messages.Ended]] = {}

    async def run(
        self, launch_id: str, command: pb.CommandInfo, added: Confinement | None = None
    ) -> messages.Ended:
        """Cancelling this kills the process. The mounts of `added` stay with the task."""
        name = f"exec-{uuid.uuid4().hex}"
        self._running[name] = asyncio.get_running_loop().create_future()
        try:
            self._tell(process.spawn_beside(launch_id, name, command)._replace(confinement=added))
            return await self._running[name]
        finally:
            del self._running[name]
            self._tell(messages.Forget(name))

    def claim(self, ended: messages.Ended) -> bool:
        """Take the outcome, if it is that of one of these processes."""
        waiter = self._running.get(ended.id)
        if waiter and not waiter.done():
            waiter.set_result(ended)
        return waiter is not None

    def _tell(self, message: messages.Message) -> None:
        self._supervisor.send(message)
        self._supervisor.flush()
