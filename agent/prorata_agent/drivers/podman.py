"""podman, which pulls an image from its registry and unpacks it."""

import asyncio
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from prorata_agent.supervisor import rootfs
from prorata_core.containers import Reference
from prorata_core.disk import DiskSpace
from prorata_core.endpoint import is_loopback
from prorata_core.errors import StorageError, Unavailable

SCRATCH = "scratch"

_CERTIFICATES = ("/etc/containers/certs.d", "/etc/docker/certs.d")
_CONFIGURATION = {
    "containers.conf": """
        [engine]
        tmp_dir = {run}
        lock_type = "file"
        events_logger = "none"
        cgroup_manager = "cgroupfs"
        [network]
        network_config_dir = {run}
    """,
    "storage.conf": """
        [storage]
        driver = "overlay"
        runroot = {run}
        graphroot = {store}
        rootless_storage_path = {store}
        options.overlay.ignore_chown_errors = "true"
    """,
}
# Modes that bar even the owner are opened, since the task has no capability to pass them with.
_UNPACK = """
mounted=$(podman image mount "$1")
cp -RP --preserve=mode,timestamps,links -- "${mounted:?}" "$2"
find "$2" \\( -type b -o -type c \\) -delete
mkdir -p -m 1777 "$2/tmp" || true
chown -hR -- "$3" "$2"
chmod -R u+rwX,ug-s "$2"
"""
_DISK_CHECK_SECONDS = 0.25
_MESSAGE_LENGTH = 500


class ImageConfig(NamedTuple):
    """What an image says of how it is to run. Its `USER` is not heeded."""

    id: str
    environment: dict[str, str]
    entrypoint: list[str]
    command: list[str]
    directory: str


class Podman:
    """It keeps all that it has in one directory, and knows nothing of the agent user's logins."""

    def __init__(self, directory: Path) -> None:
        self._scratch = directory / SCRATCH

    async def pull(self, image: Reference, auth_file: Path | None) -> ImageConfig:
        await asyncio.to_thread(self._configure, image.registry)
        # As Docker does, it lets a registry on this very machine do without TLS.
        verify = not is_loopback(image.registry.rpartition(":")[0] or image.registry)
        options = [f"--authfile={auth_file or 'no-logins.json'}", "--cert-dir=certificates"]
        options += [] if verify else ["--tls-verify=false"]
        pulled = await self._run("podman", "pull", "--quiet", *options, f"docker://{image}")
        [found] = json.loads(await self._run("podman", "image", "inspect", pulled.split()[-1]))
        config = found.get("Config") or {}
        variables = (each.partition("=") for each in config.get("Env") or ())
        return ImageConfig(
            found["Id"],
            {name: value for name, _, value in variables if name},
            config.get("Entrypoint") or [],
            config.get("Cmd") or [],
            config.get("WorkingDir") or "",
        )

    async def unpack(self, image_id: str, user: str) -> Path:
        """Into a new directory, all of which is `user`'s. Older versions leave the store."""
        await self._run("sh", "-ec", _UNPACK, "unpack", image_id, "unpacked", user)
        await self._run("podman", "image", "prune", "--force")
        return self._scratch / "unpacked"

    def _configure(self, registry: str) -> None:
        (self._scratch / "certificates").mkdir(parents=True)
        (self._scratch / "no-logins.json").write_text("{}")
        places = {"run": self._scratch / "run", "store": self._scratch.parent / "store"}
        quoted = {name: json.dumps(str(path), ensure_ascii=False) for name, path in places.items()}
        for name, text in _CONFIGURATION.items():
            (self._scratch / name).write_text(text.format(**quoted))
        # Authorities are taken, and the host's client certificates are left.
        for directory in _CERTIFICATES:
            for authority in Path(directory, registry).glob("*.crt"):
                shutil.copy(authority, self._scratch / "certificates")

    async def _run(self, *command: str) -> str:
        scratch = str(self._scratch)
        environment = {
            **{name: v for name, v in os.environ.items() if _is_for_the_network(name)},
            **dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), scratch),
            "PATH": os.environ.get("PATH", os.defpath),
            "CONTAINERS_CONF": f"{scratch}/containers.conf",
            "CONTAINERS_STORAGE_CONF": f"{scratch}/storage.conf",
        }
        if os.geteuid():
            # So podman uses the namespace that it is in, and needs no subordinate ids.
            environment["_CONTAINERS_USERNS_CONFIGURED"] = "done"
            environment["_CONTAINERS_ROOTLESS_UID"] = str(os.geteuid())
            environment["_CONTAINERS_ROOTLESS_GID"] = str(os.getegid())
        return await _run_apart(command, self._scratch, environment)


async def find_obstacle(work_dir: Path) -> str:
    """Why images cannot run here, if they cannot."""
    for program in "podman", "unshare", "setpriv":
        if not shutil.which(program):
            return f"{program} is not installed"
    try:
        with tempfile.TemporaryDirectory(dir=work_dir) as layer:
            for name in rootfs.LOWER, rootfs.UPPER, rootfs.WORK, rootfs.MERGED:
                os.mkdir(f"{layer}/{name}")
            mount = ("mount", "-t", "overlay", "-o", rootfs.OPTIONS, "overlay", rootfs.MERGED)
            await _run_apart(mount, Path(layer), None)
    except (OSError, StorageError, Unavailable) as error:
        return f"overlayfs does not work in {work_dir} ({error})"
    return ""


async def _run_apart(
    command: tuple[str, ...], directory: Path, environment: dict[str, str] | None
) -> str:
    """In namespaces of its own, so that no mount or process outlasts it, or the agent."""
    as_root = ("--user", "--map-root-user") if os.geteuid() else ()
    process = await asyncio.create_subprocess_exec(
        *("setpriv", "--pdeathsig", "KILL"),
        *("unshare", *as_root, "--mount-proc", "--pid", "--kill-child", *command),
        cwd=directory,
        env=environment,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    told = asyncio.create_task(process.communicate())
    try:
        while not (await asyncio.wait([told], timeout=_DISK_CHECK_SECONDS))[0]:
            # This leaves the room below which running tasks would be ended.
            if (space := DiskSpace.of(directory)).free < 2 * space.critical_mark:
                raise StorageError("the node's disk has no room for it")
    finally:
        if process.returncode is None:
            process.kill()
        await asyncio.wait([told])
    output, errors = (stream.decode(errors="replace").strip() for stream in told.result())
    if process.returncode:
        last = errors.rpartition("\n")[2].removeprefix("Error: ")[-_MESSAGE_LENGTH:]
        raise Unavailable(last or f"{command[0]} ended with status {process.returncode}")
    return output


def _is_for_the_network(name: str) -> bool:
    return name.lower().endswith("_proxy") or name.startswith("SSL_CERT_")
