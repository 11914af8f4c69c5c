"""The store that the settings ask for."""

from pathlib import Path

from prorata_core.store.interface import FencedStore
from prorata_core.store.writer import RecordStore
from prorata_core.store_url import StoreUrl


def open_store(
    url: StoreUrl | None, path: Path, version: int, term: int | None = None
) -> FencedStore:
    """The file at `path` or, with a `url`, the store of its name there. `term` is the leader's."""
    if url is None:
        return RecordStore(path, version)
    from prorata_core.store.postgres.writer import PostgresStore  # psycopg is an extra

    return PostgresStore(url, path.stem, version, term)
