"""The first process of a test host. It mounts the host's disk, and then only collects the dead.

It ends when its stdin closes, and the kernel then kills the host's other processes. So no host
outlives the tests, however they end.
"""

import os
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path


def mount(*arguments):
    subprocess.run(["mount", "--no-canonicalize", *map(str, arguments)], check=True)


def main(name, disk, shared, *kept):
    """`kept` are directories that stay visible, though /tmp, /home and /root are the host's own."""
    socket.sethostname(name)
    os.chdir(disk)
    for path in kept:
        if path.startswith(("/tmp/", "/home/", "/root/")):
            os.makedirs(f".{path}", exist_ok=True)
            mount("--bind", "-o", "ro", path, f".{path}")
    Path("boot_id").write_text(f"{uuid.uuid4()}\n")
    mount("--bind", "boot_id", "/proc/sys/kernel/random/boot_id")
    mount("-t", "sysfs", "sysfs", "/sys")  # This also hides the real machine's cgroups.
    mount("-t", "tmpfs", "tmpfs", "/dev/shm")
    mount("-t", "overlay", "-o", "lowerdir=/etc,upperdir=etc,workdir=etc-work", "overlay", "/etc")
    mount("--bind", shared, "/mnt")
    mount("-t", "tmpfs", "tmpfs", "/run")  # The real machine's systemd is not this host's.
    mount("--rbind", "root", "/root")
    mount("--rbind", "home", "/home")
    mount("--rbind", "tmp", "/tmp")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    print("booted", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
