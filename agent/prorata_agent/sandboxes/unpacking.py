"""Writing files and archives into a sandbox, so that none escapes it or fills the disk."""

import gzip
import io
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from prorata_core.errors import Invalid, OverLimit, ProrataError, quoted
from prorata_core.resources.identity import check_sandbox_path
from prorata_core.wire import common_pb2 as pb

SHIPPED_UNPACKED_BYTES = 1 << 30
"""Of the archives that come inside a launch."""
FETCHED_UNPACKED_BYTES = 64 << 30
ARCHIVE_ENTRIES = 200_000

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_CHUNK_BYTES = 1 << 20
_BROKEN = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def write_files(sandbox: Path, files: Iterable[pb.SandboxFile]) -> None:
    unpacker = _Unpacker(sandbox, SHIPPED_UNPACKED_BYTES)
    for file in files:
        with _explained("a zip archive" if file.extract else quoted(file.path)):
            if file.extract:
                unpacker.unzip(io.BytesIO(file.data))
            else:
                unpacker.write(file.path, io.BytesIO(file.data), 0)


def extract(sandbox: Path, archive: Path) -> None:
    """Unpack it at the top of the sandbox, if its name says that it is an archive."""
    unpacker = _Unpacker(sandbox, FETCHED_UNPACKED_BYTES)
    with _explained(quoted(archive.name)), archive.open("rb") as file:
        if archive.name.endswith(".zip"):
            unpacker.unzip(file)
        elif archive.name.endswith(_TAR_SUFFIXES):
            unpacker.untar(file)
        elif archive.name.endswith(".gz"):
            with gzip.open(file) as content:
                unpacker.write(str(archive.with_suffix("").relative_to(sandbox)), content, 0)


def place(sandbox: Path, path: str) -> Path:
    """Where to write `path`: its directory exists, and no link leads from there to the outside."""
    target = sandbox / check_sandbox_path(path)
    if not Path(os.path.realpath(target.parent)).is_relative_to(sandbox):
        raise Invalid(f"path {quoted(path)} would leave the sandbox through a link")
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_symlink():
        target.unlink()
    return target


class _Unpacker:
    def __init__(self, sandbox: Path, most_bytes: int) -> None:
        self._sandbox = sandbox
        self._most_bytes = min(most_bytes, shutil.disk_usage(sandbox).free // 2)
        self._bytes = self._entries = 0

    def unzip(self, file: IO[bytes]) -> None:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            self._check_room(sum(member.file_size for member in members), len(members))
            for member in members:
                mode = member.external_attr >> 16
                if member.is_dir():
                    self._make_directory(member.filename)
                    continue
                with archive.open(member) as content:
                    if stat.S_ISLNK(mode):
                        self._link(member.filename, os.fsdecode(content.read(4096)))
                    else:
                        self.write(member.filename, content, mode)

    def untar(self, file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                self._check_room(member.size, 1)
                if member.isdir():
                    self._make_directory(member.name)
                elif member.issym():
                    self._link(member.name, member.linkname)
                elif (member.isfile() or member.islnk()) and (data := archive.extractfile(member)):
                    self.write(member.name, data, member.mode)
                else:
                    raise Invalid(f"{quoted(member.name)} is a device or a pipe; leave it out")

    def write(self, path: str, content: IO[bytes] | gzip.GzipFile, mode: int) -> None:
        target = self._place(path)
        with target.open("wb") as file:
            while chunk := content.read(_CHUNK_BYTES):
                self._check_room(len(chunk), 0)
                self._bytes += file.write(chunk)
        if mode & 0o111:
            target.chmod(0o755)

    def _make_directory(self, path: str) -> None:
        if set(path.split("/")) - {"", "."}:
            self._place(path).mkdir(exist_ok=True)

    def _link(self, path: str, destination: str) -> None:
        """It may point anywhere, as a virtual environment's do: nothing is written through it."""
        self._place(path).symlink_to(destination)

    def _place(self, path: str) -> Path:
        self._check_room(0, 1)
        self._entries += 1
        return place(self._sandbox, path)

    def _check_room(self, more_bytes: int, more_entries: int) -> None:
        if self._bytes + more_bytes > self._most_bytes:
            raise OverLimit(f"it unpacks to more than {self._most_bytes >> 20:,} MiB; send less")
        if self._entries + more_entries > ARCHIVE_ENTRIES:
            raise OverLimit(f"it has more than {ARCHIVE_ENTRIES:,} entries; send fewer")


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (ProrataError, OSError, ValueError, KeyError, *_BROKEN) as error:
        kind = type(error) if isinstance(error, ProrataError) else Invalid
        cause = str(getattr(error, "strerror", None) or error).splitlines() or ["it is damaged"]
        raise kind(f"cannot put {what} into the sandbox: {cause[0]}") from None
