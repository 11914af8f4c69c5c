"""Unpacking a tar archive that a job has had a hand in."""

import os
import shutil
import tarfile
from pathlib import Path, PurePosixPath
from typing import IO

from prorata_core.errors import Invalid, NotFound, quoted

CHECKPOINT = "checkpoint"
"""The name of a checkpoint directory: in a task's private directory, and in its archive."""


def unpack(file: IO[bytes], path: PurePosixPath, target: Path) -> None:
    """Make `target` a copy of what the archive has at `path`. Nothing may be there yet.

    Each entry is made anew in a directory that this call has made, so none is written through a
    link. Owners and the setuid bits are left out.
    """
    file.seek(0)
    directories = {target.parent}
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            for entry in archive:
                if (name := PurePosixPath(entry.name)).is_relative_to(path):
                    place = target / name.relative_to(path)
                    if ".." in name.parts or place.parent not in directories:
                        raise Invalid(f"{quoted(entry.name)} would be written outside the copy")
                    _make(archive, entry, place)
                    if entry.isdir():
                        directories.add(place)
    except tarfile.TarError as error:
        raise Invalid(f"the archive is damaged: {error}") from None
    if not os.path.lexists(target):
        raise NotFound(f"there is no {quoted(str(path))} among the files that were kept")


def _make(archive: tarfile.TarFile, entry: tarfile.TarInfo, place: Path) -> None:
    if entry.isdir():
        place.mkdir(entry.mode & 0o777 | 0o700)
    elif entry.issym():
        place.symlink_to(entry.linkname)
    elif entry.isreg() and (content := archive.extractfile(entry)):
        descriptor = os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry.mode & 0o777)
        with open(descriptor, "wb") as made:
            shutil.copyfileobj(content, made)
        os.utime(place, (entry.mtime, entry.mtime))
    else:
        raise Invalid(f"{quoted(entry.name)} is not a file, a directory or a link")
