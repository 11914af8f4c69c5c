"""Noticing that a leader is cut off from the cluster, though it still reaches the database."""

import math
from collections.abc import Callable

from prorata_master.protocol.state.entities import Agent, Presence
from prorata_master.protocol.state.state import State

_LONGEST_PATIENCE_SECONDS = 3600.0


class PartitionWatch:
    """The agents may all be off, so each time that it gives up in vain, it waits twice as long."""

    def __init__(self, patience_seconds: float, is_local: Callable[[Agent], bool]) -> None:
        self._first_patience_seconds = self._patience_seconds = patience_seconds
        self._is_local = is_local
        self._alone_since = math.inf

    def begin_term(self) -> None:
        self._alone_since = math.inf

    def should_give_way(self, state: State, has_standby: bool, now: float) -> bool:
        if not all(map(self._is_local, state.agent_links.values())):
            self._patience_seconds, self._alone_since = self._first_patience_seconds, math.inf
            return False
        awaited = (agent for agent in state.agents.values() if agent.presence is not Presence.GONE)
        if not has_standby or all(map(self._is_local, awaited)):
            self._alone_since = math.inf
            return False
        self._alone_since = min(self._alone_since, now)
        if now - self._alone_since < self._patience_seconds:
            return False
        self._patience_seconds = min(2 * self._patience_seconds, _LONGEST_PATIENCE_SECONDS)
        return True
