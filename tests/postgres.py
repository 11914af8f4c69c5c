"""A real PostgreSQL for tests: Debian's, on a free port of this machine."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

from prorata_core.store_url import StoreUrl

PASSWORD = "hunter2-of-the-store"


def program(name, *arguments):
    """The command line of one of PostgreSQL's programs, which refuse to run as root."""
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    assert found, "the tests need PostgreSQL; apt-get install postgresql"
    as_nobody = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
    return [*as_nobody * (os.getuid() == 0), str(found[-1]), *map(str, arguments)]


def make_data_directory(path):
    """Its user `prorata` is no superuser, has a password, and owns the database `prorata`."""
    path.mkdir(exist_ok=True)
    if os.getuid() == 0:
        os.chown(path, pwd.getpwnam("nobody").pw_uid, -1)
    quiet = {"check": True, "capture_output": True, "cwd": "/", "text": True}
    subprocess.run(
        program("initdb", "--no-sync", "--no-locale", "-E", "UTF8", "-U", "boss", path), **quiet
    )
    script = f"CREATE USER prorata PASSWORD '{PASSWORD}'\n"
    script += "CREATE DATABASE prorata OWNER prorata\n"
    subprocess.run(
        program("postgres", "--single", "-F", "-D", path, "postgres"), input=script, **quiet
    )
    (path / "pg_hba.conf").write_text("host all all all scram-sha-256\n")
    with (path / "postgresql.conf").open("a") as settings:
        settings.write("unix_socket_directories = ''\nshared_buffers = 16MB\nfsync = off\n")


class Postgres:
    def __enter__(self):
        # Not under pytest's own directory, which only its owner can enter.
        self._directory = Path(tempfile.mkdtemp(prefix="prorata-postgres-"))
        make_data_directory(self._directory)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._numbers = itertools.count()
        self._process = None
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        """Unless it is running."""
        if self._process:
            return
        command = program("postgres", "-D", self._directory, "-p", self.port, "-h", "127.0.0.1")
        self._process = subprocess.Popen(command, cwd="/", stderr=subprocess.DEVNULL)
        while True:
            assert self._process.poll() is None, "PostgreSQL did not start"
            with contextlib.suppress(psycopg.OperationalError):
                psycopg.connect(self._url("prorata")).close()
                return
            time.sleep(0.05)

    def stop(self):
        """As in a crash."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None

    def new_url(self):
        """Of an empty schema."""
        name = f"test{next(self._numbers)}"
        sql(StoreUrl(self._url("prorata")), f"CREATE SCHEMA {name}")
        return StoreUrl.parse(self._url(f"prorata?options=-csearch_path%3D{name}"))

    def _url(self, database):
        return f"postgresql://prorata:{PASSWORD}@127.0.0.1:{self.port}/{database}"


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
