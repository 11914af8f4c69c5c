"""A real file system that a test can fill: a tmpfs, in a mount namespace of its own."""

import contextlib
import os
import subprocess
import threading
from pathlib import Path

import pytest


class SmallDisk:
    """Only a command that starts with `entering` finds it at `path`. Others use `outside`."""

    def __init__(self, path, size):
        self.path, self._size = path, size

    def __enter__(self):
        own_user = os.geteuid() != 0
        script = 'mount -t tmpfs -o "size=$1,mode=700" small "$0" && echo mounted && read _'
        self._holder = subprocess.Popen(
            ["unshare", "-rm" if own_user else "-m", "sh", "-c", script, self.path, self._size],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            self._holder.communicate()
            pytest.skip("this user may not make a mount namespace")
        user = ["--user", "--preserve-credentials"] if own_user else []
        self.entering = ["nsenter", f"--target={self._holder.pid}", "--mount", "--wd=.", *user]
        self.outside = Path(f"/proc/{self._holder.pid}/root{self.path}")
        return self

    def __exit__(self, *_):
        self._holder.communicate()


@contextlib.contextmanager
def filled(directory, *, insistently=True):
    """No byte is free in it. An insistent filler goes on to take whatever becomes free."""
    path, done = directory / "filler", threading.Event()

    def fill():
        with contextlib.suppress(OSError):
            while True:
                filler.write(bytes(1 << 20))

    def insist():
        while insistently and not done.wait(0.001):
            fill()

    with path.open("wb", buffering=0) as filler:
        fill()
        (thread := threading.Thread(target=insist)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            path.unlink()
