"""Sign-ins to the dashboard, and the links that lead to them.

Each is a secret that stands for a principal's token, for a time. Only its digest is kept.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace

from prorata_core import limits
from prorata_core.access import Principal, token_digest
from prorata_core.errors import Denied, Unauthenticated
from prorata_core.records import Record, RecordKey
from prorata_master.protocol.state.entities import SignIn
from prorata_master.protocol.state.events import SignInAsked, SignInGivenUp
from prorata_master.protocol.state.state import State

KIND = "sign-in"

LINK_SECONDS = 600
SIGN_IN_SECONDS = 12 * 3600


def find(state: State, digest: str, *, is_link: bool = False) -> tuple[Principal, SignIn]:
    """Who is signed in, with the rights that they have now. Raises the reason if nobody is."""
    sign_in = state.sign_ins.get(digest)
    if sign_in is None or sign_in.is_link != is_link:
        raise Unauthenticated(
            "this link has expired, or has been used" if is_link else "you have been signed out"
        )
    name, subject = sign_in.name, "this link" if is_link else "your sign-in"
    if state.now >= sign_in.expires_at:
        raise Unauthenticated(f"{subject} has expired")
    if (principal := state.principal(name)) is None:
        raise Unauthenticated(f"{subject} has ended, because {name} has been removed")
    if sign_in.seal != _seal(state, name):
        raise Unauthenticated(f"{subject} has ended, because the token of {name} has been replaced")
    return principal, sign_in


def begin(state: State, event: SignInAsked) -> None:
    caller = event.principal
    if caller.launch_id or state.principal(caller.name) is None:
        raise Denied("the token of a task or of an agent cannot sign in; use a person's")
    expires_at = state.now + (LINK_SECONDS if event.is_link else SIGN_IN_SECONDS)
    sign_in = SignIn(caller.name, _seal(state, caller.name), expires_at, event.is_link)
    _put(state, event.digest, sign_in)


def give_up(state: State, event: SignInGivenUp) -> None:
    """A link is traded for a whole sign-in, and a sign-in for no more than the rest of its time."""
    known = state.sign_ins.get(event.digest)
    _, old = find(state, event.digest, is_link=known is None or known.is_link)
    if old.stored:
        state.require_store()
    _forget(state, event.digest)
    if event.successor:
        expires_at = state.now + SIGN_IN_SECONDS if old.is_link else old.expires_at
        _put(state, event.successor, replace(old, expires_at=expires_at, is_link=False))


def restore(state: State, records: Mapping[RecordKey, Record]) -> None:
    """They are put back by age, since the oldest are the first to make room."""
    stored = [(digest, SignIn(**r)) for (kind, digest), r in records.items() if kind == KIND]
    for digest, sign_in in sorted(stored, key=lambda pair: pair[1].expires_at):
        _index(state, digest, sign_in)


def _seal(state: State, name: str) -> str:
    """It changes with the principal's token, and when the name is given to somebody else."""
    account = state.accounts.get(name)
    digests = account.digests if account else (state.keyring.first_digests.get(name, ""),)
    return token_digest(" ".join([str(state.generation_of(name)), *digests]))


def _put(state: State, digest: str, sign_in: SignIn) -> None:
    # A failing store must not keep people from the pages that say what is wrong.
    sign_in = replace(sign_in, stored=not state.store_failure)
    _index(state, digest, sign_in)
    if sign_in.stored:
        state.store(KIND, digest, asdict(sign_in))
    # One that has expired is kept while there is room, so that its holder can be told so.
    for oldest in state.sign_in_history.trim(limits.SIGN_INS):
        _forget(state, oldest)


def _index(state: State, digest: str, sign_in: SignIn) -> None:
    state.sign_ins[digest] = sign_in
    state.sign_in_history.put(digest, 1, sign_in.name)


def _forget(state: State, digest: str) -> None:
    state.sign_in_history.discard(digest)
    if state.sign_ins.pop(digest).stored and not state.store_failure:
        state.store(KIND, digest, None)
