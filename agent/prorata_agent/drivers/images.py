"""The unpacked images on a node. Each principal has its own, so none can use another's.

images/KEY/current.json   the configuration of the latest version, touched at each use
images/KEY/roots/ID       a version's files, which tasks' layers link to
images/KEY/store          podman's, so that a new version's pull fetches only what has changed
"""

import asyncio
import hashlib
import json
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from prorata_agent.drivers.accounts import Account
from prorata_agent.drivers.podman import SCRATCH, ImageConfig, Podman
from prorata_agent.providers import confined
from prorata_agent.sandboxes.layout import IMAGES, LAYER, PRIVATE
from prorata_agent.supervisor import rootfs
from prorata_core.containers import Container
from prorata_core.disk import DiskSpace
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.settings.agent import AgentSettings

_CURRENT, _ROOTS = "current.json", "roots"
_PULLS_PER_OWNER = 2


class Image(NamedTuple):
    root: Path
    config: ImageConfig


@dataclass(slots=True)
class _Entry:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    holders: int = 0
    """Those who have the lock or wait for it."""
    asked_at: float = 0.0
    """When the latest pull that ran to its end began. It answers all who were waiting by then."""
    failure: str = ""


class Images:
    def __init__(self, settings: AgentSettings, work_dir: Path) -> None:
        self._settings = settings
        self._work_dir = work_dir
        self._entries: dict[str, _Entry] = {}
        self._pulls: dict[str, asyncio.Semaphore] = {}

    @asynccontextmanager
    async def use(self, wanted: Container, owner: str, user: Account) -> AsyncIterator[Image]:
        """The image is kept meanwhile, and afterwards for as long as a layer links to it."""
        key = hashlib.sha256(f"{owner} {user.uid} {wanted.image}".encode()).hexdigest()[:32]
        directory, arrived_at = self._work_dir / IMAGES / key, time.monotonic()
        async with self._holding(key) as entry:
            may_have_moved = wanted.always_pull and not wanted.image.is_pinned
            if may_have_moved or not _current(directory):
                if entry.asked_at < arrived_at:
                    await self._refresh(entry, directory, wanted, owner, user)
                if entry.failure:
                    raise Unavailable(f"cannot pull the image {wanted.image}: {entry.failure}")
            image = _current(directory)
            assert image
            (directory / _CURRENT).touch()
            yield image

    async def collect_garbage(self) -> None:
        """Remove what no task uses: old versions at once, the rest when old or short of room."""
        keys = await asyncio.to_thread(self._keys_by_last_use)
        for key in keys:
            if key not in self._entries:
                async with self._holding(key):
                    await _to_the_end(self._prune, self._work_dir / IMAGES / key)

    @asynccontextmanager
    async def _holding(self, key: str) -> AsyncIterator[_Entry]:
        entry = self._entries.setdefault(key, _Entry())
        entry.holders += 1
        try:
            async with entry.lock:
                yield entry
        finally:
            entry.holders -= 1
            if not entry.holders:
                del self._entries[key]

    async def _refresh(
        self, entry: _Entry, directory: Path, wanted: Container, owner: str, user: Account
    ) -> None:
        async with self._pulls.setdefault(owner, asyncio.Semaphore(_PULLS_PER_OWNER)):
            began_at, timeout = time.monotonic(), self._settings.pull_timeout
            try:
                async with asyncio.timeout(timeout):
                    await self._pull(directory, wanted, owner, user)
                entry.failure = ""
            except TimeoutError:
                entry.failure = f"it took longer than agent.pull_timeout, {timeout:g} s"
            except (OSError, ProrataError) as error:
                entry.failure = str(error)
            finally:
                is_of_use = _current(directory)
                await _to_the_end(self._delete, directory / SCRATCH if is_of_use else directory)
            entry.asked_at = began_at

    async def _pull(self, directory: Path, wanted: Container, owner: str, user: Account) -> None:
        await _to_the_end(self._delete, directory / SCRATCH)
        directory.parent.mkdir(mode=0o700, exist_ok=True)
        (directory / _ROOTS).mkdir(parents=True, exist_ok=True)
        podman = Podman(directory)
        config = await podman.pull(wanted.image, self._settings.registry_auth.get(owner))
        if not (root := directory / _ROOTS / config.id).exists():
            # To podman, an ordinary agent's user is root.
            ids = "0:0" if os.geteuid() else f"{user.uid}:{user.gid}"
            unpacked = await podman.unpack(config.id, ids)
            _add_user(unpacked, user)
            unpacked.rename(root)
        (directory / SCRATCH / _CURRENT).write_text(json.dumps(config))
        (directory / SCRATCH / _CURRENT).rename(directory / _CURRENT)

    def _keys_by_last_use(self) -> list[str]:
        return [each.name for each in sorted(self._work_dir.glob(f"{IMAGES}/*"), key=_last_use)]

    def _prune(self, directory: Path) -> None:
        linked = set()
        for private in (self._work_dir / PRIVATE).iterdir():
            with suppress(OSError):
                linked.add((private / LAYER / rootfs.LOWER).readlink())
        roots, current = set(directory.glob(f"{_ROOTS}/*")), _current(directory)
        space = DiskSpace.of(self._work_dir)
        is_old = _last_use(directory) < time.time() - self._settings.keep_images_for
        if not roots & linked and (is_old or space.free < space.low_mark):
            (directory / _CURRENT).unlink(missing_ok=True)
            self._delete(directory)
            return
        for root in roots - linked - {current and current.root}:
            # Under its own name, what an interruption leaves would be taken for the whole.
            self._delete(directory / SCRATCH)
            self._delete(root.rename(directory / SCRATCH))

    def _delete(self, path: Path) -> None:
        if path.exists():
            confined.delete_directory(self._work_dir, str(path.relative_to(self._work_dir)))


async def _to_the_end(work: Callable[[Path], None], path: Path) -> None:
    """Even if it is cancelled, the caller keeps its lock until the thread is done."""
    thread = asyncio.create_task(asyncio.to_thread(work, path))
    try:
        await asyncio.shield(thread)
    finally:
        await asyncio.wait([thread])


def _current(directory: Path) -> Image | None:
    with suppress(FileNotFoundError, ValueError):
        config = ImageConfig(*json.loads((directory / _CURRENT).read_text()))
        return Image(directory / _ROOTS / config.id, config)
    return None


def _last_use(directory: Path) -> float:
    with suppress(FileNotFoundError):
        return (directory / _CURRENT).stat().st_mtime
    return 0.0


def _add_user(root: Path, user: Account) -> None:
    """Many programs fail if their user has no name. An image's link may lead to the host's file."""
    passwd = root / "etc/passwd"
    if passwd.is_file() and os.path.realpath(passwd) == str(passwd):
        with passwd.open("a") as file:
            file.write(f"\n{user.name}:x:{user.uid}:{user.gid}::/tmp:/bin/sh\n")
