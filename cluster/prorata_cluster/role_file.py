"""The roles and principals of a settings file: checked before a start, and applied after it."""

from pathlib import Path

from prorata_core.access import ADMIN, Keyring
from prorata_core.errors import ProrataError
from prorata_core.home import Home
from prorata_core.settings import Settings
from prorata_core.wire.common_pb2 import MasterInfo
from prorata_core.wire.master_pb2 import Call, Response
from prorata_core.wire.principals_pb2 import Applied, Apply, Entry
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


async def apply_principals(
    operator: Operator, home: Home, settings: Settings, keyring: Keyring
) -> Applied:
    entries = [
        Entry(principal=rights.principal(name).to_wire(), token_sha256=keyring.first_digests[name])
        for name, rights in settings.principals.items()
    ]
    call = Call(type=Call.APPLY_PRINCIPALS, apply_principals=Apply(entries=entries))
    applied = (await operator.execute(call)).apply_principals
    # If one of these names comes back, it must not come with the token that it had.
    for name in applied.dropped:
        (home.tokens / name).unlink(missing_ok=True)
    return applied


def _update(settings: Settings) -> Call:
    roles = [role.to_wire(name) for name, role in settings.roles.items()]
    return Call(type=Call.UPDATE_ROLES, update_roles=Call.UpdateRoles(roles=roles, from_file=True))
