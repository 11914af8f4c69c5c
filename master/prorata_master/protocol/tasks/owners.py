"""Whom a launch acts as."""

from collections.abc import Sequence

from prorata_core.access import ADMIN, Principal
from prorata_core.errors import Denied, Invalid, quoted
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Owner
from prorata_master.protocol.state.entities import Framework
from prorata_master.protocol.state.state import State


def owner_of(state: State, framework: Framework, infos: Sequence[pb.TaskInfo]) -> Owner:
    """The framework's principal, unless the tasks name another, as those of the job queue do."""
    own = framework.principal
    name, *others = {info.provenance.owner or own.name for info in infos}
    if others:
        raise Invalid("the tasks of a group name different owners; give them one")
    if not own.may_touch(name):
        raise Denied(
            f"{own.name} may not launch for {quoted(name)}; that takes an operator's token"
        )
    principal = own if name == own.name else _named(state, name)
    return Owner(name=name, operator=principal.operator, user=principal.user or None)


def _named(state: State, name: str) -> Principal:
    if rights := state.settings.principals.get(name):
        return rights.principal(name)
    return ADMIN if name == ADMIN.name else Principal(name)
