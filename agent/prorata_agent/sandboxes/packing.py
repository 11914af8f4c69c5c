"""A task's files as a tar archive, made as it is read. A link is packed, and never followed."""

import asyncio
import os
import stat
import tarfile
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

from prorata_agent.sandboxes.reading import confined
from prorata_core.disk import opened
from prorata_core.errors import Conflict, Invalid, OverLimit, quoted

_DEEPEST = 100
_READ_BYTES = 1 << 20


class _Version(NamedTuple):
    size_bytes: int
    """Only a file has one."""
    changed_at: float


class Survey(dict[str, _Version]):
    """What was found, by its name. Two are equal if nothing has changed between them."""

    @property
    def size_bytes(self) -> int:
        return sum(each.size_bytes for each in self.values())

    @property
    def changed_at(self) -> float:
        return max((each.changed_at for each in self.values()), default=0.0)

    @property
    def stamp(self) -> int:
        return hash(tuple(self.items()))

    def has_only_grown(self, earlier: "Survey") -> bool:
        return self.keys() == earlier.keys() and all(
            self[name] == was or self[name].size_bytes > was.size_bytes
            for name, was in earlier.items()
        )


class _Entry(NamedTuple):
    name: PurePosixPath
    status: os.stat_result
    handle: int
    """It stands for the very file, whatever is put in its place."""


def survey(root: str, paths: Sequence[str]) -> Survey:
    return Survey(
        (str(name), _Version(status.st_size * stat.S_ISREG(status.st_mode), status.st_ctime))
        for name, status, _ in _entries(root, paths)
    )


async def pieces(root: str, paths: Sequence[str], size_bytes: int) -> AsyncGenerator[bytes]:
    """Each but the last has `size_bytes`. The disk is read on another thread."""
    source = _in_pieces(_archive(root, paths), size_bytes)
    while piece := await asyncio.to_thread(next, source, b""):
        yield piece


def _in_pieces(parts: Iterator[bytes], size_bytes: int) -> Iterator[bytes]:
    gathered = bytearray()
    for part in parts:
        gathered += part
        while len(gathered) >= size_bytes:
            yield bytes(gathered[:size_bytes])
            del gathered[:size_bytes]
    yield bytes(gathered)


def _archive(root: str, paths: Sequence[str]) -> Iterator[bytes]:
    for name, status, handle in _entries(root, paths):
        header = tarfile.TarInfo(str(name))
        header.mode, header.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            header.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            header.type, header.linkname = tarfile.SYMTYPE, os.readlink("", dir_fd=handle)
        else:
            header.size = status.st_size
        yield header.tobuf()
        if header.size:
            yield from _content(name, handle, header.size)
            yield bytes(-header.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def _content(name: PurePosixPath, handle: int, size_bytes: int) -> Iterator[bytes]:
    try:
        with open(f"/proc/self/fd/{handle}", "rb", buffering=0) as file:
            while size_bytes:
                if not (data := file.read(min(size_bytes, _READ_BYTES))):
                    raise Conflict(f"{quoted(str(name))} shrank while it was copied; try again")
                size_bytes -= len(data)
                yield data
    except OSError as error:
        raise Invalid(f"cannot read {quoted(str(name))}: {error.strerror}") from None


def _entries(root: str, paths: Sequence[str]) -> Iterator[_Entry]:
    for path in paths:
        with confined(root, path) as link, opened(link, os.O_PATH) as handle:
            if not (os.path.isdir(link) or os.path.isfile(link)):
                raise Invalid(f"{quoted(path)} is not a file or a directory")
            yield from _below(PurePosixPath(path), handle)


def _below(name: PurePosixPath, handle: int) -> Iterator[_Entry]:
    """Pipes, sockets and devices hold no data, and are left out."""
    if len(name.parts) > _DEEPEST:
        raise OverLimit(f"{quoted(str(name))} lies more than {_DEEPEST} directories deep")
    status = os.fstat(handle)
    if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        yield _Entry(name, status, handle)
    if stat.S_ISDIR(status.st_mode):
        directory = f"/proc/self/fd/{handle}"
        for child in sorted(os.listdir(directory)):
            with (
                suppress(FileNotFoundError),  # It has been deleted since.
                opened(f"{directory}/{child}", os.O_PATH | os.O_NOFOLLOW) as inner,
            ):
                yield from _below(name / child, inner)
