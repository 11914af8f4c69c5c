"""The Unix users that a root agent runs tasks as."""

import os
import pwd
import stat
import time
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from prorata_core.errors import Denied, NotFound, quoted

_NOBODY_ID = 65_534
# A directory service may be slow, so its answers are kept for this long.
_REMEMBER_SECONDS = 60


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str = ""

    def may(self, path: str, access: int) -> bool:
        """Whether the mode of `path` gives it `os.R_OK` or `os.X_OK`."""
        found = os.stat(path)
        in_group = found.st_gid in (self.gid, *self.groups)
        shift = 6 if found.st_uid == self.uid else 3 if in_group else 0
        return bool(found.st_mode >> shift & access)

    def take(self, path: str, directory: int | None = None) -> None:
        os.chown(path, self.uid, self.gid, dir_fd=directory, follow_symlinks=False)

    def take_tree(self, top: str) -> None:
        """It follows no link, and leaves alone what a provider has mounted or linked there."""
        self.take(top)
        device = os.stat(top).st_dev
        for _, directories, files, parent in os.fwalk(top):
            found = {name: os.lstat(name, dir_fd=parent) for name in (*directories, *files)}
            directories[:] = [name for name in directories if found[name].st_dev == device]
            for name, file in found.items():
                if file.st_dev == device and (stat.S_ISDIR(file.st_mode) or file.st_nlink == 1):
                    self.take(name, parent)


NOBODY = Account("nobody", _NOBODY_ID, _NOBODY_ID)


def own_account() -> Account:
    with suppress(KeyError):
        return Account(pwd.getpwuid(os.geteuid()).pw_name, os.geteuid(), os.getegid())
    return Account("prorata", os.geteuid(), os.getegid())


def find_account(name: str) -> Account:
    """With no name, `nobody`."""
    return _look_up(name, int(time.monotonic() // _REMEMBER_SECONDS)) if name else NOBODY


@lru_cache(maxsize=1024)
def _look_up(name: str, _period: int) -> Account:
    entry = None
    with suppress(KeyError, ValueError):
        entry = pwd.getpwnam(name)
    if entry is None:
        raise NotFound(
            f"this node has no Unix user {quoted(name)}; add it, or change the principal's user"
        )
    if not entry.pw_uid:
        raise Denied(f"only an operator's tasks may run as {name}; change the principal's user")
    groups = tuple(os.getgrouplist(name, entry.pw_gid))
    home = entry.pw_dir if os.path.isdir(entry.pw_dir) else ""
    return Account(name, entry.pw_uid, entry.pw_gid, groups, home)
