"""A store's records and rows as SQL. Keys are bytes, which sort as Python's text does."""

from collections.abc import Mapping
from typing import NamedTuple

from prorata_core.records import RecordKey, is_row
from prorata_core.store.interface import PAGE_ROWS
from prorata_core.store.postgres.session import Connection
from prorata_core.store.postgres.tables import SECOND

Bodies = dict[RecordKey, bytes]


class Counts(NamedTuple):
    store_id: str
    epoch: int
    last_id: int
    commits: int
    seconds_since: int
    """Since the epoch began. It is at most by these that the next epoch is higher."""


def counts(db: Connection, store: str) -> Counts | None:
    found = db.execute(
        f"SELECT store_id, epoch, last_id, commits, greatest({SECOND} - epoch_second, 0) "
        "FROM prorata_stores WHERE name = %s",
        (store,),
    ).fetchone()
    return Counts(*found) if found else None


def start_anew(db: Connection, store: str, store_id: str, epoch: int, last_id: int) -> None:
    """Put an empty store in the place of any that is there."""
    db.execute("DELETE FROM prorata_stores WHERE name = %s", (store,))
    db.execute(
        f"INSERT INTO prorata_stores VALUES (%s, %s, %s, {SECOND}, %s)",
        (store, store_id, epoch, last_id),
    )


def next_epoch(db: Connection, store: str) -> None:
    """It grows with the seconds, and so passes those that a database which was put back forgot."""
    step = f"greatest({SECOND} - epoch_second, 1)"
    db.execute(
        f"UPDATE prorata_stores SET epoch = epoch + {step}, epoch_second = epoch_second + {step} "
        "WHERE name = %s",
        (store,),
    )


def read(db: Connection, store: str) -> Bodies:
    query = "SELECT kind, id, body FROM prorata_records WHERE store = %s ORDER BY position"
    return _bodies(db, query, store)


def page(
    db: Connection, store: str, kind: str, low: str, high: str, but: str, descending: bool
) -> Bodies:
    query = (
        "SELECT kind, id, body FROM prorata_rows "
        "WHERE store = %s AND kind = %s AND id >= %s AND id < %s AND id != %s "
        f"ORDER BY id {'DESC' if descending else 'ASC'} LIMIT {PAGE_ROWS}"
    )
    return _bodies(db, query, store, *(text.encode() for text in (kind, low, high, but)))


def rows_after(db: Connection, store: str, key: RecordKey) -> Bodies:
    """The next page of the rows of all series."""
    query = (
        "SELECT kind, id, body FROM prorata_rows WHERE store = %s AND (kind, id) > (%s, %s) "
        f"ORDER BY kind, id LIMIT {PAGE_ROWS}"
    )
    return _bodies(db, query, store, key[0].encode(), key[1].encode())


def write(db: Connection, store: str, bodies: Mapping[RecordKey, bytes | None]) -> None:
    """A statement for each table and kind of change, however many the changes are."""
    groups: dict[tuple[str, bool], list[tuple[bytes, bytes, bytes | None]]] = {}
    for key, body in bodies.items():
        group = "prorata_rows" if is_row(key) else "prorata_records", body is None
        groups.setdefault(group, []).append((key[0].encode(), key[1].encode(), body))
    for (table, erased), changes in groups.items():
        kinds, ids, kept = map(list, zip(*changes, strict=True))
        if erased:
            db.execute(
                f"DELETE FROM {table} WHERE store = %s "
                "AND (kind, id) IN (SELECT * FROM unnest(%b::bytea[], %b::bytea[]))",
                (store, kinds, ids),
            )
        else:
            db.execute(
                f"INSERT INTO {table} (store, kind, id, body) "
                "SELECT %s, * FROM unnest(%b::bytea[], %b::bytea[], %b::bytea[]) "
                "ON CONFLICT (store, kind, id) DO UPDATE SET body = excluded.body",
                (store, kinds, ids, kept),
            )


def _bodies(db: Connection, query: str, *values: object) -> Bodies:
    found = db.execute(query, values, binary=True)
    return {(kind.decode(), name.decode()): body for kind, name, body in found}
