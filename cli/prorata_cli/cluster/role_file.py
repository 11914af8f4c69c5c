"""The roles of a settings file: checked before anything starts, and applied once it has."""

from pathlib import Path

from prorata_core.errors import ProrataError
from prorata_core.settings import Settings
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import Policy, RolePolicy
from prorata_sdk import Operator


def check_roles(settings: Settings, config: Path | None) -> None:
    policies = {
        name: RolePolicy(role.weight, role.guarantee, role.limit, role.burst == "revocable")
        for name, role in settings.roles.items()
    }
    try:
        Allocator(Policy()).set_roles(policies)
    except ProrataError as error:
        raise type(error)(f"{config}: {error}") from None


async def apply_roles(
    operator: Operator, settings: Settings, config: Path | None
) -> Response.UpdateRoles:
    """With no file nothing is applied: an empty one would reset the roles of the last."""
    if config is None:
        return Response.UpdateRoles()
    roles = [role.to_wire(name) for name, role in settings.roles.items()]
    call = Call(type=Call.UPDATE_ROLES, update_roles=Call.UpdateRoles(roles=roles, from_file=True))
    return (await operator.execute(call)).update_roles
