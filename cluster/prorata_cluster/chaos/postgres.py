"""A PostgreSQL server that leaves nothing behind, on a free port of this machine."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Self

from prorata_cluster.network import spare_port
from prorata_core.errors import NotFound, StorageError, Unavailable
from prorata_core.store.postgres.session import Session
from prorata_core.store_url import StoreUrl


def program(name: str, *arguments: object) -> list[str]:
    """The command line of one of PostgreSQL's programs, which refuse to run as root."""
    debians = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    if not (found := shutil.which(name, path=os.pathsep.join([*debians, *os.get_exec_path()]))):
        raise NotFound(f"there is no {name} on the PATH; install PostgreSQL's server")
    as_nobody = []
    if os.getuid() == 0:
        nobody = pwd.getpwnam("nobody")
        as_nobody = ["setpriv", f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}"]
        as_nobody.append("--clear-groups")
    return [*as_nobody, found, *map(str, arguments)]


def make_data_directory(path: Path, password: str) -> None:
    """Its user `prorata` is no superuser, and owns the database `prorata`."""
    if os.getuid() == 0:
        shutil.chown(path, "nobody")
    _run(program("initdb", "--no-sync", "--no-locale", "-E", "UTF8", "-U", "boss", path))
    script = f"CREATE USER prorata PASSWORD '{password}'\nCREATE DATABASE prorata OWNER prorata\n"
    _run(program("postgres", "--single", "-F", "-D", path, "postgres"), script)
    (path / "pg_hba.conf").write_text("host all all all scram-sha-256\n")
    with (path / "postgresql.conf").open("a") as settings:
        settings.write("unix_socket_directories = ''\nshared_buffers = 16MB\nfsync = off\n")


class ScratchPostgres:
    def __init__(self, password: str) -> None:
        self.port = spare_port()
        self.url = StoreUrl(f"postgresql://prorata:{password}@127.0.0.1:{self.port}/prorata")
        self._password = password
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._directory = Path(tempfile.mkdtemp(prefix="prorata-postgres-"))
        try:
            make_data_directory(self._directory, self._password)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        shutil.rmtree(self._directory)

    def start(self) -> None:
        """Unless it is running. Returns once it answers."""
        if self._process:
            return None
        command = program("postgres", "-D", self._directory, "-p", self.port, "-h", "127.0.0.1")
        self._process = subprocess.Popen(command, cwd="/", stderr=subprocess.DEVNULL)
        while self._process.poll() is None:
            with contextlib.suppress(StorageError), contextlib.closing(Session(self.url)) as db:
                return db.run(lambda _: None)
            time.sleep(0.05)
        raise Unavailable("PostgreSQL did not start")

    def stop(self) -> None:
        """As in a crash."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()
            self._process = None


def _run(command: list[str], script: str = "") -> None:
    result = subprocess.run(command, input=script, cwd="/", capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"cannot make a database: {' '.join(result.stderr.split())}")
