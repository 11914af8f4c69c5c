"""Refusing a change that would take from running tasks what they have. It is pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from prorata_core.errors import Conflict
from prorata_core.presenters.cluster import Agent, agent_name
from prorata_core.queue_link import ADDRESS_LABEL
from prorata_core.resources import Quantities, Resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.settings.providers import ProviderSettings
from prorata_core.states import TERMINAL_TASK_STATES
from prorata_core.units import MILLI, format_amount, format_duration
from prorata_core.wire.common_pb2 import FrameworkInfo, Task

SHORTEST_LEASE_SECONDS = 60.0
"""A shorter lease could run out while the master and the agents are replaced."""

_MIB = 1 << 20
# With another of these, what a task has of a provider would be something else, or nowhere.
_IDENTITY = ("type", "scope", "nodes", "path")


@dataclass(frozen=True, slots=True)
class Holdings:
    """What the master says of the cluster. It is empty if the master does not answer."""

    agents: Sequence[Agent] = ()
    tasks: Sequence[Task] = ()
    frameworks: Sequence[FrameworkInfo] = ()

    def check_nodes(self, offers: Mapping[str, Quantities | None]) -> None:
        """By agent id, the most that each would offer, or None if its node is to go."""
        for agent in self.agents:
            name, offer = agent_name(agent), offers.get(agent.agent_info.id.value, Quantities())
            advice = f"wait for them, or move them with `prorata agents drain {name}`"
            if offer is None and agent.task_count:
                raise Conflict(f"{name} would be removed, and it runs tasks; {advice}")
            if offer is None or agent.agent_info.id.value not in offers:
                continue
            total = _own(resources_from_wire(agent.total_resources))
            for resource, held in _own(resources_from_wire(agent.allocated_resources)).items():
                if offer[resource] < min(held, total[resource]):
                    raise Conflict(
                        f"{name} would offer {resource}:{format_amount(offer[resource])}, and its "
                        f"tasks hold {format_amount(held)}; {advice}"
                    )

    def check_providers(
        self, before: Iterable[ProviderSettings], after: Iterable[ProviderSettings]
    ) -> None:
        kept = {provider.name: provider for provider in after}
        for old in before:
            new = kept.get(old.name)
            for held in self._held_of(old):
                if problem := _loss(old, new, held):
                    raise Conflict(
                        f"tasks use the provider {old.name}, which would {problem}; "
                        "wait for them, or end them"
                    )

    def check_leases(self) -> None:
        for task in self._running:
            if 0 < task.lease_seconds < SHORTEST_LEASE_SECONDS:
                raise Conflict(
                    f"task {task.task_id.value} has a lease of "
                    f"{format_duration(task.lease_seconds)}, which could run out during the "
                    "change; wait for it, or end it"
                )

    def check_frameworks(self, consequence: str) -> None:
        """For a change after which only the job queue is sure to come back for its tasks."""
        busy = {task.framework_id.value for task in self._running}
        for info in self.frameworks:
            labels = {label.key for label in info.labels.labels}
            if info.id.value in busy and ADDRESS_LABEL not in labels:
                raise Conflict(
                    f"{consequence}, and the framework {info.name} could lose its tasks; wait for "
                    f"them, or end them with `prorata frameworks teardown {info.id.value}`"
                )

    @property
    def _running(self) -> list[Task]:
        return [task for task in self.tasks if task.state not in TERMINAL_TASK_STATES]

    def _held_of(self, provider: ProviderSettings) -> list[Resources]:
        """Of each of its pools: a local provider has one on every agent."""
        held: defaultdict[str, Resources] = defaultdict(Resources)
        for task in self._running:
            pool = "" if provider.scope == "external" else task.agent_id.value
            resources = resources_from_wire(task.resources)
            held[pool] += resources.where(lambda kind: kind.provider == provider.name)
        return list(filter(None, held.values()))


def _loss(old: ProviderSettings, new: ProviderSettings | None, held: Resources) -> str:
    if new is None:
        return "be removed"
    for key in _IDENTITY:
        if getattr(old, key) != getattr(new, key):
            return f"have another `{key}`"
    for resource, names in old.tokens.items():
        if new.tokens.get(resource, ())[: len(names)] != names:
            return "have other `tokens`"
    sizes = {"pool": new.resources, "directory": Quantities({"disk": new.capacity // _MIB * MILLI})}
    for resource, milli in held.scalars.items():
        if new.type in sizes and sizes[new.type][resource] < milli:
            return f"have less than the {resource}:{format_amount(milli)} that they hold"
    return ""


def _own(resources: Resources) -> Quantities:
    return resources.where(lambda kind: not kind.provider).scalars
