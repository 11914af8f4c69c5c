"""An agent's supervisors as one: the current generation, and earlier ones that still have tasks.

Every new task goes to the current one. An earlier one is ended when its last task has.
"""

import asyncio
import logging
import signal
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from prorata_agent.supervisor import messages, version_1
from prorata_agent.supervisor.generations import Generation
from prorata_agent.supervisor.link import SupervisorLink
from prorata_core.settings.agent import AgentSettings

log = logging.getLogger("prorata.agent")

_OUTPUT_SECONDS = 1.0
_DIED = "its supervisor or its node died, and what was left of it has been killed"


class Supervisors:
    def __init__(
        self,
        work_dir: Path,
        agent_id: str,
        settings: AgentSettings,
        configuration: messages.Configure,
        deliver: Callable[[list[messages.Message]], None],
        measure_output: Callable[[str], Sequence[int]],
    ) -> None:
        """`deliver` gets one `Greeting` for all, in one list with the outcomes that it announces.

        `measure_output` is for the tasks of release 0.1.0, which write their own files.
        """
        self._work_dir = work_dir
        self._deliver = deliver
        self._measure_output = measure_output
        link_to = partial(SupervisorLink, work_dir, agent_id, configuration)
        current = Generation.current(settings.isolation, settings.cgroup_parent or "")
        self._current = link_to(current, self._hear_current)
        self._earlier = {
            each: link_to(each, partial(self._hear_earlier, each))
            for each in current.others_in(work_dir)
        }
        self._adopted: dict[str, tuple[Generation, int]] = {}
        """The generation and the pid of each process that an earlier supervisor has."""
        self._held_back: list[messages.Message] | None = []
        """What the earlier ones said before the current one's first greeting."""
        self._kept = b""
        self._errands: list[asyncio.Task[None]] = []
        self._retiring: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        for link in (*self._earlier.values(), self._current):
            await link.start()
        for generation, link in list(self._earlier.items()):
            if link.version == version_1.VERSION:
                self._errands.append(asyncio.create_task(self._watch_output(generation)))
            self._retire_if_idle(generation)

    def send(self, message: messages.Message) -> None:
        if not self._earlier:
            self._current.send(message)
        elif isinstance(message, messages.Renew):
            for link in (self._current, *self._earlier.values()):
                link.send(message)
        elif generation := self._generation_for(message):
            self._send_to_earlier(generation, message)
        else:
            self._current.send(message)

    def flush(self) -> None:
        self._current.flush()
        for link in self._earlier.values():
            link.flush()

    async def stop(self, *, end_supervisor: bool) -> None:
        for errand in self._errands:
            errand.cancel()
        if end_supervisor:
            for generation in list(self._earlier):
                self._retire(generation)
        links = self._current, *self._earlier.values()
        stops = (link.stop(end_supervisor=end_supervisor) for link in links)
        await asyncio.gather(*stops, *self._retiring)

    def _generation_for(self, message: messages.Message) -> Generation | None:
        match message:
            case messages.Spawn(beside=name) | messages.Signal(name) | messages.Resize(name):
                pass
            case messages.Forget(name) | messages.Measure(name):
                pass
            case _:
                return None
        return self._adopted[name][0] if name in self._adopted else None

    def _send_to_earlier(self, generation: Generation, message: messages.Message) -> None:
        link = self._earlier[generation]
        link.send(message)
        if isinstance(message, messages.Measure) and link.version == version_1.VERSION:
            self._deliver([messages.Measured(message.id)])  # It has no meter, and will not answer.
        elif isinstance(message, messages.Spawn):
            self._adopted[message.id] = generation, 0
        elif isinstance(message, messages.Forget):
            del self._adopted[message.id]
            self._retire_if_idle(generation)

    def _hear_current(self, received: list[messages.Message]) -> None:
        if received and isinstance(greeting := received[0], messages.Greeting):
            pids = greeting.pids | {name: pid for name, (_, pid) in self._adopted.items()}
            received[0] = greeting._replace(pids=pids, kept=greeting.kept or self._kept)
            received += self._held_back or ()
            self._held_back = None
        self._deliver(received)

    def _hear_earlier(self, generation: Generation, received: list[messages.Message]) -> None:
        if generation not in self._earlier:
            return
        if received and isinstance(greeting := received[0], messages.Greeting):
            # If it has died, this is its successor, which has killed what it left.
            lost = [name for name in self._processes_of(generation) if name not in greeting.pids]
            received[:1] = [
                messages.Ended(name, 128 + signal.SIGKILL, error=_DIED, node_fault=True)
                for name in lost
            ]
            self._adopted |= {name: (generation, pid) for name, pid in greeting.pids.items()}
            self._kept = greeting.kept or self._kept
        for index, message in enumerate(received):
            if isinstance(message, messages.Ended) and not message.output_sizes:
                received[index] = message._replace(output_sizes=self._measure_output(message.id))
        if self._held_back is None:
            self._deliver(received)
        else:
            self._held_back += received

    async def _watch_output(self, generation: Generation) -> None:
        told: dict[str, Sequence[int]] = {}
        while names := self._processes_of(generation):
            sizes = {name: self._measure_output(name) for name in names}
            self._deliver([messages.Wrote(n, s) for n, s in sizes.items() if s != told.get(n)])
            told = sizes
            await asyncio.sleep(_OUTPUT_SECONDS)

    def _processes_of(self, generation: Generation) -> list[str]:
        return [name for name, (own, _) in self._adopted.items() if own == generation]

    def _retire_if_idle(self, generation: Generation) -> None:
        if all(own != generation for own, _ in self._adopted.values()):
            self._retire(generation)

    def _retire(self, generation: Generation) -> None:
        async def end(link: SupervisorLink) -> None:
            await link.stop(end_supervisor=True)
            generation.clear_away(self._work_dir)
            log.info("an earlier supervisor has no task left, and has been ended")

        self._retiring.append(asyncio.create_task(end(self._earlier.pop(generation))))
