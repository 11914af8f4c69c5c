"""What makes two resources interchangeable."""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from prorata_core import limits
from prorata_core.errors import Invalid, quoted
from prorata_core.roles import is_within

Labels = tuple[tuple[str, str], ...]

_RESOURCE_NAME = re.compile(r"[^\s;()\[\]{}<>@,]+")
_VOLUME_ID = re.compile(r"\w[\w.#@+=-]*")


class Reservation(NamedTuple):
    role: str
    dynamic: bool = False
    principal: str = ""
    labels: Labels = ()


@dataclass(frozen=True, slots=True)
class Volume:
    """A persistent volume. How a task mounts it is not part of its identity."""

    id: str
    shared: bool = False
    principal: str = field(default="", compare=False)
    container_path: str = field(default="", compare=False)
    read_only: bool = field(default=False, compare=False)


class DiskSource(NamedTuple):
    """Where a provider's disk comes from. A RAW source with no id is a storage pool."""

    type: str
    id: str = ""
    profile: str = ""
    root: str = ""


class Kind(NamedTuple):
    """A resource's identity. Amounts add up only within one kind."""

    name: str
    reservations: tuple[Reservation, ...] = ()
    """From the first reservation to its most refined."""
    revocable: bool = False
    provider: str = ""
    source: DiskSource | None = None
    volume: Volume | None = None
    size: int = 0
    """Set on what cannot be split, a volume or a made disk, so that no part equals the whole.

    The amount of such a kind is this size times the number of copies held.
    """

    @property
    def role(self) -> str | None:
        """The role that it is reserved to."""
        return self.reservations[-1].role if self.reservations else None

    @property
    def shared(self) -> bool:
        return self.volume is not None and self.volume.shared

    @property
    def sandbox_path(self) -> str:
        """Where a task finds it, if it is a volume or a made disk."""
        if self.volume:
            return self.volume.container_path or self.volume.id
        return self.source.id if self.source else ""

    def as_disk(self) -> "Kind":
        """The disk that this volume is made of. A MOUNT or BLOCK disk stays in one piece."""
        whole = self.source is not None and self.source.id and self.source.type != "PATH"
        return self._replace(volume=None, size=self.size if whole else 0)

    def without_last_reservation(self) -> "Kind":
        return self._replace(reservations=self.reservations[:-1])

    def is_open_to(self, role: str) -> bool:
        """A reservation serves its role and all below it."""
        return not self.reservations or is_within(role, self.reservations[-1].role)


def check_resource_name(name: str) -> str:
    if len(name) > limits.NAME_LENGTH or not (
        _RESOURCE_NAME.fullmatch(name) and name.isprintable()
    ):
        raise Invalid(f"{quoted(name)} is not a resource name; use a word such as cpus or seats")
    return name


def check_volume_id(volume_id: str) -> str:
    """Ids name directories, so none may hold a path."""
    if not _VOLUME_ID.fullmatch(volume_id) or len(volume_id.encode()) > limits.NAME_LENGTH:
        raise Invalid(
            f"{quoted(volume_id)} is not a volume or disk id; "
            "start with a letter or digit, and go on with those and . _ - # @ + ="
        )
    return volume_id


def check_sandbox_path(path: str) -> str:
    """A path that stays inside whatever directory it is joined to, links aside."""
    parts = path.split("/")
    if path.startswith("/") or ".." in parts or "\0" in path or not set(parts) - {"", "."}:
        raise Invalid(
            f"path {quoted(path)} would leave the sandbox; use a relative path with no .."
        )
    return path


def check_reservations(reservations: tuple[Reservation, ...]) -> None:
    for outer, inner in pairwise(reservations):
        if inner.role == outer.role or not is_within(inner.role, outer.role):
            raise Invalid(
                f"a reservation to {outer.role} can be refined only to a role below it, "
                f"not to {inner.role}"
            )
        if not inner.dynamic and outer.dynamic:
            raise Invalid("a static reservation cannot refine a dynamic one")
