"""Calls that have met a bug are refused for a time, since each bug costs everyone a restart."""

from prorata_core.errors import ProrataError
from prorata_core.units import format_duration
from prorata_master.protocol.state.events import (
    AgentReported,
    Event,
    FrameworkCalled,
    OperatorCalled,
)
from prorata_master.protocol.state.state import State

_FIRST_SECONDS = 10.0
_LONGEST_SECONDS = 600.0

Source = tuple[str, str, object]
"""A principal, its framework's name or agent's id, and a type of call."""


class CrashBackoff:
    def __init__(self) -> None:
        self._sources: dict[Source, tuple[float, float]] = {}
        """Until when each is refused, and for how long in all."""

    def blame(self, source: Source, steady: float) -> None:
        _, earlier = self._sources.get(source, (0.0, _FIRST_SECONDS / 2))
        seconds = min(2 * earlier, _LONGEST_SECONDS)
        self._sources[source] = steady + seconds, seconds

    def refusal(self, source: Source | None, steady: float) -> ProrataError | None:
        if source not in self._sources or (left := self._sources[source][0] - steady) <= 0:
            return None
        return ProrataError(
            "internal error; the master's log has details, and it refuses such calls of yours "
            f"for {format_duration(max(1, round(left)))}"
        )


def source_of(event: Event, state: State) -> Source | None:
    """It is the same on the sender's next connection, and to the next master."""
    match event:
        case FrameworkCalled(link, principal, call):
            framework = state.framework_links.get(link)
            info = framework.info if framework else call.subscribe.framework_info
            return principal.name, f"framework {info.name!r}", call.type
        case AgentReported(link, principal, report):
            agent = state.agent_links.get(link)
            agent_id = agent.id if agent else report.register.agent_info.id.value
            return principal.name, f"agent {agent_id!r}", report.WhichOneof("report")
        case OperatorCalled(_, principal, call):
            return principal.name, "", call.type
    return None
