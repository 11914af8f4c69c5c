"""The command in mount, pid, IPC and user namespaces of its own, on the host's network.

Under a root agent it runs as another Unix user, whose permissions say what it may write. Under any
other agent it has the agent's user id, so the host's files are read-only to it.
"""

import asyncio
import os
import pwd
import site
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from prorata_agent.core.effects import Owner
from prorata_agent.drivers import host_paths, process
from prorata_agent.drivers.accounts import Account, find_account
from prorata_agent.drivers.interface import Fingerprint, Mount, TaskConfig
from prorata_agent.drivers.view import View, is_public, steps_to
from prorata_agent.providers import FileThreads
from prorata_agent.sandboxes.layout import Sandbox
from prorata_agent.supervisor import confinement
from prorata_agent.supervisor.confinement import Confinement
from prorata_agent.supervisor.messages import Spawn
from prorata_agent.supervisor.mounts import Kind
from prorata_core.access import ONE_USER_ISOLATION
from prorata_core.settings.agent import AgentSettings

_THREADS = 4
_ACL = "system.posix_acl_access"
_TEMPORARY = ("/tmp", "/var/tmp")
_FRESH: dict[str, Kind] = {
    "/proc": "proc",
    "/dev/pts": "devpts",
    "/dev/shm": "memory",
    "/dev/mqueue": "mqueue",
}


class NamespaceDriver:
    def __init__(
        self, settings: AgentSettings, environment: Mapping[str, str], secrets: Sequence[str]
    ) -> None:
        """`environment` is what every task starts from."""
        self._settings = settings
        self._environment = environment
        self._secrets = secrets
        self._is_root = os.geteuid() == 0
        self._user_namespace = True
        self._homes = _homes(environment)
        self._threads = FileThreads(_THREADS)
        self._common = View(read_only=not self._is_root)

    async def fingerprint(self) -> Fingerprint:
        obstacle, _ = await asyncio.gather(
            asyncio.to_thread(self._try_out), asyncio.to_thread(self._survey)
        )
        if obstacle:
            return Fingerprint(obstacle=f"the host does not allow namespaces ({obstacle})")
        return Fingerprint("Unix users and namespaces" if self._is_root else ONE_USER_ISOLATION)

    def isolates(self, owner: Owner) -> bool:
        """Otherwise it uses namespaces only to make volumes read-only."""
        changes_user = self._is_root and owner.user not in ("", "root")
        return not owner.operator or changes_user or self._settings.isolate_operators

    def may_read(self, owner: Owner, file: int) -> bool:
        if not self.isolates(owner):
            return True
        path, account = os.readlink(f"/proc/self/fd/{file}"), self.account(owner)
        view = self._view(account, None)
        if not (os.path.isabs(path) and view.shows(path) and os.path.samefile(path, file)):
            return False
        above = filter(view.shows, map(str, Path(path).parents))
        return not account or (
            account.may(path, os.R_OK) and all(account.may(each, os.X_OK) for each in above)
        )

    def would_show(self, path: str) -> bool:
        """Whether a task that has the agent's user id would see this file. It starts a Python."""
        self._survey()
        return self._view(None, None).shows(os.path.realpath(path))

    async def spawn(self, task: TaskConfig) -> Spawn:
        return await self._threads.run(lambda: self._spawn(task))

    async def mount(self, owner: Owner, mounts: Sequence[Mount]) -> Confinement:
        """For a process beside a running executor, which adds `mounts` to what that sees."""
        return await self._threads.run(lambda: self._mount(owner, mounts))

    def _spawn(self, task: TaskConfig) -> Spawn:
        spawn = process.spawn_task(task, self._settings)
        if not self.isolates(task.owner):
            view = View(read_only=False)
            view.replace("/proc", "proc")
            _show_mounts(view, task.mounts)
            trusted = Confinement(view.steps(), not self._is_root, trusted=True)
            return spawn._replace(confinement=trusted)
        account, sandbox = self.account(task.owner), task.sandbox
        _furnish(sandbox, account)
        _take_volumes(account, task.mounts)
        view = self._view(account, sandbox, task.mounts)
        steps = view.steps()
        for step in steps:
            os.path.exists(step.source)  # If it is to hang, then here, where a kill can end it.
        ids = (account.uid, account.gid, *account.groups) if account else ()
        return spawn._replace(
            variables=self._variables(account, sandbox) | spawn.variables,
            confinement=Confinement(steps, self._user_namespace, ids, spawn.max_processes),
        )

    def _mount(self, owner: Owner, mounts: Sequence[Mount]) -> Confinement:
        _take_volumes(self.account(owner), mounts)
        steps = [step for m in mounts for step in steps_to(m.path, writable=not m.read_only)]
        return Confinement(steps, self._user_namespace)

    def _try_out(self) -> str:
        """Root can do without a user namespace, which some hosts forbid to everyone."""
        obstacle = _obstacle("user")
        if obstacle and self._is_root:
            self._user_namespace = False
            return _obstacle("root")
        return obstacle

    def _survey(self) -> None:
        """Work out the part of the view that all tasks share."""
        view = self._common
        for path in _TEMPORARY:
            view.replace(path, "cover")
        for path, kind in _FRESH.items():
            view.replace(path, kind)
        view.hide("/run")
        view.hide(self._environment.get("TMPDIR", "/tmp"))
        if self._is_root:
            for home in self._homes:
                view.hide(home)
        for path in host_paths.programs(self._environment):
            view.show(path)
        for shared in self._settings.readable_paths:
            view.show(str(shared))
        for shared in self._settings.writable_paths:
            view.show(str(shared), writable=True)

    def _view(
        self, account: Account | None, sandbox: Sandbox | None, mounts: Sequence[Mount] = ()
    ) -> View:
        view = self._common.copy()
        for secret in self._secrets:
            view.hide(secret)
        if not account:
            for home in self._homes:
                view.screen(home, is_public)
            # A file that is saved anew, as editors do it, would come out from under its mask.
            files = filter(os.path.isfile, self._secrets)
            for directory in (os.path.dirname(os.path.realpath(file)) for file in files):
                if view.rule_for(directory).kind == "read":
                    view.screen(directory, lambda _: True)
        if sandbox:
            for path in _TEMPORARY:
                view.replace(path, "write", sandbox.temporary)
            view.show(sandbox.files, writable=True)
            view.show(sandbox.private, writable=True)
            _show_mounts(view, mounts)
        if account:
            view.clear_the_way(lambda directory: _may_enter(account, directory))
        return view

    def account(self, owner: Owner) -> Account | None:
        """None if it stays the agent's user."""
        if not (self._is_root and self.isolates(owner)):
            return None
        return find_account("" if owner.operator and owner.user == "root" else owner.user)

    def _variables(self, account: Account | None, sandbox: Sandbox) -> dict[str, str]:
        variables = {"TMPDIR": "/tmp", "HOME": (account and account.home) or sandbox.home}
        if account:
            variables |= {"USER": account.name, "LOGNAME": account.name}
        # If the agent's Python has no packages there, the task keeps its own, for `pip install`.
        if site.getusersitepackages() in sys.path:
            variables["PYTHONUSERBASE"] = site.getuserbase()
        return variables


def _obstacle(trial: str) -> str:
    command = [sys.executable, "-SPm", confinement.__name__, trial]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    tried = subprocess.run(command, env=environment, capture_output=True, errors="replace")
    told = (tried.stdout or tried.stderr).strip().rpartition("\n")[2]
    return (told or f"a trial ended with status {tried.returncode}") if tried.returncode else ""


def _homes(environment: Mapping[str, str]) -> list[str]:
    """Programs such as ssh go by the user's record, whatever HOME says."""
    homes = [environment.get("HOME", "")]
    with suppress(KeyError):
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    return sorted({os.path.realpath(home) for home in homes if os.path.isdir(home)})


def _take_volumes(account: Account | None, mounts: Sequence[Mount]) -> None:
    """As in Mesos, a volume's top directory goes to the first user who is to write there."""
    if not account:
        return
    for mount in mounts:
        with suppress(OSError):  # Its file system may have no owners, or not trust root.
            if mount.is_storage and not mount.read_only and not os.stat(mount.path).st_uid:
                account.take(mount.path)


def _furnish(sandbox: Sandbox, account: Account | None) -> None:
    for directory in sandbox.temporary, sandbox.home:
        os.makedirs(directory, mode=0o700)
    if account:
        account.take_tree(sandbox.files)
        account.take_tree(sandbox.private)


def _show_mounts(view: View, mounts: Sequence[Mount]) -> None:
    for mount in mounts:
        view.show(mount.path, writable=not mount.read_only)


def _may_enter(account: Account, directory: str) -> bool:
    """In doubt it may, since covering a directory hides all that is in it."""
    with suppress(OSError):
        return account.may(directory, os.X_OK) or _ACL in os.listxattr(directory)
    return True
