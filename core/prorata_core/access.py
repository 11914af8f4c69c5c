"""Who is calling, and what they may do."""

import hashlib
import hmac
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import quote, unquote

from prorata_core.errors import Denied, Invalid
from prorata_core.roles import DEFAULT_ROLE, is_within
from prorata_core.wire.principals_pb2 import PrincipalInfo

OPERATORS_ONLY_LABEL = "prorata.io/operators-only"
"""An agent has this if it cannot isolate tasks, and so refuses those of other principals."""
ONE_USER_ISOLATION = "namespaces"
"""The mechanism of an agent that is not root, and so cannot run a task as `Principal.user`."""


@dataclass(frozen=True, slots=True)
class Principal:
    name: str
    roles: tuple[str, ...] = ()
    """The subtrees that it may use."""
    operator: bool = False
    """An operator may use every role, change the cluster, and act on what others own."""
    agent: bool = False
    lead: bool = False
    """A lead may manage the jobs and the sub-roles of its subtrees."""
    user: str = ""
    """The Unix user that its tasks run as, if the operator has named one."""
    task_id: str = ""
    launch_id: str = ""
    """These two are set if the caller is a task, acting as its owner."""

    @classmethod
    def from_wire(cls, info: PrincipalInfo) -> Self:
        return cls(
            info.name,
            tuple(info.roles),
            info.operator,
            lead=info.lead,
            user=info.user,
            task_id=info.task_id,
            launch_id=info.launch_id,
        )

    def to_wire(self) -> PrincipalInfo:
        return PrincipalInfo(
            name=self.name,
            roles=self.roles,
            operator=self.operator,
            lead=self.lead or None,
            user=self.user or None,
            task_id=self.task_id or None,
            launch_id=self.launch_id or None,
        )

    @property
    def default_role(self) -> str:
        """A principal with one role need not name it."""
        return self.roles[0] if len(self.roles) == 1 and not self.operator else DEFAULT_ROLE

    def may_use(self, role: str) -> bool:
        return self.operator or any(is_within(role, subtree) for subtree in self.roles)

    def may_draw_on(self, role: str) -> bool:
        """What is reserved to a role also serves the roles below it."""
        return self.may_use(role) or any(is_within(own, role) for own in self.roles)

    def may_touch(self, owner: str) -> bool:
        return self.operator or owner == self.name

    def may_manage(self, owner: str, role: str) -> bool:
        """Whether it may stop what `owner` runs in `role`, and see what that has used."""
        return self.may_touch(owner) or (self.lead and self.may_use(role))

    def may_lift_hold(self, held_by: str) -> bool:
        """As in Slurm, an owner cannot lift a hold that somebody above them has placed."""
        return self.operator or self.lead or held_by in ("", self.name)

    def check_role(self, role: str) -> None:
        if not self.may_use(role):
            allowed = ", ".join(self.roles) or "none"
            raise Denied(f"{self.name} may not use the role {role}; its roles are {allowed}")

    def check_owner(self, owner: str, thing: str) -> None:
        if not self.may_touch(owner):
            raise Denied(f"{thing} is not {self.name}'s; ask its owner or an operator")

    def check_operator(self, action: str) -> None:
        if not self.operator:
            raise Denied(f"{self.name} may not {action}; that takes an operator's token")


ADMIN = Principal("admin", operator=True)
AGENT = Principal("agent", agent=True)
ANYONE = Principal("admin", operator=True, agent=True)
"""Every caller under `auth: none`."""


class TaskClaim(NamedTuple):
    """What a task's token says."""

    agent_id: str
    launch_id: str
    generation: int
    """It tells the task's owner from a later holder of the same name."""


class Keyring:
    """What a master knows of tokens without its store. Every master of a cluster has the same."""

    def __init__(self, tokens: Mapping[str, Principal] | None) -> None:
        """If `tokens` is None, every caller is let in."""
        self.open = tokens is None
        by_name = {principal.name: token for token, principal in (tokens or {}).items()}
        self.first_digests = {name: token_digest(token) for name, token in by_name.items()}
        """By name. Those that are not built in count only for a store that has no principals."""
        self._built_in = {self.first_digests.get(each.name): each for each in (ADMIN, AGENT)}
        self.relay_key = relay_key(by_name.get(ADMIN.name, ""))
        # Tasks' tokens thus need no record, and no key is in the store or its backups.
        self._task_key = _sign(by_name.get(ADMIN.name, "").encode(), "tasks").encode()

    def built_in(self, digest: str) -> Principal | None:
        return self._built_in.get(digest)

    def task_token(self, claim: TaskClaim) -> str:
        said = f"task/{quote(claim.agent_id, safe='')}/{claim.launch_id}/{claim.generation}"
        return f"{said}/{self._sign_for_task(said)}"

    def read_task_token(self, token: str) -> TaskClaim | None:
        said, _, signature = token.rpartition("/")
        if not (said.startswith("task/") and token.isascii()):
            return None
        if not hmac.compare_digest(signature, self._sign_for_task(said)):
            return None
        _, agent_id, launch_id, generation = said.split("/")
        return TaskClaim(unquote(agent_id), launch_id, int(generation))

    def _sign_for_task(self, said: str) -> str:
        """Keyed BLAKE2 is a MAC too, and costs a launch a fraction of what OpenSSL's HMAC does."""
        return hashlib.blake2b(said.encode(), key=self._task_key, digest_size=32).hexdigest()


def new_token() -> str:
    return secrets.token_hex(24)


def token_digest(token: str) -> str:
    """Tokens are kept and looked up as digests, so neither a store nor timing gives one away."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def relay_key(admin_token: str) -> str:
    """What the master shows the job queue, which then takes its word for who is calling."""
    return _sign(admin_token.encode(), "relay")


def check_principal_name(name: str) -> str:
    if name in (ADMIN.name, AGENT.name):
        raise Invalid(f"the principal {name} is built in; choose another name")
    return name


def _sign(key: bytes, text: str) -> str:
    return hmac.digest(key, text.encode(), "sha256").hex()


OPEN = Keyring(None)
