"""What is particular to a store across a network."""

import select
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from prorata_core.errors import StorageError
from prorata_core.store import Superseded
from prorata_core.store.postgres.writer import PostgresStore
from prorata_core.store_url import StoreUrl
from tests.postgres import PASSWORD, sql, with_stores

A, B = ("role", "a"), ("role", "b")


@pytest.fixture
def url(store_url):
    return with_stores(store_url, "test")


def opened(url, term=None):
    return closing(PostgresStore(url, "test", 1, term))


def test_while_the_server_is_down_a_commit_is_refused_and_then_work_goes_on(postgres, url):
    with opened(url) as store:
        store.commit({A: {}})
        postgres.stop()
        with pytest.raises(StorageError, match=r"cannot use postgresql://prorata@127"):
            store.commit({B: {}})
        assert "cannot use" in store.tend()
        postgres.start()
        assert (store.tend(), list(store.load())) == (None, [A])
        postgres.stop()
        postgres.start()
        store.commit({B: {}})
        assert list(store.load()) == [A, B]


class Cable:
    """It carries connections to the server, and breaks at the next COMMIT when told to."""

    def __init__(self, port):
        self.loses = None
        self.unplugged = threading.Event()
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._half_open = []
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        for each in (self._listener, *self._half_open):
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=(client,), daemon=True).start()

    def _carry(self, client):
        server = socket.create_connection(("127.0.0.1", self._port))
        with client, server:
            while not self.unplugged.is_set():
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if self.loses and source is client and b"COMMIT" in data:
                    if self.loses == "the answer":
                        server.sendall(data)
                        server.recv(1 << 16)
                    self.loses = None
                    self._half_open.append(server.dup())
                    self.unplugged.set()
                else:
                    (server if source is client else client).sendall(data)


@pytest.fixture
def cable(postgres, url):
    with closing(Cable(postgres.port)) as cable:
        cable.url = StoreUrl(url.secret.replace(f":{postgres.port}/", f":{cable.port}/"))
        yield cable


@pytest.mark.parametrize("lost", ["the request", "the answer"])
def test_a_commit_in_doubt_is_never_called_refused(cable, url, lost):
    with opened(cable.url) as store, ThreadPoolExecutor() as threads:
        cable.loses = lost
        committing = threads.submit(store.commit, {A: {}})
        assert cable.unplugged.wait(60)
        with pytest.raises(TimeoutError):
            committing.result(0.5)
        cable.unplugged.clear()
        committing.result()
        store.commit({B: {}})
        assert list(store.load()) == [A, B]
    assert sql(url, "SELECT commits FROM prorata_stores") == [(2,)]


def test_closing_ends_the_wait_for_a_commit_in_doubt(cable):
    with ThreadPoolExecutor() as threads, opened(cable.url) as store:
        cable.loses = "the answer"
        committing = threads.submit(store.commit, {A: {}})
        assert cable.unplugged.wait(60)
    assert isinstance(committing.exception(), Superseded)


def test_the_leader_evicts_a_writer_and_a_former_leader_does_not(url):
    sql(url, "UPDATE prorata_leader SET term = 2")
    with opened(url) as first, opened(url, term=2) as second:
        with pytest.raises(Superseded):
            first.commit({A: {}})
        second.close()
        with pytest.raises(Superseded):
            opened(url, term=1)
    assert sql(url, "SELECT epoch FROM prorata_stores") == [(second.epoch,)]


def test_a_database_that_has_gone_back_is_noticed_and_its_epoch_does_not(url):
    with opened(url) as store:
        store.commit({A: {}})
        sql(
            url,
            "UPDATE prorata_stores SET commits = 0, epoch = epoch - 60, "
            "epoch_second = epoch_second - 62",
        )
        with pytest.raises(Superseded, match="lost its latest commits"):
            store.commit({B: {}})
    with opened(url) as later:
        assert later.epoch > store.epoch


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("DELETE FROM prorata_stores", "test store in .* is missing"),
        ("DROP TABLE prorata_layout", "is missing"),
        ("UPDATE prorata_layout SET version = 2", "upgrade prorata"),
        ("INSERT INTO prorata_records VALUES ('test', 'a', 'b', '\\xc1')", "damaged"),
    ],
)
def test_a_lost_newer_or_damaged_store_is_refused(url, statement, complaint):
    sql(url, statement)
    with pytest.raises(StorageError, match=complaint), opened(url) as store:
        store.load()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        (PASSWORD, f"{PASSWORD}2", "password authentication failed"),
        ("/prorata?", "/other?", "does not exist"),
        ("?", "?colour=red&", "invalid URI query parameter"),
        (PASSWORD, f"{PASSWORD}%ff", "cannot use"),
    ],
)
def test_a_refusal_names_its_cause_and_no_password(url, old, new, complaint):
    with pytest.raises(StorageError, match=complaint) as refusal:
        opened(StoreUrl.parse(url.secret.replace(old, new)))
    assert PASSWORD not in str(refusal.value)


def test_without_psycopg_the_message_names_the_extra():
    script = "import sys; sys.modules['psycopg'] = None; import prorata_core.store.postgres"
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Invalid: a store in PostgreSQL needs psycopg; run `pip install" in ended.stderr
