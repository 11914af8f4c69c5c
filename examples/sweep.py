"""Runs each argument as a shell command, as many at once as the cluster allows.

python examples/sweep.py 'echo one' 'echo two' 'exit 3'
"""

import sys
from collections.abc import Sequence

from prorata_sdk import Demand, Framework, Offer, Task, Update


class Sweep(Framework):
    def __init__(self, commands: Sequence[str]) -> None:
        super().__init__()
        self.waiting = list(commands)
        self.launched: dict[str, str] = {}

    async def on_start(self) -> None:
        self.plan()

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            while offer.room:
                command = self.waiting.pop(0)
                self.launched[offer.launch(Task(command))] = command

    async def on_update(self, update: Update) -> None:
        if update.interrupted:  # its node died, say
            self.waiting.append(self.launched.pop(update.task_id))
        elif update.ended:
            print(f"{self.launched.pop(update.task_id)}: exit {update.exit_code}")
        self.plan()

    def plan(self) -> None:
        self.driver.declare(Demand("cpus:1;mem:128", count=len(self.waiting)))
        if not self.waiting and not self.launched:
            self.driver.teardown()


if __name__ == "__main__":
    Sweep(sys.argv[1:]).run()
