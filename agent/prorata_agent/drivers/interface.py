"""A driver turns a launch into the process that the supervisor is to start.

The supervisor does the rest for every driver alike: limits, output, signals and recovery.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from prorata_agent.core.effects import Owner, Start
from prorata_agent.providers import Publication
from prorata_agent.sandboxes.layout import Sandbox
from prorata_agent.supervisor.messages import Spawn
from prorata_core.resources import Resources


class Fingerprint(NamedTuple):
    """What a driver has found out about this host."""

    mechanism: str = ""
    """How it keeps tasks apart, in the words that `prorata status` shows."""
    obstacle: str = ""
    """Why it cannot run tasks here, and what to do about that."""


class Mount(NamedTuple):
    """What a link in the sandbox leads to: a volume, a disk, or what a provider has published."""

    path: str
    read_only: bool
    is_storage: bool
    """Whether it is a volume or a disk."""


@dataclass(frozen=True, slots=True)
class TaskConfig:
    """A task's or an executor's process, once its sandbox has been filled."""

    start: Start
    sandbox: Sandbox
    published: Publication = field(default_factory=Publication)

    @property
    def owner(self) -> Owner:
        return self.start.owner

    @property
    def mounts(self) -> list[Mount]:
        return mounts_of(self.start.resources, self.published)


class Driver(Protocol):
    """A `ProrataError` from any method fails the task with its text. The node is not blamed."""

    async def fingerprint(self) -> Fingerprint:
        """Called once, when the agent starts."""

    def may_read(self, owner: Owner, file: int) -> bool:
        """Whether the task could itself read this open file, which the agent is to fetch for it."""

    async def spawn(self, task: TaskConfig) -> Spawn:
        """It may take long. It is cancelled if the task is killed meanwhile."""


def read_only_places(resources: Resources) -> set[str]:
    return {kind.sandbox_path for kind in resources if kind.volume and kind.volume.read_only}


def mounts_of(resources: Resources, published: Publication) -> list[Mount]:
    read_only, storage = read_only_places(resources), {kind.sandbox_path for kind in resources}
    links = published.links.items()
    return [Mount(str(target), place in read_only, place in storage) for place, target in links]
