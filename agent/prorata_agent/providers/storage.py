"""Volumes and disks as directories below one root, which several agents may share.

volumes/<role>/<id>/               a volume made straight from the root's space
disks/<id>/files/                  what a task that holds a made disk sees
disks/<id>/volumes/<role>/<id>/    a volume on that disk
destroyed/<operation>              a receipt for a deletion that has been carried out
"""

import contextlib
import os
import time
from collections.abc import Sequence
from pathlib import Path

from prorata_agent.providers import confined
from prorata_agent.providers.file_threads import FileThreads
from prorata_agent.providers.roster import Publication
from prorata_core.errors import Conflict, Invalid, Unsupported, quoted
from prorata_core.provider_link import consumed_by, disk_to_create, finished
from prorata_core.resources import Kind, Resources
from prorata_core.resources.identity import check_volume_id
from prorata_core.resources.notation import format_kind
from prorata_core.roles import check_role
from prorata_core.wire import common_pb2 as pb

_THREADS = 4
_RECEIPT_SECONDS = 30 * 86_400
_Operation = pb.Offer.Operation


class Storage:
    def __init__(self, root: Path) -> None:
        self.root = root
        # Apart, so that long deletions do not hold up launches.
        self._publishing = FileThreads(_THREADS)
        self._applying = FileThreads(_THREADS)

    async def publish(
        self, resources: Resources, units: Sequence[pb.Units], sandbox: Path
    ) -> Publication:
        return await self._publishing.run(lambda: self._publish(resources))

    async def apply(self, operation: _Operation, uuid: bytes) -> pb.OperationStatus:
        await self._applying.run(lambda: self._apply(operation, uuid))
        return finished(operation, uuid)

    def _publish(self, resources: Resources) -> Publication:
        links: dict[str, Path] = {}
        disks = []
        for kind in resources:
            if not (place := kind.sandbox_path):
                continue
            if kind.volume:
                path = _volume_path(kind)
            else:
                path = f"{_disk_path(kind)}/files"
                disks.append(place)
            directory = confined.make_directory(self.root, path)
            if links.setdefault(place, directory) != directory:
                raise Conflict(f"two volumes are wanted at {quoted(place)}; give each its own path")
        environment = {"PRORATA_DISKS": ",".join(sorted(set(disks)))} if disks else {}
        return Publication(environment, links)

    def _apply(self, operation: _Operation, uuid: bytes) -> None:
        kinds = list(consumed_by(operation))
        if operation.type == _Operation.CREATE_DISK:
            disk = disk_to_create(operation, uuid)
            if disk.type not in ("MOUNT", "PATH"):
                raise Unsupported(
                    f"a directory cannot be a {disk.type} disk; ask for MOUNT or PATH"
                )
            confined.make_directory(self.root, _disk_path(Kind("disk", source=disk)))
        else:
            path_of = _volume_path if operation.type == _Operation.DESTROY else _disk_path
            self._delete_once([path_of(kind) for kind in kinds], receipt=uuid.hex())

    def _delete_once(self, paths: list[str], receipt: str) -> None:
        """A late repeat, through another agent, must spare a new volume with the old one's id."""
        with confined.open_directory(self.root, ["destroyed"], create=True) as receipts:
            if os.access(receipt, os.F_OK, dir_fd=receipts):
                return
            for path in paths:
                confined.delete_directory(self.root, path)
            os.close(os.open(receipt, os.O_CREAT | os.O_NOFOLLOW, 0o644, dir_fd=receipts))
            _drop_old_files(receipts)


def _disk_path(kind: Kind) -> str:
    if not (kind.source and kind.source.id):
        raise Invalid(f"{format_kind(kind)} is not a made disk; name one that CREATE_DISK made")
    return f"disks/{check_volume_id(kind.source.id)}"


def _volume_path(kind: Kind) -> str:
    if kind.volume is None or kind.role is None:
        raise Invalid(f"{format_kind(kind)} is not a volume reserved to a role; name one that is")
    # No role holds a comma, so eng/ads cannot meet a volume of eng that is called ads.
    role = check_role(kind.role).replace("/", ",")
    path = f"volumes/{role}/{check_volume_id(kind.volume.id)}"
    return f"{_disk_path(kind)}/{path}" if kind.source and kind.source.id else path


def _drop_old_files(directory: int) -> None:
    for name in os.listdir(directory):
        with contextlib.suppress(FileNotFoundError):  # Another agent was quicker.
            if os.lstat(name, dir_fd=directory).st_mtime < time.time() - _RECEIPT_SECONDS:
                os.unlink(name, dir_fd=directory)
