"""What agents and providers must agree on, beyond their messages."""

import json
import os
from pathlib import Path

from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, Unavailable, Unsupported
from prorata_core.resources import DiskSource, Resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.wire import common_pb2 as pb

AGENT_VARIABLE = "PRORATA_AGENT_DIR"
NAME_VARIABLE = "PRORATA_PROVIDER_NAME"
ENDPOINT_FILE = Path("providers/endpoint.json")
"""The path is relative to an agent's work directory."""
STORAGE_POOL = DiskSource("RAW")

_FORMAT = 1
_Operation = pb.Offer.Operation


def write_endpoint(work_dir: Path, endpoint: Endpoint) -> None:
    path = work_dir / ENDPOINT_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".new")
    with open(draft, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        json.dump({"version": _FORMAT, "address": endpoint.address, "token": endpoint.token}, file)
    draft.replace(path)


def read_endpoint(work_dir: Path) -> Endpoint:
    path = work_dir / ENDPOINT_FILE
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] != _FORMAT:
            raise Unsupported(f"{path} is from another version of prorata; use the agent's")
        return Endpoint(fields["address"], fields["token"])
    except FileNotFoundError:
        raise Unavailable(f"no agent is running in {work_dir}") from None
    except (OSError, ValueError, KeyError) as error:
        raise Unavailable(f"cannot read {path}: {error}") from None


def consumed_by(operation: _Operation) -> Resources:
    """The volumes or disk that an operation on data is about."""
    match operation.type:
        case _Operation.DESTROY:
            return resources_from_wire(operation.destroy.volumes)
        case _Operation.CREATE_DISK:
            return resources_from_wire([operation.create_disk.source])
        case _Operation.DESTROY_DISK:
            return resources_from_wire([operation.destroy_disk.source])
    raise Invalid(f"{_Operation.Type.Name(operation.type)} touches no data; the master applies it")


def disk_to_create(operation: _Operation, uuid: bytes) -> DiskSource:
    """Its id comes from the operation, so whoever applies that again arrives at the same disk."""
    wanted = operation.create_disk
    target_type = pb.Resource.DiskInfo.Source.Type.Name(wanted.target_type)
    return DiskSource(target_type, uuid.hex(), wanted.target_profile)


def finished(operation: _Operation, uuid: bytes) -> pb.OperationStatus:
    """The status of an operation that has been carried out, with the disk that it leaves."""
    status = pb.OperationStatus(state=pb.OPERATION_FINISHED)
    if operation.type != _Operation.DESTROY:
        creates = operation.type == _Operation.CREATE_DISK
        source = disk_to_create(operation, uuid) if creates else STORAGE_POOL
        left = consumed_by(operation).relabel(lambda kind: kind._replace(source=source, size=0))
        status.converted_resources.extend(resources_to_wire(left))
    return status
