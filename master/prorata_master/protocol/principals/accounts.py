"""Adding, changing and removing principals. Each change acts at once, on open streams too."""

import re
from dataclasses import replace
from typing import Any

from prorata_core import limits
from prorata_core.access import Principal, check_principal_name
from prorata_core.audit import describe
from prorata_core.errors import (
    Conflict,
    Denied,
    Invalid,
    NotFound,
    Unauthenticated,
    Unavailable,
    quoted,
)
from prorata_core.records import Record
from prorata_core.settings.fields import check_name
from prorata_core.wire import principals_pb2 as pb
from prorata_master.protocol.state.checks import check_count, checked_role
from prorata_master.protocol.state.entities import Account
from prorata_master.protocol.state.events import Revoke
from prorata_master.protocol.state.state import State

KIND = "principal"

_DIGEST = re.compile(r"[0-9a-f]{64}")
_IN_USE = "that token is in use; give each principal its own"


def listing(state: State, caller: Principal, query: pb.ListQuery) -> pb.Listing:
    caller.check_operator("list principals")
    wanted = filter(None, map(state.accounts.get, set(query.names) or state.accounts))
    return pb.Listing(
        accounts=[
            pb.Listing.Account(
                principal=account.principal.to_wire(),
                from_file=account.file_entry is not None,
                token_issued_at=account.token_issued_at,
                removed_at=account.removed_at,
            )
            for account in sorted(wanted, key=lambda account: account.principal.name)
        ]
    )


def add(state: State, caller: Principal, call: pb.Add) -> None:
    check_may_edit(state, caller, "add principals")
    principal = read(call.entry.principal)
    name, digest = principal.name, call.entry.token_sha256
    old = state.accounts.get(name)
    if old and old.active:
        raise Conflict(f"{name} exists; `prorata principal set` changes it")
    if old and not call.reuse:
        raise Conflict(
            f"{name} was removed, and whoever takes the name owns its jobs and bookings; "
            "choose another, or add --reuse"
        )
    check_count(len(state.accounts) + (not old), limits.PRINCIPALS, "principals")
    _check_new_digest(state, digest)
    put(state, opened(state, principal, digest))
    state.audit(caller, "add principal", describe(principal.to_wire()))


def update(state: State, caller: Principal, call: pb.Update) -> None:
    check_may_edit(state, caller, "change principals")
    account = _active(state, call.name)
    info = account.principal.to_wire()
    for field, value in call.ListFields():
        if field.name == "roles":
            info.roles[:] = value.roles
        else:
            setattr(info, field.name, value)
    if (principal := read(info)) != account.principal:
        put(state, replace(account, principal=principal))


def rotate(state: State, caller: Principal, call: pb.Rotate) -> None:
    """The tokens of the principal's running tasks go on working."""
    check_may_edit(state, caller, "rotate another's token", own=call.name == caller.name)
    account = _active(state, call.name)
    _check_new_digest(state, call.token_sha256)
    put(state, replace(account, digests=(call.token_sha256,), token_issued_at=state.now))
    state.audit(caller, "rotate token", f"name={call.name}")


def remove(state: State, caller: Principal, call: pb.Remove) -> None:
    """What the principal owns stays, under its name. The job queue holds its jobs."""
    check_may_edit(state, caller, "remove principals")
    put(state, closed(state, _active(state, call.name)))


def check_may_edit(state: State, caller: Principal, action: str, *, own: bool = False) -> None:
    if not own:
        caller.check_operator(action)
    if caller.launch_id:
        raise Denied("a task's token may not change principals or tokens; use a person's")
    if state.keyring.open:
        raise Conflict("the cluster has `auth: none`, so every caller is the admin; turn that off")


def read(info: pb.PrincipalInfo) -> Principal:
    check_count(len(info.roles), limits.ROLES_PER_FRAMEWORK, "roles for one principal")
    return Principal(
        check_principal_name(check_name(info.name)),
        tuple(dict.fromkeys(map(checked_role, info.roles))),
        info.operator,
        lead=info.lead,
        user=info.user and check_name(info.user),
    )


def check_digest(state: State, digest: str) -> None:
    if not _DIGEST.fullmatch(digest):
        raise Invalid("token_sha256 must be 64 hexadecimal digits, in lower case")
    if state.keyring.built_in(digest):
        raise Conflict(_IN_USE)


def _check_new_digest(state: State, digest: str) -> None:
    check_digest(state, digest)
    if digest in state.accounts_by_digest:
        raise Conflict(_IN_USE)


def opened(state: State, principal: Principal, digest: str) -> Account:
    """A new account. The tasks of an earlier holder of the name get no rights from it."""
    old = state.accounts.get(principal.name)
    if old is None:
        return Account(principal, (digest,), state.now)
    return Account(principal, (digest,), state.now, old.generation + 1, old.file_entry)


def closed(state: State, account: Account) -> Account:
    return replace(account, digests=(), removed_at=state.now)


def put(state: State, account: Account) -> None:
    name, entry = account.principal.name, account.file_entry
    old = state.accounts.get(name)
    _index(state, account)
    record = {
        "principal": account.principal.to_wire().SerializeToString(),
        "digests": list(account.digests),
        "token_issued_at": account.token_issued_at,
        "generation": account.generation,
        "file_entry": entry and entry.SerializeToString(),
        "removed_at": account.removed_at,
    }
    state.store(KIND, name, record)
    if old:
        _end_streams(state, old, account)


def restore(state: State, _name: str, record: Record) -> None:
    fields: dict[str, Any] = record | {
        "principal": Principal.from_wire(pb.PrincipalInfo.FromString(record["principal"])),
        "digests": tuple(record["digests"]),
        "file_entry": record["file_entry"] and pb.Entry.FromString(record["file_entry"]),
    }
    _index(state, Account(**fields))


def _active(state: State, name: str) -> Account:
    account = state.accounts.get(check_principal_name(name))
    if account is None or not account.active:
        raise NotFound(f"there is no principal {quoted(name)}; see `prorata principal list`")
    return account


def _index(state: State, account: Account) -> None:
    old = state.accounts.get(account.principal.name)
    for digest in old.digests if old else ():
        # A file may have handed the token to another principal, who was put first.
        if state.accounts_by_digest.get(digest) is old:
            del state.accounts_by_digest[digest]
    principal = account.principal
    state.accounts[principal.name] = account
    granted = principal.roles if account.active else ()
    state.allocator.set_principal(principal.name, granted, principal.operator)
    state.accounts_by_digest |= dict.fromkeys(account.digests, account)


def _end_streams(state: State, old: Account, new: Account) -> None:
    name, outputs = new.principal.name, state.effects.outputs
    if not new.active:
        outputs.append(Revoke(Unauthenticated(f"the principal {name} has been removed"), name))
        return
    if not set(old.digests) <= set(new.digests):
        error = Unauthenticated(f"the token of {name} has been replaced; use the new one")
        outputs.append(Revoke(error, name, launch_id=""))
    if old.principal != new.principal:
        changed = Unavailable(f"the rights of {name} have changed; connect again")
        outputs.append(Revoke(changed, name, spared=_carry_over_frameworks(state, new.principal)))


def _carry_over_frameworks(state: State, principal: Principal) -> frozenset[int]:
    """Returns the links of those that may go on, since losing its link can end a framework."""
    links = set()
    for framework in state.frameworks.values():
        if (was := framework.principal).name == principal.name:
            framework.principal = replace(principal, task_id=was.task_id, launch_id=was.launch_id)
            if framework.link is not None and all(map(principal.may_use, framework.roles)):
                links.add(framework.link)
    return frozenset(links)
