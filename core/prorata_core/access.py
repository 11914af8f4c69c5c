"""Who is calling, and what they may do."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from prorata_core.errors import Denied, Unauthenticated
from prorata_core.roles import DEFAULT_ROLE, is_within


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


class Keyring:
    """Finds the principal of a token. It keeps digests, so lookups leak nothing by their timing."""

    def __init__(self, tokens: Mapping[str, Principal] | None) -> None:
        """If `tokens` is None, every caller is let in."""
        self._principals = None if tokens is None else {_digest(t): p for t, p in tokens.items()}

    @property
    def open(self) -> bool:
        return self._principals is None

    def authenticate(self, token: str) -> Principal:
        if self._principals is None:
            return ANYONE
        principal = self._principals.get(_digest(token)) if token else None
        if principal is None:
            problem = "the token is not this cluster's" if token else "no token was given"
            raise Unauthenticated(f"{problem}; set PRORATA_TOKEN to one from the operator")
        return principal


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
