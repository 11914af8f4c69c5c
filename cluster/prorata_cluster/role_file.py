"""The roles of a settings file: checked before anything starts, and applied once it has."""

from pathlib import Path

from prorata_core.access import ADMIN
from prorata_core.errors import ProrataError
from prorata_core.settings import Settings
from prorata_core.wire.common_pb2 import MasterInfo
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.protocol import Master
from prorata_master.protocol.state.events import OperatorCalled, Reply
from prorata_sdk import Operator


def check_roles(settings: Settings, config: Path | None) -> None:
    """Try the roles on a master that has nothing else, and raise its refusal."""
    master = Master(settings, MasterInfo(id="trial", ip=0, port=0), "trial", {}, now=0.0)
    master.handle(OperatorCalled(1, ADMIN, _update(settings)), now=0.0)
    for effect in master.step(now=0.0).outputs:
        if isinstance(effect, Reply) and isinstance(error := effect.outcome, ProrataError):
            raise type(error)(f"{config}: {error}")


async def apply_roles(
    operator: Operator, settings: Settings, config: Path | None
) -> Response.UpdateRoles:
    """With no file nothing is applied: an empty one would reset the roles of the last."""
    if config is None:
        return Response.UpdateRoles()
    return (await operator.execute(_update(settings))).update_roles


def _update(settings: Settings) -> Call:
    roles = [role.to_wire(name) for name, role in settings.roles.items()]
    return Call(type=Call.UPDATE_ROLES, update_roles=Call.UpdateRoles(roles=roles, from_file=True))
