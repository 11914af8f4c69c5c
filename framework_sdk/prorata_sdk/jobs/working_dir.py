"""Packing a directory to go with a job."""

import io
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit

MOST_BYTES = limits.WORKING_DIR_BYTES

_MOST_UNPACKED_BYTES = 8 * MOST_BYTES
_MOST_FILES = 20_000
_ALWAYS_LEFT_OUT = (".git", "__pycache__")


def pack(directory: Path, exclude: Sequence[str] = ()) -> bytes:
    """A zip archive. It has no times in it, so the same files give the same bytes."""
    if not directory.is_dir():
        raise Invalid(f"{directory} is not a directory; name one with --working-dir")
    entries: list[tuple[Path, str]] = []
    unpacked_bytes = 0
    for path, name in _walk(directory, "", [*_ALWAYS_LEFT_OUT, *exclude], frozenset()):
        entries.append((path, name))
        unpacked_bytes += path.stat().st_size
        if len(entries) > _MOST_FILES or unpacked_bytes > _MOST_UNPACKED_BYTES:
            raise too_large()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, name in entries:
            _add(archive, path, name)
            if buffer.tell() > MOST_BYTES:
                raise too_large()
    return buffer.getvalue()


def too_large() -> OverLimit:
    return OverLimit(
        f"the working directory passes {MOST_BYTES >> 20} MiB zipped, "
        f"{_MOST_UNPACKED_BYTES >> 20} MiB unzipped or {_MOST_FILES:,} files; "
        "leave some out with --exclude, or put data on a volume"
    )


def _walk(
    directory: Path, prefix: str, exclude: Sequence[str], above: frozenset[Path]
) -> Iterator[tuple[Path, str]]:
    """Links are followed, since what they name would not be on the agent."""
    above |= {directory.resolve()}
    for path in sorted(directory.iterdir()):
        name = prefix + path.name
        patterns = [pattern.removeprefix("./").rstrip("/") for pattern in exclude]
        if any(fnmatch(name, pattern) or fnmatch(path.name, pattern) for pattern in patterns):
            continue
        if not name.isprintable():
            raise Invalid(f"cannot ship {str(path)!r} by that name; rename it, or --exclude it")
        if path.is_file():
            yield path, name
        elif path.is_dir() and path.resolve() not in above and not _is_virtualenv(path):
            yield path, name + "/"
            yield from _walk(path, name + "/", exclude, above)


def _is_virtualenv(directory: Path) -> bool:
    return os.path.exists(directory / "pyvenv.cfg")


def _add(archive: zipfile.ZipFile, path: Path, name: str) -> None:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = path.stat().st_mode << 16
    if entry.is_dir():
        archive.writestr(entry, b"")
        return
    entry.compress_type = zipfile.ZIP_DEFLATED
    with path.open("rb") as source, archive.open(entry, "w") as target:
        shutil.copyfileobj(source, target)
