"""The steady load: frameworks that write down all that they do and are told, and a provider."""

import os
import random
from collections.abc import Sequence
from pathlib import Path

from prorata_cluster.chaos.event_log import EventLog, line
from prorata_sdk import Demand, Framework, Grant, Offer, Provider, Task, Update

SEATS = 2
MARK = "PRORATA_CHAOS_EVIDENCE"
"""In the environment of every task, so that any of their processes can be found."""

_BACKLOG = 1000
# It leaves a detached child behind on purpose: that must end with the task.
_SCRIPT = f"""
echo "$(date +%s.%N) started $PRORATA_TASK_ID $PRORATA_AGENT_ID ${{SEAT:--}}" >> "${MARK}"
(setsid sleep 3600 &)
sleep $1
echo "$(date +%s.%N) exited $PRORATA_TASK_ID $2" >> "${MARK}"
exit $2
"""


class Worker(Framework):
    """After a restart it learns from the event log what it had launched, as from a database."""

    def __init__(self, role: str, event_log: Path, seed: int) -> None:
        super().__init__(role, roles=role)
        self._role, self._seed = role, seed
        self._event_log = EventLog(event_log)
        self._unsaved: list[str] = []
        self._quiet = False

    def go_quiet(self) -> None:
        self._quiet = True
        self._declare()

    def unfinished(self) -> list[str]:
        return list(self.driver.tasks)

    def pid(self) -> int:
        return os.getpid()

    async def on_start(self) -> None:
        entries = self._event_log.entries()
        ended = {entry.details[0] for entry in entries if entry.what == "told-end"}
        launched = [
            e.details for e in entries if e.what == "launched" and e.details[2] == self._role
        ]
        for task_id, agent_id, _ in launched:
            if task_id not in ended:
                self.driver.adopt(task_id, agent_id)
        self._rng = random.Random(f"{self._seed} {self._role} {len(launched)}")
        self._declare()

    async def on_connected(self) -> None:
        self._event_log.append([line("connected", self._role)])

    async def on_disconnected(self) -> None:
        self._event_log.append([line("disconnected", self._role)])

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            self._unsaved.append(line("offered", offer.agent_id, self._role))
            while offer.room:
                task_id = offer.launch(self._task())
                self._unsaved.append(line("launched", task_id, offer.agent_id, self._role))
        self._declare()

    async def on_update(self, update: Update) -> None:
        what = "told-end" if update.ended else "told"
        self._unsaved.append(line(what, update.task_id, update.state.name, update.exit_code))

    async def checkpoint(self) -> None:
        self._event_log.append(self._unsaved)
        self._unsaved.clear()

    def _declare(self) -> None:
        count = 0 if self._quiet else _BACKLOG
        self.driver.declare(Demand("cpus:1;mem:32", count))
        self.driver.declare(Demand("cpus:1;mem:32;seats:1", count, id="seat", priority=1))

    def _task(self) -> Task:
        seconds, code = self._rng.uniform(0.05, 1.5), self._rng.choice([0, 0, 0, 3, 7])
        arguments = ["sh", "-c", _SCRIPT, "task", f"{seconds:.2f}", str(code)]
        return Task(arguments, env={MARK: str(self._event_log.path)})


class Seats(Provider):
    name = "seats"
    external = True
    numbered = True

    async def capacity(self) -> str:
        return f"seats:{SEATS}"

    async def publish(self, grant: Grant) -> None:
        grant.env["SEAT"] = str(grant.units["seats"][0])


if __name__ == "__main__":
    Seats().run()
