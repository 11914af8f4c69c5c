"""The command in a container image.

podman pulls and unpacks the image, which then becomes the root of the namespace driver's
confinement. So the task has the same user, limits and signals as one with no image, and there is
no container that could outlast it.
"""

import asyncio
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from prorata_agent.core.effects import Owner
from prorata_agent.drivers import nvidia, podman, process
from prorata_agent.drivers.accounts import Account, own_account
from prorata_agent.drivers.environment import without_host_paths
from prorata_agent.drivers.images import Image, Images
from prorata_agent.drivers.interface import Fingerprint, TaskConfig
from prorata_agent.drivers.namespace import NamespaceDriver
from prorata_agent.drivers.podman import ImageConfig
from prorata_agent.providers import confined
from prorata_agent.sandboxes.layout import Sandbox
from prorata_agent.supervisor import rootfs
from prorata_agent.supervisor.confinement import Confinement
from prorata_agent.supervisor.messages import Spawn
from prorata_agent.supervisor.mounts import Step
from prorata_core.containers import Container
from prorata_core.errors import Invalid
from prorata_core.settings.agent import AgentSettings
from prorata_core.wire import common_pb2 as pb

_MESOS_SANDBOX = "/mnt/mesos/sandbox"
_KERNELS = ("/proc", "/sys", "/dev")
_NAME_RESOLUTION = ("/etc/resolv.conf", "/etc/hosts")
_DEFAULTS = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/tmp",
    "PRORATA_PYTHON": "python3",
}


class ImageDriver:
    def __init__(
        self,
        settings: AgentSettings,
        work_dir: Path,
        namespace: NamespaceDriver,
        environment: Mapping[str, str],
    ) -> None:
        """`environment` is what every task starts from."""
        self.images = Images(settings, work_dir)
        self._settings = settings
        self._work_dir = work_dir
        self._namespace = namespace
        self._shared = sorted(map(str, {*settings.readable_paths, *settings.writable_paths}))
        self._environment = without_host_paths(environment)

    async def fingerprint(self) -> Fingerprint:
        obstacle = await podman.find_obstacle(self._work_dir)
        return Fingerprint(obstacle=obstacle) if obstacle else Fingerprint("podman")

    def may_read(self, owner: Owner, file: int) -> bool:
        return self._namespace.may_read(owner, file)

    async def spawn(self, task: TaskConfig) -> Spawn:
        container, sandbox = task.start.container, task.sandbox
        assert container
        user = await asyncio.to_thread(lambda: self._namespace.account(task.owner) or own_account())
        has_gpus = task.start.resources.scalars["gpus"]
        driver_files = await asyncio.to_thread(nvidia.driver_files) if has_gpus else []
        steps = await asyncio.to_thread(list, _steps(task, container, self._shared))
        async with self.images.use(container, task.owner.name, user) as image:
            command = _command(task.start.command, container, image.config)
            await asyncio.to_thread(_make_sandbox_volumes, sandbox, container)
            inside = replace(task, start=replace(task.start, command=command))
            spawn = await self._namespace.spawn(inside)
            _make_layer(Path(sandbox.layer), image, user)
        confinement = Confinement(*spawn.confinement or ())._replace(
            layer=sandbox.layer, image_steps=[*steps, *driver_files]
        )
        brings_command = task.start.command.value and not container.is_docker
        return spawn._replace(
            directory=sandbox.files
            if brings_command or not image.config.directory
            else os.path.join("/", image.config.directory),
            variables=self._variables(task, image.config, user, bool(driver_files)),
            confinement=confinement,
        )

    def _variables(
        self, task: TaskConfig, config: ImageConfig, user: Account, has_driver: bool
    ) -> dict[str, str]:
        """The namespace driver's own are left out, since they name places on the host."""
        own = process.spawn_task(task, self._settings).variables
        variables = self._environment | _DEFAULTS | {"USER": user.name} | config.environment | own
        if has_driver:
            for name, added in ("PATH", nvidia.PROGRAMS), ("LD_LIBRARY_PATH", nvidia.LIBRARIES):
                variables[name] = os.pathsep.join(filter(None, (variables.get(name), added)))
        return variables


def _command(given: pb.CommandInfo, container: Container, config: ImageConfig) -> pb.CommandInfo:
    """As in Mesos, a DOCKER container's entrypoint takes the command, unless that is a shell's."""
    if given.value and (given.shell or not container.is_docker):
        return given
    words = [*filter(None, [given.value]), *given.arguments]
    argv = [*config.entrypoint, *(words or config.command)]
    if not argv:
        raise Invalid(f"the image {container.image} has no command of its own; give the task one")
    return pb.CommandInfo(shell=False, value=argv[0], arguments=argv, environment=given.environment)


def _make_sandbox_volumes(sandbox: Sandbox, container: Container) -> None:
    for path in (volume.host_path for volume in container.volumes):
        if not os.path.isabs(path) and not os.path.lexists(f"{sandbox.files}/{path}"):
            confined.make_directory(Path(sandbox.files), path)


def _make_layer(layer: Path, image: Image, user: Account) -> None:
    for name in rootfs.UPPER, rootfs.WORK, rootfs.MERGED:
        (layer / name).mkdir(parents=True)
    user.take(str(layer / rootfs.UPPER))  # The root directory has its owner from this one.
    (layer / rootfs.LOWER).symlink_to(image.root)


def _steps(task: TaskConfig, container: Container, shared: list[str]) -> Iterator[Step]:
    """`write` leaves a path as writable as it is to the task outside an image."""
    files = task.sandbox.files
    yield from (Step("write", path, path) for path in _KERNELS)
    yield from (Step("read", path, path) for path in _NAME_RESOLUTION if os.path.exists(path))
    yield from (Step("write", path, path) for path in shared if os.path.exists(path))
    for volume in sorted(container.volumes, key=lambda volume: volume.container_path):
        source = os.path.join(files, volume.host_path)
        yield Step("read" if volume.read_only else "write", volume.container_path, source)
    for path in files, task.sandbox.private, *(mount.path for mount in task.mounts):
        yield Step("write", path, path)
    yield Step("write", _MESOS_SANDBOX, files)
