"""Whom a launch acts as, and the token with which it does."""

from collections.abc import Sequence

from prorata_core.access import TaskClaim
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
    principal = own if name == own.name else state.principal(name)
    # Until the queue has heard of a removal, a job may still start as the removed one's user.
    account = state.accounts.get(name)
    user = account.principal.user if account else ""
    return Owner(name=name, operator=bool(principal and principal.operator), user=user or None)


def token_for(state: State, owner: Owner, agent_id: str, launch_id: str) -> str:
    if state.keyring.open:
        return ""
    return state.keyring.task_token(TaskClaim(agent_id, launch_id, state.generation_of(owner.name)))
