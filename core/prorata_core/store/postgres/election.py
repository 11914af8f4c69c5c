"""Which master leads. PostgreSQL's advisory lock decides, and a lease keeps two from overlapping.

The lock alone is not enough, since its holder is the last to learn that it is gone. So the leader
keeps raising a count, and acts only for a lease from when it last began to. Whoever has the lock
next waits until it has seen that count stand still for longer. No two clocks are ever compared.
"""

import math
from dataclasses import dataclass, field

from prorata_core import __version__
from prorata_core.store.postgres import roster, tables
from prorata_core.store.postgres.session import Connection, Session
from prorata_core.store.term import Term, steady
from prorata_core.store_url import StoreUrl

_LOCK = "leader"
# The rest of the lease allows for clocks that run at different speeds.
_USABLE_PART = 0.9


@dataclass(frozen=True, slots=True)
class Masters:
    leader: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    """Of those that are in touch with the database, by host."""


class Election:
    """One master's part in it. One thread calls `take_turn` several times in each lease."""

    def __init__(self, url: StoreUrl, host: str, lease_seconds: float, revision: str = "") -> None:
        """With a `revision`, it takes part only while the roster has that for its host."""
        self.term: Term | None = None
        """This master's own, from its election until it resigns."""
        self.masters = Masters()
        self.is_outdated = False
        self._host = host
        self._revision = revision
        self._lease_seconds = lease_seconds
        self._has_lock = False
        self._seen: tuple[int, int] | None = None
        self._seen_since = math.inf
        self._last_term = -1
        # The server ends the connection of a master that is silent, and the lock with it.
        timeout = f"{lease_seconds * 1000:.0f}"
        self._session = Session(
            url,
            self._on_connect,
            idle_session_timeout=timeout,
            idle_in_transaction_session_timeout=timeout,
            synchronous_commit="off",
        )

    def take_turn(self, *, standing: bool = True) -> None:
        """Renew the lease, or try for it if `standing`. Raises a `StorageError` if it cannot."""
        try:
            self._session.run(lambda db: self._take_turn(db, standing))
        except BaseException:
            self.masters = Masters()
            raise

    def resign(self) -> None:
        """Call it once all that acted in the term has stopped. The next turn tells the others."""
        if term := self.term:
            term.ended, self._last_term, self.term = True, term.number, None

    def close(self) -> None:
        self._session.close()

    def _on_connect(self, db: Connection) -> None:
        # A crash of the server can undo renewals, so what was seen before it proves nothing.
        self._has_lock, self._seen = False, None

    def _take_turn(self, db: Connection, standing: bool) -> None:
        began_at, term = steady(), self.term
        db.execute(
            "UPDATE prorata_leader SET host = NULL WHERE term = %s AND host IS NOT NULL",
            (self._last_term,),
        )
        self.is_outdated = bool(self._revision) and not roster.has(db, self._host, self._revision)
        if self.is_outdated:
            standing = False
            if term:
                term.ended = True
        if standing or term:
            self._has_lock = self._has_lock or tables.try_lock(db, _LOCK)
        elif self._has_lock:
            db.execute("SELECT pg_advisory_unlock_all()")
            self._has_lock = False
        if term and term.holds():
            renewal = "UPDATE prorata_leader SET renewals = renewals + 1 WHERE term = %s"
            if self._has_lock and db.execute(renewal, (term.number,)).rowcount and term.holds():
                term.ends_at = began_at + _USABLE_PART * self._lease_seconds
        elif term is None:
            self._stand(db)
        self.masters = self._check_in(db) if standing else Masters()

    def _stand(self, db: Connection) -> None:
        asked_at = steady()
        ((number, renewals, host, lease_seconds),) = db.execute(
            "SELECT term, renewals, host, lease_seconds FROM prorata_leader"
        ).fetchall()
        if self._seen != (number, renewals):
            self._seen, self._seen_since = (number, renewals), steady()
        if self._has_lock and (host is None or asked_at - self._seen_since >= lease_seconds):
            with db.transaction():
                db.execute("SET LOCAL synchronous_commit = on")
                db.execute(
                    "UPDATE prorata_leader SET term = %s, host = %s, lease_seconds = %s",
                    (number + 1, self._host, self._lease_seconds),
                )
            self.term = Term(number + 1, asked_at + _USABLE_PART * self._lease_seconds)

    def _check_in(self, db: Connection) -> Masters:
        db.execute(
            "INSERT INTO prorata_masters VALUES (%s, %s, now()) ON CONFLICT (host) "
            "DO UPDATE SET version = excluded.version, seen_at = now()",
            (self._host, __version__),
        )
        present = db.execute(
            "SELECT m.host, version, m.host = l.host FROM prorata_masters m, prorata_leader l "
            "WHERE seen_at > now() - make_interval(secs => %s)",
            (self._lease_seconds,),
        ).fetchall()
        leader = next((host for host, _, leads in present if leads), None)
        return Masters(leader, {host: version for host, version, _ in present})
