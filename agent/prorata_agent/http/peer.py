"""Which user is at the other end of a loopback TCP connection, as the kernel knows it."""

import socket
import struct

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFF_FFFF
_HEADER = struct.Struct("=IHHII")
_UID_AND_INODE = struct.Struct("=II")
_UID_OFFSET = _HEADER.size + 64


def peer_uid(peer: tuple[str, int], own: tuple[str, int]) -> int | None:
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
    return int(uid) if inode else None
