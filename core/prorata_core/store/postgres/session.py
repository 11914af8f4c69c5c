"""A connection that is made again when it breaks, and whose failures are `StorageError`s."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from prorata_core.errors import StorageError, Unavailable
from prorata_core.store_url import StoreUrl

T = TypeVar("T")
Connection = psycopg.Connection[tuple[Any, ...]]

# A machine that loses power closes no connection. So each side probes the other.
_CLIENT_OPTIONS: dict[str, Any] = {
    "connect_timeout": 2,
    "keepalives_idle": 1,
    "keepalives_interval": 1,
    "tcp_user_timeout": 5_000,
    "target_session_attrs": "read-write",
    "fallback_application_name": "prorata",
    "client_encoding": "UTF8",
}
_SERVER_SETTINGS = {
    "tcp_keepalives_idle": "5",
    "tcp_keepalives_interval": "1",
    "tcp_keepalives_count": "5",
    "idle_in_transaction_session_timeout": "30s",
    "idle_session_timeout": "0",
    "lock_timeout": "2s",
    "default_transaction_isolation": "read committed",
    "synchronous_commit": "on",
}


class Unreachable(StorageError, Unavailable):
    """The server is away, as in a restart. A client that is refused for this tries again."""


class Session:
    """It may be used from any thread, and connects when it first is."""

    def __init__(
        self,
        url: StoreUrl,
        on_connect: Callable[[Connection], None] = lambda _: None,
        **settings: str,
    ) -> None:
        self.url = url
        self.closed = threading.Event()
        self._on_connect = on_connect
        self._settings = _SERVER_SETTINGS | settings
        self._in_use = threading.Lock()
        self._open: tuple[Connection, socket.socket] | None = None

    def run(self, work: Callable[[Connection], T]) -> T:
        """`work` must be safe to repeat, as it is if the connection turns out to have broken."""
        with self._in_use, self._explained():
            if self._open:
                try:
                    return work(self._open[0])
                except psycopg.Error:
                    if not self._open[0].closed:
                        raise
                    self._disconnect()
            return work(self._connect())

    @contextmanager
    def transaction(self) -> Iterator[Connection]:
        """For work that is not repeated."""
        with self._in_use, self._explained():
            db = self._open[0] if self._open else self._connect()
            with db.transaction():
                yield db

    def close(self) -> None:
        """It does not wait for a server that is silent: a call that is under way fails."""
        self.closed.set()
        while not self._in_use.acquire(timeout=0.05):
            if opened := self._open:
                with suppress(OSError):
                    opened[1].shutdown(socket.SHUT_RDWR)
        try:
            self._disconnect()
        finally:
            self._in_use.release()

    def _connect(self) -> Connection:
        if self.closed.is_set():
            raise StorageError(f"the connection to {self.url} has been closed")
        options: dict[str, Any] = _CLIENT_OPTIONS | conninfo_to_dict(self.url.secret)
        db = psycopg.connect(autocommit=True, **options)
        self._open = db, socket.socket(fileno=os.dup(db.fileno()))
        try:
            db.execute(
                "SELECT set_config(name, value, false) FROM unnest(%s::text[], %s::text[]) "
                "AS settings (name, value)",
                (list(self._settings), list(self._settings.values())),
            )
            self._on_connect(db)
        except BaseException:
            self._disconnect()
            raise
        return db

    def _disconnect(self) -> None:
        opened, self._open = self._open, None
        for each in opened or ():
            each.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (psycopg.Error, UnicodeError) as error:
            if self._open and self._open[0].closed:
                self._disconnect()
            cause = self.url.scrubbed(" ".join(str(error).partition("\n")[0].split()))
            if "idle_session_timeout" in cause:
                cause = "prorata needs PostgreSQL 14 or newer"
            raise (StorageError if self._open else Unreachable)(
                f"cannot use {self.url}: {cause}"
            ) from None
