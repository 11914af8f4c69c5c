"""A real PostgreSQL for tests, on a free port of this machine."""

import itertools
import os

import psycopg

from prorata_cluster.chaos.postgres import ScratchPostgres
from prorata_core.store_url import StoreUrl

PASSWORD = "hunter2-of-the-store"


class Postgres(ScratchPostgres):
    def __init__(self):
        super().__init__(PASSWORD)
        self._numbers = itertools.count()

    def new_url(self):
        """Of an empty schema."""
        name = f"test{next(self._numbers)}"
        sql(self.url, f"CREATE SCHEMA {name}")
        return StoreUrl.parse(f"{self.url.secret}?options=-csearch_path%3D{name}")


def sql(url, statement):
    with psycopg.connect(url.secret, autocommit=True) as db:
        cursor = db.execute(statement)
        return cursor.fetchall() if cursor.description else None


def with_stores(url, *names):
    from prorata_core.store.postgres import records, tables

    with psycopg.connect(url.secret, autocommit=True) as db:
        tables.create(db, url)
        for name in names:
            records.start_anew(db, name, os.urandom(16).hex(), 0, 0)
    return url
