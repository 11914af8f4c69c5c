"""Role paths. Roles form a tree by their names: `eng/ads` is a child of `eng`."""

import re
from collections.abc import Iterator
from functools import lru_cache

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted

DEFAULT_ROLE = "*"
ROOT = ""

# Besides what Mesos bans, the characters that delimit a role in the resource notation.
_BANNED = re.compile(r"[\s\\(),;]")


@lru_cache(maxsize=4096)
def check_role(role: str) -> str:
    """Return `role` if it is a valid path."""
    if role == DEFAULT_ROLE:
        return role
    if len(role) > limits.NAME_LENGTH or role.count("/") >= limits.ROLE_DEPTH:
        raise OverLimit(
            f"role {quoted(role)} is too long: use at most {limits.NAME_LENGTH} characters "
            f"and {limits.ROLE_DEPTH} levels"
        )
    for part in role.split("/"):
        if problem := _problem_with(part):
            raise Invalid(f"role {quoted(role)} {problem}; write a path such as eng/ads")
    return role


def _problem_with(part: str) -> str | None:
    if not part:
        return "has an empty part"
    if part in (".", "..", DEFAULT_ROLE):
        return f"has {part!r} as a part"
    if part.startswith("-"):
        return "has a part that starts with '-'"
    if banned := _BANNED.search(part):
        return f"contains {banned.group()!r}"
    if not part.isprintable():
        return "contains a control character"
    return None


def parent(role: str) -> str:
    """The role above `role`; `ROOT` for a top-level one."""
    return role.rpartition("/")[0]


def lineage(role: str) -> Iterator[str]:
    """`role` and then its ancestors, nearest first, without the root."""
    while role:
        yield role
        role = parent(role)


def is_within(role: str, subtree: str) -> bool:
    """Whether `role` is `subtree` or lies below it."""
    return subtree in (ROOT, role) or role.startswith(subtree + "/")
