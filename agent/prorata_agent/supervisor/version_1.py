"""Speaking to the supervisor of release 0.1.0, for as long as it has tasks."""

import os
import socket
from pathlib import Path

from prorata_agent.supervisor import messages
from prorata_core.disk import is_locked, opened

VERSION = 1

_GREETING_SECONDS = 60.0


def encode(codec: messages.Codec, message: messages.Message, supervisor_pid: int) -> bytes:
    """It is given no new task, so it needs no lease and nothing kept."""
    match message:
        case messages.Configure(environment, cpu_cap):
            # It ends, with all its tasks, when the process that is named here does.
            return codec.pack("Configure", (supervisor_pid, environment, cpu_cap))
        case messages.Spawn() if message.attach:
            # It cannot hand over a command's streams, so the command must not run.
            failing = message._replace(program="false", argv=["false"], attach="")
            return encode(codec, failing, supervisor_pid)
        case messages.Spawn(name, program, argv, directory, variables, millicpus, memory_bytes):
            fields = name, program, argv, directory, variables, millicpus, memory_bytes
            return codec.pack("Spawn", (*fields, message.beside))
        case messages.Signal() | messages.Resize() | messages.Forget() | messages.Exit():
            return codec.encode(message)
    return b""


def untie(work_dir: Path) -> None:
    """Let such a supervisor outlive its raylet, if one runs there. Its agent must have ended."""
    if not is_locked(work_dir / "supervisor.lock"):
        return
    codec = messages.Codec()
    with opened(work_dir, os.O_PATH) as directory, socket.socket(socket.AF_UNIX) as link:
        link.settimeout(_GREETING_SECONDS)
        link.connect(f"/proc/self/fd/{directory}/supervisor.sock")
        while data := link.recv(1 << 16):
            for message in codec.decode(data):
                if isinstance(message, messages.Greeting):
                    if message.version == VERSION:
                        link.sendall(encode(codec, messages.Configure({}, True, 0), message.pid))
                    # It hangs up once it has obeyed.
                    link.shutdown(socket.SHUT_WR)
