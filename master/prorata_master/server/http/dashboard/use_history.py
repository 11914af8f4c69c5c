"""What each role held over time, from the ledger's attempts."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate

from prorata_core.roles import is_within
from prorata_core.wire.accounting_pb2 import Page, Query
from prorata_master.protocol.accounting.reading import phases_in

Series = list[float]
"""The average of what was held in each step."""


class UseHistory:
    """An attempt costs the same however many steps it spans, since only its two ends are noted."""

    def __init__(self, now: float, seconds: int, step: int) -> None:
        # Steps lie on multiples of their length, so that the past keeps its shape as time goes on.
        self.since, self.until, self.step = (now - seconds) // step * step, now, step
        self.query = Query(by=Query.ATTEMPT, since=self.since, until=now)
        self.steps = math.ceil((now - self.since) / step)
        self._changes: dict[tuple[str, str], dict[int, float]] = {}
        """By resource and role, how much more was held in a step than in the one before it."""

    def add(self, page: Page) -> None:
        for attempt in page.attempts:
            for phase, start, end in phases_in(attempt, self.since, self.until):
                if start < end:
                    opens, closes = self._place(start), self._place(end)
                    for resource, amount in attempt.resources.items():
                        self._change(resource, phase.role, opens, amount)
                        self._change(resource, phase.role, closes, -amount)

    def parts_of(self, subtree: str, resource: str) -> tuple[str, dict[str, Series]]:
        """What was held by a role itself, and by each child with all that is below it.

        If one child has held it all, that child is split instead. The role that is split is first.
        """
        held = {
            role: changes
            for (name, role), changes in self._changes.items()
            if name == resource and is_within(role, subtree)
        }
        while len(parts := _by_child(held, subtree)) == 1 and subtree not in parts:
            [subtree] = parts
        return subtree, {
            part: self._series(held[role] for role in roles) for part, roles in parts.items()
        }

    def mean(self, series: Series) -> float:
        """The last step is not yet over, and counts for less."""
        to_come = self.since + self.steps * self.step - self.until
        return (sum(series) * self.step - series[-1] * to_come) / (self.until - self.since)

    def _place(self, time: float) -> tuple[int, float]:
        """The step in which a time lies, and the part of that step that is over by then."""
        index = min(int((time - self.since) // self.step), self.steps - 1)
        opens = self.since + index * self.step
        return index, (time - opens) / min(self.step, self.until - opens)

    def _change(self, resource: str, role: str, place: tuple[int, float], amount: float) -> None:
        index, over = place
        if (changes := self._changes.get((resource, role))) is None:
            changes = self._changes[resource, role] = defaultdict(float)
        changes[index] += amount * (1 - over)
        changes[index + 1] += amount * over

    def _series(self, roles: Iterable[Mapping[int, float]]) -> Series:
        changes = [0.0] * (self.steps + 1)
        for each in roles:
            for index, change in each.items():
                changes[index] += change
        return [max(0.0, round(level, 6)) for level in accumulate(changes[:-1])]


def _by_child(roles: Iterable[str], subtree: str) -> dict[str, list[str]]:
    depth, parts = subtree.count("/") + 2 if subtree else 1, defaultdict(list)
    for role in roles:
        parts["/".join(role.split("/")[:depth])].append(role)
    return parts
