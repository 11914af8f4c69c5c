"""Estimates pi with Python functions as tasks: `python examples/estimate_pi.py`."""

import random
from collections.abc import Sequence
from functools import partial

from prorata_sdk import Demand, Framework, Offer, Task, Update

TASKS = 4
DARTS = 100_000


def hits(seed: int) -> int:
    dart = random.Random(seed).random
    return sum(dart() ** 2 + dart() ** 2 < 1 for _ in range(DARTS))


class EstimatePi(Framework):
    def __init__(self) -> None:
        super().__init__()
        self.seeds = list(range(TASKS))
        self.counts: list[int] = []

    async def on_start(self) -> None:
        self.driver.declare(Demand("cpus:1;mem:128", count=len(self.seeds)))

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        for offer in offers:
            while offer.room:
                seed = self.seeds.pop()
                offer.launch(Task(partial(hits, seed), id=str(seed)))

    async def on_update(self, update: Update) -> None:
        if update.interrupted:
            self.seeds.append(int(update.task_id))
            self.driver.declare(Demand("cpus:1;mem:128", count=len(self.seeds)))
        elif update.ended:
            self.counts.append(update.result())  # raises TaskFailed, with the task's traceback
        if len(self.counts) == TASKS:
            print(f"pi is about {4 * sum(self.counts) / (TASKS * DARTS):.2f}")
            self.driver.teardown()

    async def on_error(self, error: Exception) -> None:
        raise error  # end the run, where the default is to log it and try again


if __name__ == "__main__":
    EstimatePi().run()
