"""Putting fetched files in place, once all of them have arrived."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path, PurePosixPath

from prorata_core import tar_files
from prorata_core.errors import Conflict, Invalid, quoted, storage_errors


def sandbox_path(text: str) -> PurePosixPath:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or not text.isprintable():
        raise Invalid(
            f"{quoted(text)} is not a path in the sandbox; write one such as out/model.pt"
        )
    return path


def place_for(name: str, destination: str | Path) -> Path:
    """As for `cp`, a directory that exists takes the copy under its own name."""
    place = Path(destination).expanduser()
    if place.is_dir():
        return place / name if name else place.resolve()
    if str(destination).endswith("/") or not place.parent.is_dir():
        missing = place if str(destination).endswith("/") else place.parent
        raise Invalid(f"there is no directory {quoted(str(missing))}; make it first")
    return place


async def receive(archive: AsyncIterator[bytes], path: PurePosixPath, place: Path) -> None:
    """Make `place` a copy of `path` in the archive. Files that are there already are replaced."""
    near = place if _is_directory(place) else place.parent
    with (
        storage_errors("write in", near),
        tempfile.TemporaryDirectory(prefix=".prorata-cp-", dir=near) as staging,
    ):
        copy = Path(staging, "copy")
        with tempfile.TemporaryFile(dir=staging) as file:
            async for data in archive:
                await asyncio.to_thread(file.write, data)
            await asyncio.to_thread(tar_files.unpack, file, path, copy)
        for source, target in await asyncio.to_thread(_moves, copy, place):
            source.replace(target)


def _moves(source: Path, target: Path) -> list[tuple[Path, Path]]:
    """They are all known before any is made. None goes through a link that is there."""
    if not os.path.lexists(target) or not (_is_directory(source) or _is_directory(target)):
        return [(source, target)]
    if not (_is_directory(source) and _is_directory(target)):
        raise Conflict(f"{quoted(str(target), 200)} is in the way; move it, or copy elsewhere")
    return [move for child in source.iterdir() for move in _moves(child, target / child.name)]


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
