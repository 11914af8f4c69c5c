"""Connecting to a port only if it is the task's own. All tasks share the host's network."""

import asyncio
import ipaddress
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice, takewhile

import psutil

from prorata_agent.supervisor import procfs, shepherd
from prorata_core.errors import Conflict, NotFound

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address
_LISTEN = "0A"
_LOOPBACK = {4: "127.0.0.1", 6: "::1"}


async def connect(port: int, pids: list[int]) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    """`pids` are the first processes of the task, and of the commands that run beside it."""
    listeners = await asyncio.to_thread(_own_listeners, port, pids)
    address = min(listeners.values(), key=lambda each: each.version)
    host = _LOOPBACK[address.version] if address.is_unspecified else str(address)
    reader, writer = await asyncio.open_connection(host, port)
    try:
        # Another program may have taken the port between the look and the connection.
        if await asyncio.to_thread(_listeners, port) != listeners:
            raise Conflict(f"port {port} has just changed hands; try again")
    except BaseException:
        writer.close()
        raise
    return reader, writer


def _own_listeners(port: int, pids: list[int]) -> dict[str, _Address]:
    listeners = _listeners(port)
    foreign = set(listeners)
    for pid in _processes(pids):
        if foreign:
            foreign -= {name for name, _ in procfs.open_files(pid)}
    if len(foreign) == len(listeners):
        raise NotFound(f"no process of the replica listens on port {port}")
    if foreign:
        raise Conflict(
            f"the replica shares port {port} with another program, which could answer for it; "
            "use --service, and listen on $PORT"
        )
    return listeners


def _processes(pids: Iterable[int]) -> Iterator[int]:
    """Each one's parent is its shepherd, which adopts its orphans and has no other task."""
    for pid in pids:
        with suppress(psutil.Error):
            parent = psutil.Process(pid).parent()
            is_shepherd = parent and parent.name() == shepherd.NAME
            yield from procfs.descendants(parent.pid if parent and is_shepherd else pid)


def _listeners(port: int) -> dict[str, _Address]:
    """The address of each socket that listens on the port, by its name in /proc/PID/fd."""
    found = {}
    for table in "tcp", "tcp6":
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as lines:
            rows = map(str.split, islice(lines, 1, None))
            # Listeners come first, so the host's connections need not be read.
            for row in takewhile(lambda row: row[3] == _LISTEN, rows):
                host, _, number = row[1].partition(":")
                if int(number, 16) == port:
                    found[f"socket:[{row[9]}]"] = _address(host)
    return found


def _address(text: str) -> _Address:
    """The kernel writes it as 32-bit words in the machine's own order."""
    words = (int(text[start : start + 8], 16) for start in range(0, len(text), 8))
    return ipaddress.ip_address(b"".join(struct.pack("=I", word) for word in words))
