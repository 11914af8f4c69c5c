"""Whose token this is."""

from dataclasses import replace

from prorata_core.access import ANYONE, Principal, TaskClaim, token_digest
from prorata_core.errors import Unauthenticated, Unavailable
from prorata_master.protocol.state.entities import Executor, Presence, Task
from prorata_master.protocol.state.state import State

_REMEDY = "get one from the operator, and give it to `prorata login` or set PRORATA_TOKEN"


def authenticate(state: State, token: str) -> Principal:
    if state.keyring.open:
        return ANYONE
    if not token:
        raise Unauthenticated(f"no token was given; {_REMEDY}")
    if claim := state.keyring.read_task_token(token):
        return _of_task(state, claim)
    digest = token_digest(token)
    if principal := state.keyring.built_in(digest):
        return principal
    if account := state.accounts_by_digest.get(digest):
        return account.principal
    raise Unauthenticated(f"the token is not this cluster's, or has been revoked; {_REMEDY}")


def _of_task(state: State, claim: TaskClaim) -> Principal:
    """The signature shows that a master made the token. Its agent says whether the task runs."""
    agent = state.agents.get(claim.agent_id)
    if agent and not agent.tasks_known and agent.presence != Presence.GONE:
        raise Unavailable("the master has restarted, and this task's agent is not yet back")
    launch: Task | Executor | None = None
    if agent:
        launch = agent.tasks.get(claim.launch_id) or agent.executors.get(claim.launch_id)
    if launch is None or launch.framework is None or (isinstance(launch, Task) and launch.ended):
        raise Unauthenticated("the token is that of a task which has ended")
    name = launch.record.principal
    principal = state.principal(name)
    if principal is None or state.generation_of(name) != claim.generation:
        raise Unauthenticated(f"this task's owner, {name}, has been removed")
    state.task_tokens_in_use.add(claim.launch_id)
    return replace(principal, task_id=launch.id, launch_id=claim.launch_id)
