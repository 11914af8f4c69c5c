"""The principals of a settings file. Only what has changed in it since the last time applies."""

from dataclasses import replace

from prorata_core import limits
from prorata_core.access import ADMIN, Principal
from prorata_core.audit import describe
from prorata_core.errors import Conflict, Invalid
from prorata_core.wire import principals_pb2 as pb
from prorata_master.protocol.principals import accounts
from prorata_master.protocol.state.checks import check_count
from prorata_master.protocol.state.entities import Account
from prorata_master.protocol.state.state import State

_SOURCE = ", from the settings file"


def seed(state: State) -> None:
    """A store that has never had principals takes those of the settings before anyone calls."""
    if not state.accounts:
        for name, rights in state.settings.principals.items():
            digest = state.keyring.first_digests.get(name, "")
            entry = pb.Entry(principal=rights.principal(name).to_wire(), token_sha256=digest)
            accounts.put(state, _following(state, entry))
            state.audit(ADMIN, "add principal", describe(entry.principal) + _SOURCE)


def apply(state: State, caller: Principal, call: pb.Apply) -> pb.Applied:
    accounts.check_may_edit(state, caller, "apply principals")
    names = {entry.principal.name for entry in call.entries}
    if len(names) < len(call.entries):
        raise Invalid("a principal is given twice; keep one")
    check_count(len(state.accounts.keys() | names), limits.PRINCIPALS, "principals")
    dropped = [n for n, old in state.accounts.items() if old.file_entry and n not in names]
    new = {name: _dropped(state, state.accounts[name]) for name in dropped}
    new |= {entry.principal.name: _following(state, entry) for entry in call.entries}
    _check_digests(state, new)

    applied = pb.Applied(dropped=dropped)
    for name, account in new.items():
        old = state.accounts.get(name)
        if account != old:
            accounts.put(state, account)
        for action, news in _differences(old, account):
            state.audit(caller, action, describe(account.principal.to_wire()) + _SOURCE)
            applied.changes.append(f"principal {name} {news}")
        if name in names and not account.active:
            applied.warnings.append(
                f"principal {name} is in the file, but has been removed; "
                "take it out of the file, or give it a new token"
            )
    return applied


def _dropped(state: State, account: Account) -> Account:
    return replace(accounts.closed(state, account) if account.active else account, file_entry=None)


def _following(state: State, entry: pb.Entry) -> Account:
    """The account as `entry` leaves it. A token that was revoked does not come back with it."""
    principal, digest = accounts.read(entry.principal), entry.token_sha256
    account = state.accounts.get(principal.name)
    last = account.file_entry if account else None
    has_new_token = last is None or last.token_sha256 != digest
    if account is None or (has_new_token and not account.active):
        account = accounts.opened(state, principal, digest)
    elif has_new_token and digest not in account.digests:
        # One that was added by a command keeps the token that it was given then.
        kept = () if last else account.digests
        account = replace(account, digests=(*kept, digest), token_issued_at=state.now)
    if account.active and (last is None or last.principal != entry.principal):
        account = replace(account, principal=principal)
    return replace(account, file_entry=pb.Entry.FromString(entry.SerializeToString()))


def _check_digests(state: State, new: dict[str, Account]) -> None:
    holders: dict[str, str] = {}
    for name, account in (state.accounts | new).items():
        for digest in account.digests:
            if name in new:
                accounts.check_digest(state, digest)
            if (other := holders.setdefault(digest, name)) != name:
                raise Conflict(f"{other} and {name} have one token; give each its own")


def _differences(old: Account | None, new: Account) -> list[tuple[str, str]]:
    """Each as the audit log's action, and as `up` tells it."""
    was_active = old is not None and old.active
    if not new.active:
        return [("remove principal", "is removed, and its jobs are held")] * was_active
    if old is None:
        return [("add principal", "is added")]
    if not was_active:
        return [("add principal", "is added again, and owns what that name owned")]
    found = [("update principal", "has new rights")] * (old.principal != new.principal)
    return found + [("rotate token", "has a new token")] * (old.digests != new.digests)
