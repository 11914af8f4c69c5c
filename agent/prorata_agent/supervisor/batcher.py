"""When the supervisor's news goes to the agent.

Each batch costs the agent, the master and a framework more than each message in it does. But ends
bring the next spawns, so they gather only while there is more other work in hand: spawns that
wait here, and earlier ends whose spawns are on their way. Nothing waits for the news of a
chain, which gathers in any case.
"""

import math

_LONGEST_SECONDS = 0.025
_CHAIN_SECONDS = 0.05
# An end that has brought no spawn by then is not going to.
_ANSWER_SECONDS = 0.05


class Batcher:
    def __init__(self) -> None:
        self._spawns_waiting = self._ends_unsent = self._ends_unanswered = 0
        self._ready_at = self._latest_at = math.inf
        self._answers_until = 0.0

    @property
    def send_at(self) -> float:
        """Infinite if there is no news."""
        answers_expected = self._ends_unanswered if self._ready_at < self._answers_until else 0
        busy = self._spawns_waiting + answers_expected > self._ends_unsent
        return min(self._ready_at + busy * _LONGEST_SECONDS, self._latest_at)

    def spawn_ordered(self) -> None:
        self._spawns_waiting += 1
        self._ends_unanswered = max(0, self._ends_unanswered - 1)

    def spawn_done(self) -> None:
        self._spawns_waiting -= 1

    def noted(self, now: float, *, can_wait: bool = False) -> None:
        if can_wait:
            self._latest_at = min(self._latest_at, now + _CHAIN_SECONDS)
        else:
            self._ready_at = min(self._ready_at, now)

    def ended(self, now: float) -> None:
        self.noted(now)
        self._ends_unsent += 1

    def sent(self, now: float) -> None:
        waited_in_vain = now >= self._ready_at + _LONGEST_SECONDS
        if waited_in_vain or now >= self._answers_until:
            self._ends_unanswered = 0
        if self._ends_unsent:
            self._answers_until = now + _ANSWER_SECONDS
        self._ends_unanswered += self._ends_unsent
        self._ready_at = self._latest_at = math.inf
        self._ends_unsent = 0
