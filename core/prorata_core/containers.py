"""What a task's `container` asks for: an image, and directories of the host to see in it."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, Unsupported, quoted
from prorata_core.wire import common_pb2 as pb

IMAGES_LABEL = "prorata.io/images"
"""An agent has this label if it can run images."""

_DEFAULT_REGISTRY = "docker.io"
# The grammar is that of the OCI distribution specification.
_REGISTRY = re.compile(r"(?:[a-zA-Z0-9][a-zA-Z0-9.-]*|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?")
_NAME = re.compile(
    r"(?P<path>[a-z0-9]+(?:(?:[./]|__?|-+)[a-z0-9]+)*)"
    r"(?P<tag>:\w[\w.-]{0,127})?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LOCAL_TRANSPORT = re.compile(
    r"(containers-storage|dir|docker-archive|docker-daemon|oci|oci-archive|ostree|sif|tarball):"
)


class Reference(NamedTuple):
    """An image in a registry."""

    registry: str
    path: str
    version: str
    """`:TAG` or `@DIGEST`."""

    def __str__(self) -> str:
        return f"{self.registry}/{self.path}{self.version}"

    @property
    def is_pinned(self) -> bool:
        return self.version.startswith("@")


class Volume(NamedTuple):
    host_path: str
    """A relative one starts from the sandbox."""
    container_path: str
    read_only: bool


class Container(NamedTuple):
    image: Reference
    always_pull: bool
    is_docker: bool
    """Mesos's two containerizers read a command differently."""
    volumes: tuple[Volume, ...]
    docker_options: tuple[str, ...]
    """`privileged` and the keys of `parameters`, none of which is ever granted."""


def parse_reference(text: str) -> Reference:
    """As Docker reads it, so a short name means the same on every node."""
    if len(text) > limits.IMAGE_REFERENCE_LENGTH:
        raise OverLimit(f"an image's name has at most {limits.IMAGE_REFERENCE_LENGTH} characters")
    if not isinstance(text, str):  # A proto2 string that is not UTF-8 is read as bytes.
        raise Invalid("the image's name is not UTF-8")
    name = text.strip().removeprefix("docker://")
    if _LOCAL_TRANSPORT.match(name):
        raise Invalid(f"{quoted(text)} names an image on the node; push it to a registry")
    registry, slash, rest = name.partition("/")
    if not (slash and (registry == "localhost" or "." in registry or ":" in registry)):
        registry, rest = _DEFAULT_REGISTRY, name
    match = _NAME.fullmatch(rest)
    if not (match and _REGISTRY.fullmatch(registry)):
        raise Invalid(
            f"{quoted(text)} does not name an image; "
            "write [REGISTRY/]NAME[:TAG], with NAME in lower case"
        )
    is_official = registry == _DEFAULT_REGISTRY and "/" not in match["path"]
    path = "library/" * is_official + match["path"]
    return Reference(registry, path, match["digest"] or match["tag"] or ":latest")


def container_to_wire(image: str) -> pb.ContainerInfo:
    """A tag may have moved, so the registry is asked each time."""
    named = pb.Image.Docker(name=str(parse_reference(image)))
    wanted = pb.Image(type=pb.Image.DOCKER, docker=named, cached=False)
    return pb.ContainerInfo(
        type=pb.ContainerInfo.MESOS, mesos=pb.ContainerInfo.MesosInfo(image=wanted)
    )


def container_of(owner: pb.TaskInfo | pb.ExecutorInfo) -> Container | None:
    """None if it has no image. Raises a `ProrataError` that names what cannot be had."""
    if not owner.HasField("container"):
        return None
    info = owner.container
    _refuse_the_rest(info)
    docker, image = info.docker, info.mesos.image
    if is_docker := info.type == info.DOCKER or info.HasField("docker"):
        name, always_pull = docker.image, docker.force_pull_image
    elif info.mesos.HasField("image"):
        if image.type != image.DOCKER:
            raise Unsupported("APPC images are not supported; use a DOCKER image")
        name, always_pull = image.docker.name, not image.cached
    elif info.volumes:
        raise Unsupported("container volumes need an image; without one, use the host's paths")
    else:
        return None
    if len(info.volumes) > limits.CONTAINER_VOLUMES:
        raise OverLimit(f"too many container volumes; give at most {limits.CONTAINER_VOLUMES}")
    options = ["privileged"] * docker.privileged + [each.key for each in docker.parameters]
    volumes = tuple(map(_volume, info.volumes))
    return Container(parse_reference(name), always_pull, is_docker, volumes, tuple(options))


def _refuse_the_rest(info: pb.ContainerInfo) -> None:
    """A part that is there but asks for nothing is valid: many clients always send it."""
    docker, named = info.docker, info.mesos.image.docker
    is_asked_for = {
        "container host names": info.hostname,
        "container networks other than the host's": docker.network != docker.HOST
        or any(map(_leaves_host_network, info.network_infos)),
        "container port mappings": docker.port_mappings,
        "container capabilities and namespaces (linux_info)": _isolates(info.linux_info),
        "container rlimits": info.rlimit_info.rlimits,
        "container terminals": info.HasField("tty_info"),
        "container volume drivers": docker.volume_driver,
        "registry credentials in a task": named.HasField("credential") or named.HasField("config"),
    }
    for feature, asked in is_asked_for.items():
        if asked:
            raise Unsupported(f"{feature} are not supported; leave them out")


def _leaves_host_network(network: pb.NetworkInfo) -> bool:
    addresses = [address for address in network.ip_addresses if address.ip_address]
    return bool(network.name or network.groups or network.port_mappings or addresses)


def _isolates(linux: pb.LinuxInfo) -> bool:
    # An empty set of capabilities asks for all of them to be dropped.
    sets = ("capability_info", "bounding_capabilities", "effective_capabilities")
    others = (linux.share_pid_namespace, linux.seccomp.profile_name, linux.ipc_mode, linux.shm_size)
    return any(field.name in sets for field, _ in linux.ListFields()) or any(others)


def _volume(volume: pb.Volume) -> Volume:
    host_path, container_path = _host_path(volume), volume.container_path
    for path in host_path, container_path:
        if not isinstance(path, str) or "\0" in path or len(path) > limits.CONTAINER_PATH_LENGTH:
            raise Invalid("a container volume's path is too long, or holds a NUL or is not UTF-8")
    place = PurePosixPath(container_path)
    if not place.is_absolute() or not place.name or ".." in place.parts:
        raise Invalid(f"the container_path {quoted(container_path)} is not a path such as /data")
    if not host_path:
        raise Invalid(f"the container volume at {quoted(container_path)} needs a host_path")
    return Volume(host_path, str(place), volume.mode == volume.RO)


def _host_path(volume: pb.Volume) -> str:
    source, docker = volume.source, volume.source.docker_volume
    if volume.HasField("image"):
        raise Unsupported("container volumes from images are not supported; give a host_path")
    if not volume.HasField("source"):
        return volume.host_path
    if source.type == source.HOST_PATH:
        return source.host_path.path
    if (
        source.type == source.SANDBOX_PATH
        and source.sandbox_path.type != source.sandbox_path.PARENT
    ):
        return source.sandbox_path.path
    # To Docker, a volume whose name is a path is that directory of the host.
    is_local = source.type == source.DOCKER_VOLUME and docker.driver in ("", "local")
    if is_local and docker.name[:1] == "/":
        return docker.name
    kind = source.Type.Name(source.type)
    raise Unsupported(f"this container volume of type {kind} is not supported; give a host_path")
