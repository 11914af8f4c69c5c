"""The file: a line that names it, a series of msgpack items, and a SHA-256 of all that."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import IO, Annotated, Literal

import msgpack
from pydantic import BaseModel, Field, TypeAdapter

from prorata_cluster.progress import progress
from prorata_core.disk import replacing
from prorata_core.errors import Invalid
from prorata_core.home import Home
from prorata_core.records import RecordKey
from prorata_core.store.marker import StoreMarker
from prorata_jobs.service.archives import digest_of

_NAME = b"prorata backup "
_FIRST_LINE = _NAME + b"1\n"
_DIGEST_BYTES = hashlib.sha256().digest_size
_CHUNK_BYTES = 1 << 20
_Count = Annotated[int, Field(ge=0, lt=1 << 62)]


class _Records(BaseModel):
    name: Literal["master", "jobs"]
    rows: list[tuple[str, str, bytes]]
    """Each record's kind, id and stored form."""

    @property
    def bodies(self) -> dict[RecordKey, bytes]:
        return {row[:2]: row[2] for row in self.rows}


class StoreCopy(_Records):
    kind: Literal["store"] = "store"
    taken_at: float = Field(ge=0, allow_inf_nan=False)
    store_id: str = Field(pattern="^[0-9a-f]{32}$")
    epoch: _Count
    last_id: _Count

    @staticmethod
    def of(
        name: str, marker: StoreMarker, bodies: dict[RecordKey, bytes], now: float
    ) -> "StoreCopy":
        fields = {"name": name, "taken_at": now, "rows": flat(bodies)}
        return StoreCopy.model_validate(fields | asdict(marker))


class RowsCopy(_Records):
    """A page of a store's series. It comes after the store."""

    kind: Literal["rows"] = "rows"


class FileCopy(BaseModel):
    kind: Literal["file"] = "file"
    name: str = Field(pattern=r"^(token|ca\.pem|tokens/[^/\x00]+|state/working-dirs/[0-9a-f]{64})$")
    """Its path in the home."""
    data: bytes


Item = StoreCopy | RowsCopy | FileCopy
_ITEM: TypeAdapter[Item] = TypeAdapter(Annotated[Item, Field(discriminator="kind")])


def flat(bodies: dict[RecordKey, bytes]) -> list[tuple[str, str, bytes]]:
    return [(*key, body) for key, body in bodies.items()]


def credentials(home: Home) -> Iterator[FileCopy]:
    for path in (home.token_file, home.ca_file, *files_in(home.tokens)):
        if path.exists():
            yield FileCopy(name=str(path.relative_to(home.path)), data=path.read_bytes())


def working_dir(digest: str, data: bytes) -> Iterator[FileCopy]:
    """Nothing, if it is damaged."""
    if digest_of(data) == digest:
        yield FileCopy(name=f"state/working-dirs/{digest}", data=data)
    else:
        progress.warning(
            f"the working directory {digest} is damaged and is left out; "
            "the jobs that need it will fail"
        )


def files_in(directory: Path) -> list[Path]:
    """The files in a directory, but not those still being written, which start with a dot."""
    return sorted(path for path in directory.glob("[!.]*") if path.is_file())


def may_replace(path: Path) -> bool:
    """Whether it is an earlier backup, or empty as `mktemp` leaves it."""
    with path.open("rb") as file:
        return file.read(len(_NAME)) in (_NAME, b"")


def write(path: Path, *parts: Iterable[Item]) -> None:
    digest = hashlib.sha256(_FIRST_LINE)
    with replacing(path) as file:
        file.write(_FIRST_LINE)
        for item in chain(*parts):
            data = msgpack.packb(dict(item))
            digest.update(data)
            file.write(data)
        file.write(digest.digest())


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Iterator[Item]]:
    """Every byte has been checked when the block begins."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise _foreign(path)
    with path.open("rb") as file:
        line = file.read(len(_FIRST_LINE))
        if not line.startswith(_NAME):
            raise _foreign(path)
        end = os.fstat(file.fileno()).st_size - _DIGEST_BYTES
        digest = hashlib.sha256(line)
        while file.tell() < end and (chunk := file.read(min(_CHUNK_BYTES, end - file.tell()))):
            digest.update(chunk)
        if file.read() != digest.digest():
            raise damaged(path)
        if line != _FIRST_LINE:
            raise Invalid(f"{path} was made by a newer prorata; upgrade prorata")
        file.seek(len(line))
        yield _items(path, file, end - len(line))


def damaged(path: Path) -> Invalid:
    return Invalid(f"{path} is damaged or cut short; use another backup")


def _foreign(path: Path) -> Invalid:
    return Invalid(f"{path} is not a backup; give a file that `prorata backup` made")


def _items(path: Path, file: IO[bytes], length: int) -> Iterator[Item]:
    unpacker = msgpack.Unpacker(file, max_buffer_size=0)
    try:
        while unpacker.tell() < length:
            yield _ITEM.validate_python(unpacker.unpack())
    except (ValueError, msgpack.UnpackException):
        raise damaged(path) from None
