"""Who is at the other end of a loopback TCP connection, as the kernel knows it."""

import os
import socket
import struct
from itertools import chain
from typing import NamedTuple

from prorata_agent.supervisor import procfs

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFF_FFFF
_HEADER = struct.Struct("=IHHII")
_UID_AND_INODE = struct.Struct("=II")
_UID_OFFSET = _HEADER.size + 64


class Peer(NamedTuple):
    uid: int
    inode: int
    """Of its socket."""

    def is_beside(self, pid: int, own_uid: int) -> bool:
        """Whether it is in that process's pid namespace, and if that is ours, also our user.

        The user alone would not do, since isolated tasks share one.
        """
        namespace = procfs.pid_namespace(pid)
        if namespace == procfs.pid_namespace(os.getpid()) and self.uid != own_uid:
            return False
        return bool(namespace) and any(
            target == f"socket:[{self.inode}]"
            for candidate in chain(procfs.descendants(pid), procfs.all_pids())
            if procfs.pid_namespace(candidate) == namespace
            for target, _ in procfs.open_files(candidate)
        )


def find_peer(peer: tuple[str, int], own: tuple[str, int]) -> Peer | None:
    """None if nobody holds that end any longer. One lookup, where /proc/net/tcp lists them all."""
    query = (
        struct.pack("=BBxxI", socket.AF_INET, socket.IPPROTO_TCP, _ANY)
        + struct.pack("!HH16s16s", peer[1], own[1], *map(socket.inet_aton, (peer[0], own[0])))
        + struct.pack("=III", 0, _ANY, _ANY)
    )
    header = _HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + query)
        answer = kernel.recv(4096)
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    uid, inode = _UID_AND_INODE.unpack_from(answer, _UID_OFFSET)
    # A socket that has been closed has no inode, and reads as root's.
    return Peer(uid, inode) if inode else None
