"""Which driver runs a launch, and whether this host lets it run at all."""

import asyncio
import logging
from collections.abc import Mapping
from pathlib import Path

from prorata_agent.core.effects import Owner, Publish, Start
from prorata_agent.drivers import host_paths
from prorata_agent.drivers.image import ImageDriver
from prorata_agent.drivers.interface import Driver, Fingerprint, mounts_of, read_only_places
from prorata_agent.drivers.namespace import NamespaceDriver
from prorata_agent.drivers.process import ProcessDriver
from prorata_agent.node import Node
from prorata_agent.providers import Publication
from prorata_agent.supervisor.confinement import Confinement
from prorata_core.access import OPERATORS_ONLY_LABEL
from prorata_core.containers import IMAGES_LABEL
from prorata_core.errors import ProrataError, Unsupported
from prorata_core.resources import Resources
from prorata_core.settings import Settings

log = logging.getLogger("prorata.agent")

_COLLECTION_SECONDS = 30.0
_OPEN_RAY = "Ray has no token, so any task could run code as its user"


class Drivers:
    def __init__(
        self, settings: Settings, work_dir: Path, node: Node, environment: Mapping[str, str]
    ) -> None:
        """`environment` is what every task starts from."""
        secrets = host_paths.secrets(settings, work_dir, node)
        self._process = ProcessDriver(settings.agent)
        self._namespace = NamespaceDriver(settings.agent, environment, secrets)
        self._image = ImageDriver(settings.agent, work_dir, self._namespace, environment)
        self._namespaces = self._images = Fingerprint()
        self._ray_is_open = node.ray_is_open
        self._allow_unisolated = settings.agent.allow_unisolated

    async def fingerprint(self) -> None:
        self._namespaces, images = await asyncio.gather(
            self._namespace.fingerprint(), self._image.fingerprint()
        )
        self._images = self._namespaces if self._namespaces.obstacle else images

    async def collect_garbage(self) -> None:
        """It runs until it is cancelled."""
        while True:
            try:
                await self._image.images.collect_garbage()
            except (OSError, ProrataError) as error:
                log.warning("cannot remove old images: %s", error)
            await asyncio.sleep(_COLLECTION_SECONDS)

    @property
    def labels(self) -> dict[str, str]:
        """By these, tasks find the agents that can run them."""
        labels = {} if self._images.obstacle else {IMAGES_LABEL: self._images.mechanism}
        if self._obstacle and not self._allow_unisolated:
            labels[OPERATORS_ONLY_LABEL] = "true"
        return labels

    @property
    def images(self) -> str:
        """Whether images run here, for the agent's log."""
        obstacle = self._images.obstacle
        return f"no images run, since {obstacle}" if obstacle else "images are pulled by podman"

    @property
    def isolation(self) -> str:
        """What keeps principals apart here, for `prorata status`."""
        if not self._obstacle:
            return self._namespaces.mechanism
        outcome = "all tasks run anyway" if self._allow_unisolated else "only operators' tasks run"
        return f"principals are not kept apart, and {outcome}: {self._obstacle}"

    def choose(self, start: Start) -> Driver:
        """Raises a `ProrataError` if this agent may not run it."""
        confines = self._confines(start.owner, start.resources)
        if not start.container:
            return self._namespace if confines else self._process
        if self._images.obstacle:
            raise Unsupported(f"this node cannot run images: {self._images.obstacle}")
        return self._image

    async def extend(self, publish: Publish, published: Publication) -> Confinement | None:
        """What a process beside the executor must do for it to see a later task's volumes."""
        mounts = mounts_of(publish.resources, published)
        if mounts and self._confines(publish.owner, publish.resources):
            return await self._namespace.mount(publish.owner, mounts)
        return None

    @property
    def _obstacle(self) -> str:
        return self._namespaces.obstacle or (_OPEN_RAY if self._ray_is_open else "")

    def _confines(self, owner: Owner, resources: Resources) -> bool:
        if self._namespace.isolates(owner):
            wanted = f"isolate the tasks of {owner.name}"
            obstacle = self._namespaces.obstacle if owner.operator else self._obstacle
        elif read_only_places(resources):
            wanted, obstacle = "make a volume read-only", self._namespaces.obstacle
        else:
            return False
        if obstacle and not self._allow_unisolated:
            raise Unsupported(
                f"this node cannot {wanted}: {obstacle}; "
                "an operator must change that, or set agent.allow_unisolated"
            )
        return not self._namespaces.obstacle
