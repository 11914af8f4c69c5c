"""Messages between the supervisor and its forks, which are all of one Python."""

import marshal
import socket
import struct
from array import array
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("I")
_ROOM_FOR_OUTPUTS = socket.CMSG_LEN(2 * array("i").itemsize)
# As plain numbers, which are quicker to pass than members of an enum.
_CLOSE_ON_EXEC, _WAIT_FOR_ALL = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_WAITALL)


def send(peer: socket.socket, message: Any, descriptors: Sequence[int] = ()) -> None:
    body = marshal.dumps(message)
    frame = _LENGTH.pack(len(body)) + body
    if descriptors:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors)
        frame = frame[peer.sendmsg([frame], [rights]) :]
    if frame:
        peer.sendall(frame)


def receive(peer: socket.socket) -> tuple[Any, list[int]]:
    """The next message, which is None if the peer has gone, and the descriptors sent with it."""
    try:
        header, rights, _, _ = peer.recvmsg(_LENGTH.size, _ROOM_FOR_OUTPUTS, _CLOSE_ON_EXEC)
    except ConnectionError:
        return None, []
    if not header:
        return None, []
    [length] = _LENGTH.unpack(header)
    descriptors = array("i", rights[0][2]).tolist() if rights else []
    return marshal.loads(peer.recv(length, _WAIT_FOR_ALL)), descriptors
