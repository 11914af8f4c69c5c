"""Which masters may lead: those that the latest `up` meant to run, and none after `down`.

A machine that was off at the time comes back with a master of earlier settings, tokens or code,
or with one that nobody looks for any more. A revision stands for all of those.
"""

from collections.abc import Sequence

from prorata_core.store.postgres.session import Connection


def admit(db: Connection, host: str, revision: str) -> bool:
    """Returns whether that is news."""
    return bool(
        db.execute(
            "INSERT INTO prorata_roster AS r VALUES (%s, %s) ON CONFLICT (host) "
            "DO UPDATE SET revision = excluded.revision WHERE r.revision <> excluded.revision",
            (host, revision),
        ).rowcount
    )


def keep_only(db: Connection, hosts: Sequence[str]) -> list[str]:
    """Returns the hosts that it has struck off."""
    query = "DELETE FROM prorata_roster WHERE host <> ALL(%s::text[]) RETURNING host"
    return [host for (host,) in db.execute(query, (list(hosts),))]


def has(db: Connection, host: str, revision: str) -> bool:
    query = "SELECT FROM prorata_roster WHERE host = %s AND revision = %s"
    return bool(db.execute(query, (host, revision)).rowcount)
