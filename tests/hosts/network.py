"""Separate hosts on one machine: namespaces, joined by a switch that leads nowhere else.

Each host has its own address, name, processes, boot id, /etc, /tmp and home. They share /mnt.
This needs root, iproute2, nftables, util-linux and a C compiler.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from prorata_core.ray_glue import loopback

ROOT = Path(__file__).parents[2]
RAY_PORT = 6379
HOME = "/home/operator"
_USER_ID = 4242

_ENVIRONMENT = {
    "HOME": HOME,
    "LANG": "C.UTF-8",
    "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin",
    **{k: v for k, v in loopback.VARIABLES.items() if k != "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"},
    # These only spare a small machine. Ray's health checks and timeouts keep their defaults.
    "RAY_USE_UVLOOP": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_worker_niceness": "0",
    "RAY_worker_register_timeout_seconds": "300",
}
# A raylet that is not told its helpers' ports gives them 15 s to start, too few under load.
LEAN_RAY = (
    "--num-cpus=2",
    "--object-store-memory=80000000",
    "--dashboard-agent-grpc-port=6390",
    "--dashboard-agent-listen-port=6391",
    "--runtime-env-agent-port=6392",
    "--metrics-export-port=6393",
)
LEAN_HEAD = ("--head", f"--port={RAY_PORT}", "--include-dashboard=false", "--no-monitor")


def until(condition, seconds=180.0, what="", every_seconds=0.5):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"after {seconds:g} s, still not so: {what or condition}"
        )
        time.sleep(every_seconds)
    return result


class Network:
    """Hosts h1, h2 and so on, at 10.77.0.1 and up. `network[1]` is h1."""

    def __init__(self, directory: Path, count: int) -> None:
        self.directory = directory
        self.shared = directory / "shared"
        """/mnt on every host."""
        self.hosts = [Host(self, number) for number in range(1, count + 1)]
        self._switch = None

    def __getitem__(self, number: int) -> "Host":
        return self.hosts[number - 1]

    def __enter__(self):
        self.shared.mkdir(parents=True)
        self.shared.chmod(0o1777)
        fence = self.directory / "fence.so"
        source = Path(__file__).with_name("fence.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-O1", "-o", fence, source], check=True)
        self._switch = _start("unshare", "--net", "sh", "-c", "echo booted; exec cat")
        try:
            self.on_switch("ip", "link", "add", "switch", "up", "type", "bridge")
            ray_token = secrets.token_hex(32)
            for host in self.hosts:
                host.install(fence, ray_token)
                host.boot()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for host in self.hosts:
            if host.is_on:
                host.crash()
        self._switch.communicate()

    def on_switch(self, *command):
        subprocess.run(["nsenter", "-t", str(self._switch.pid), "--net", *command], check=True)


class Host:
    def __init__(self, network: Network, number: int) -> None:
        self.name = f"h{number}"
        self.ip = f"10.77.0.{number}"
        self.disk = network.directory / self.name
        self.home = self.disk / HOME.lstrip("/")
        """Its user's home directory, as the tests see it."""
        self._network = network
        self._number = number
        self._unshare = None
        self._as_user = []

    def __repr__(self) -> str:
        return self.name

    # Power

    def install(self, fence: Path, ray_token: str) -> None:
        for directory in ("tmp", "root", "etc", "etc-work", self.home / ".ray"):
            (self.disk / directory).mkdir(parents=True)
        (self.disk / "tmp").chmod(0o1777)
        shutil.copy(fence, self.disk / "etc")
        names = "".join(f"{host.ip} {host.name}\n" for host in self._network.hosts)
        files = {
            "etc/hosts": f"127.0.0.1 localhost\n{names}",
            "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "etc/resolv.conf": "nameserver 127.0.0.1\n",
            "etc/ld.so.preload": "/etc/fence.so\n",
            self.home / ".ray/auth_token": ray_token,
            # Without this file, Ray asks the clouds' metadata services where it is.
            self.home / "ray_bootstrap_config.yaml": "{}\n",
        }
        for path, text in files.items():
            (self.disk / path).write_text(text)

    def drop_root(self) -> None:
        """From now on, commands run on it as an ordinary user."""
        entry = f"operator:x:{_USER_ID}:{_USER_ID}::{HOME}:/bin/bash"
        self.shell(f"echo {entry} >>/etc/passwd && chown -R {_USER_ID}:{_USER_ID} {HOME}")
        self._as_user = ["setpriv", f"--reuid={_USER_ID}", f"--regid={_USER_ID}", "--clear-groups"]

    @property
    def is_on(self) -> bool:
        return self._unshare is not None

    def boot(self) -> None:
        """Start it with its disk as it was. Nothing runs on it yet."""
        namespaces = ["--net", "--pid", "--uts", "--ipc", "--mount-proc", "--fork", "--kill-child"]
        init = [sys.executable, "-I", "-S", Path(__file__).with_name("init.py")]
        kept = [ROOT, sys.prefix, sys.base_prefix]
        self._unshare = _start(
            "unshare", *namespaces, *init, self.name, self.disk, self._network.shared, *kept
        )
        (self._init,) = psutil.Process(self._unshare.pid).children()
        mac = f"02:00:00:00:00:{self._number:02x}"
        cable = f"{self.name} up master switch type veth peer eth0 address {mac}"
        self._network.on_switch("ip", "link", "add", *cable.split(), "netns", str(self._init.pid))
        configure = (
            "ip link set lo up && ip link set eth0 addrgenmode none && "
            f"ip address add {self.ip}/24 dev eth0 && ip link set eth0 up"
        )
        enter = ["nsenter", "-t", str(self._init.pid), "--net"]
        subprocess.run([*enter, "sh", "-c", configure], check=True)

    def crash(self) -> None:
        """A power cut. Its cable goes first, so that no peer hears of its connections' end."""
        self._network.on_switch("ip", "link", "delete", self.name)
        self._init.kill()
        self._unshare.communicate()
        self._unshare = None

    def freeze(self) -> None:
        frozen = set()
        while running := set(self.processes()) - frozen:
            _signal(running, signal.SIGSTOP)
            frozen |= running

    def thaw(self) -> None:
        _signal(self.processes(), signal.SIGCONT)

    # Its cable

    def cut(self, *, sending=True, receiving=True, peer=None, port=None) -> None:
        """Drop its packets: all, or only those of one direction, one peer or one TCP port."""
        sides = [("iifname", "oifname")] * sending + [("oifname", "iifname")] * receiving
        rules = [f"{own} {self.name} {f'{far} {peer.name}' if peer else ''}" for own, far in sides]
        if port:
            rules = [f"{rule} tcp {end} {port}" for rule in rules for end in ("sport", "dport")]
        drops = "".join(f"{rule} drop; " for rule in rules)
        chain = f"chain cut {{ type filter hook forward priority 0; {drops}}}"
        self._network.on_switch("nft", f"table bridge {self.name} {{ {chain}; }}")

    def heal(self) -> None:
        table = f"table bridge {self.name}"
        self._network.on_switch("nft", f"add {table}; delete {table}")

    # Its processes

    def command(self, *command, **variables) -> list[str]:
        """What runs `command` on it, in its home, with `variables` added to a clean environment."""
        enter = [
            "nsenter",
            "-t",
            str(self._init.pid),
            "--net",
            "--pid",
            "--mount",
            "--uts",
            "--ipc",
        ]
        environment = [f"{name}={value}" for name, value in (_ENVIRONMENT | variables).items()]
        return [*enter, "env", "-i", "-C", HOME, *environment, *self._as_user, *map(str, command)]

    def run(self, *command, check=True, **variables) -> subprocess.CompletedProcess[str]:
        result = subprocess.run(
            self.command(*command, **variables),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert not (check and result.returncode), f"{command}: {result.stdout}{result.stderr}"
        return result

    def shell(self, script: str, **options) -> subprocess.CompletedProcess[str]:
        return self.run("bash", "-c", script, **options)

    def spawn(self, *command, **variables) -> None:
        """Leave `command` running, with its output in ~/spawned.log."""
        detached = 'setsid --fork "$@" </dev/null >>spawned.log 2>&1'
        self.run("bash", "-c", detached, "spawn", *command, **variables)

    def prorata(self, *arguments, **options) -> subprocess.CompletedProcess[str]:
        return self.run("prorata", *arguments, **options)

    def json(self, *arguments, **variables):
        """What `prorata ARGUMENTS --json` prints."""
        return json.loads(self.prorata(*arguments, "--json", **variables).stdout)

    def start_ray(self, *options, head: "Host | None" = None, **variables) -> None:
        """`ray start`, as a worker of `head`, or else as a head."""
        # In the middle of a request, this helper outlives its raylet and keeps its port.
        for helper in self.processes("ray::RuntimeEnvAgent"):
            with contextlib.suppress(psutil.NoSuchProcess):
                if helper.parent().name() != "raylet":
                    helper.kill()
        role = [f"--address={head.ip}:{RAY_PORT}"] if head else LEAN_HEAD
        start = ["ray", "start", *role, f"--node-ip-address={self.ip}", *LEAN_RAY, *options]
        # Its daemons would hold a pipe open for ever.
        logged = 'setsid --wait "$@" >ray.log 2>&1 || { cat ray.log; exit 1; }'
        self.run("bash", "-c", logged, "start_ray", *start, **variables)

    def processes(self, containing: str = "") -> list[psutil.Process]:
        """Its living processes whose command lines contain this, with the tests' own pids."""
        namespace = os.readlink(f"/proc/{self._init.pid}/ns/pid")
        found = []
        for process in psutil.process_iter():
            try:
                if os.readlink(f"/proc/{process.pid}/ns/pid") == namespace:
                    line = " ".join(process.cmdline())
                    found += [process] if line and containing in line else []
            except (OSError, psutil.Error):
                continue
        return [process for process in found if process != self._init]


def _start(*command) -> subprocess.Popen:
    """A process that says when it is ready, and lasts until its stdin closes."""
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert (line := process.stdout.readline()) == b"booted\n", f"the hosts need root: {line}"
    return process


def _signal(processes, number) -> None:
    for process in processes:
        try:
            process.send_signal(number)
        except psutil.NoSuchProcess:
            continue
