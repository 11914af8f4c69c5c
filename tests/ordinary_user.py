"""`python -m tests.ordinary_user COMMAND...`, run by root, runs the command as a made-up user.

The user exists only in a mount namespace, where it can also reach this Python and this checkout.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from prorata_agent.drivers.accounts import Account
from prorata_agent.drivers.view import View
from prorata_agent.supervisor import linux, mounts

USER = Account("tester", 4242, 4242, home="/home/tester")
CHECKOUT = Path(__file__).parents[1]


def run_again_as_ordinary_user(test_file):
    if os.geteuid():
        pytest.skip("these tests have just run as one")
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-q", test_file]
    ran = subprocess.run(
        [sys.executable, "-m", __spec__.name, *tests], cwd=CHECKOUT, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


def _become_user():
    view = View(read_only=False)
    view.replace("/home", "memory")
    for path in sys.prefix, sys.base_prefix, sys.executable, CHECKOUT:
        view.show(str(path), writable=True)
    view.clear_the_way(lambda directory: USER.may(directory, os.X_OK))
    with tempfile.NamedTemporaryFile("w") as passwd:
        record = f"{USER.name}:x:{USER.uid}:{USER.gid}::{USER.home}:/bin/sh\n"
        print(Path("/etc/passwd").read_text() + record, end="", file=passwd, flush=True)
        os.chmod(passwd.name, 0o644)
        linux.unshare(linux.CLONE_NEWNS)
        mounts.arrange([*view.steps(), mounts.Step("read", "/etc/passwd", passwd.name)])
    os.mkdir(USER.home, 0o700)
    USER.take(USER.home)
    os.setgroups([])
    os.setgid(USER.gid)
    os.setuid(USER.uid)


if __name__ == "__main__":
    _become_user()
    inherited = {k: v for k, v in os.environ.items() if k not in ("RAY_TMPDIR", "TMPDIR")}
    own = {"HOME": USER.home, "USER": USER.name, "LOGNAME": USER.name}
    os.execvpe(sys.argv[1], sys.argv[1:], inherited | own)
