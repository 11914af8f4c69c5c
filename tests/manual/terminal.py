"""A reader at a shell on a test host, who types the manual's commands and reads the answers."""

import contextlib
import itertools
import json
import re
import select
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil

from tests.hosts.network import Host, until
from tests.manual.pages import ROOT, Command

_PATIENCE_SECONDS = 300
# No page can know these: times, the age of a process, its id, and a port that was granted.
_VARYING = r"\d{4}-\d\d-\d\dT\S+|\b(?:\d+[ms])+\b|\bpid \d+|:[23]\d{4}\b"
_numbers = itertools.count()


def programs_of(environment: str) -> Path:
    path = ROOT / f".venv-{environment}" / "bin"
    assert path.exists(), f"{path.parent} is missing; run tests/interop/setup-ml"
    return path


def set_up(machines: list[Host]) -> list[Host]:
    """Give the hosts the names that the pages use, the directories, and their ordinary user."""
    names = ["node1 head.example.com db.example.com", "node2"]
    known = "".join(f"{host.ip} {name}\n" for host, name in zip(machines, names, strict=False))
    for host in machines:
        host.shell(f"echo '{known}' >>/etc/hosts")
        host.shell("install -d -m 777 /etc/prorata /mnt/scratch /mnt/backups")
        host.shell("install -m 666 /dev/null /etc/prorata.yaml")
        # An ordinary user may mount /proc, as isolation does, only beside one that is not covered.
        host.shell("mkdir /run/proc; mount -t proc proc /run/proc")
        host.drop_root()
    return machines


class Terminal:
    """One bash, in a new directory. The first of `programs` has its `prorata`."""

    def __init__(self, host: Host, typed: set[Command], *programs: Path) -> None:
        self.host = host
        self._typed = typed
        self._printed = defaultdict(str)
        self._shell = subprocess.Popen(
            host.command("bash"), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        name = f"work{next(_numbers)}"
        self.directory = host.home / name
        path = ":".join(map(str, programs or [Path(sys.executable).parent]))
        # The trap also notes a failure in the middle of a line.
        self.run(f"trap 'failure=$?' ERR; PATH={path}:$PATH; mkdir {name}; cd {name}")

    def close(self) -> None:
        """End what runs in it. Daemons have left it, and stay."""
        shell = psutil.Process(self._shell.pid)
        for process in [*shell.children(recursive=True), shell]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._shell.communicate()

    def type(self, command: Command, words=None, *, plus="", keys="") -> str:
        """Run it, and hold what it prints and its exit code against the page.

        `words` replace those that stand for something of the reader's, such as a job's id.
        `plus` are further options, and `keys` is its stdin.
        """
        line = f"{_replaced(command.text, words)} {plus}".strip()
        printed = self.run(line, keys=keys, exit_code=command.exit_code)
        self._check(command, printed, words)
        return printed

    def type_all(self, commands: list[Command], words=None) -> str:
        """A command that lasts until Ctrl-C is left running."""
        return "".join(
            (self.leave_running if "prorata forward" in command else self.type)(command, words)
            for command in commands
        )

    def leave_running(self, command: Command, words=None, *, plus="") -> str:
        """As if in another window. Returns once it has printed a line."""
        log = f"/tmp/output{next(_numbers)}"
        self.run(f"touch {log}; {_replaced(command.text, words)} {plus} >{log} 2>&1 &")
        printed = until(lambda: re.match(r"(?s).*\n", self._read(log)), every_seconds=0.1)[0]
        self._check(command, printed, words)
        return printed

    def run(self, script: str, *, keys="", exit_code=0) -> str:
        """What the test itself types. Returns stdout and stderr together."""
        log = f"/tmp/output{next(_numbers)}"
        given = f"<<'KEYS'\n{keys}\nKEYS" if keys else "</dev/null"
        self._shell.stdin.write(f"failure=0; {{ {script}\n}} >{log} 2>&1 {given}\necho $failure\n")
        self._shell.stdin.flush()
        ended = select.select([self._shell.stdout], [], [], _PATIENCE_SECONDS)[0]
        printed = self._read(log)
        print(f"{self.host}$ {script}\n{printed}", end="")  # pytest shows it if the test fails.
        assert ended, f"{script} does not end"
        assert int(self._shell.stdout.readline()) == exit_code, f"{script}\n{printed}"
        return printed

    def json(self, arguments: str):
        return json.loads(self.run(f"prorata {arguments} --json 2>/dev/null"))

    def submit(self, arguments: str) -> str:
        """Returns the job's id."""
        return self.run(f"prorata run --detach {arguments}").strip()

    def until(self, condition: str) -> str:
        """What a line of shell prints, the first time that it succeeds."""
        return self.run(f'until said=$({condition}); do sleep 0.5; done 2>&-; echo "$said"')

    def write(self, name: str, text: str) -> None:
        self.run(f"cat >{name}", keys=text)

    def read(self, name: str) -> str:
        return (self.directory / name).read_text()

    def enter_checkout(self) -> None:
        """The real one is read-only here, so this directory gets links to what is in it."""
        self.run(f"ln -s {ROOT}/* {ROOT}/.venv .")

    def _read(self, path: str) -> str:
        return (self.host.disk / path.lstrip("/")).read_text(errors="replace")

    def _check(self, command: Command, printed: str, words) -> None:
        self._typed.add(command)
        self._printed[command.block] += printed
        rest = map(_steady, printed.splitlines())
        for line in command.lines:
            pattern = ".*".join(map(re.escape, _steady(_replaced(line, words)).split("...")))
            found = line == "..." or any(re.fullmatch(pattern, each) for each in rest)
            assert found, f"{command.text} does not print {line!r}:\n{printed}"
        if command.is_last:
            for part in command.block.output.splitlines():
                assert part in self._printed[command.block], f"nothing printed {part!r}"


def _replaced(text: str, words) -> str:
    if not words:
        return text
    either = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return re.sub(rf"(?<![\w-])(?:{either})(?![\w-])", lambda word: str(words[word[0]]), text)


def _steady(line: str) -> str:
    return " ".join(re.sub(_VARYING, "_", line).split())
