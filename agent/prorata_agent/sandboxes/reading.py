"""Reading what is in a sandbox, and never what a link in it leads to elsewhere.

As in Mesos, `stdout` and `stderr` are shown at its top, though they are kept out of its reach.
"""

import grp
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from typing import BinaryIO

from prorata_agent.sandboxes.layout import Sandbox
from prorata_core import limits
from prorata_core.disk import opened
from prorata_core.errors import Denied, Invalid, NotFound, OverLimit, ProrataError, quoted
from prorata_core.refusals import refusal_to_wire
from prorata_core.stream_log import STREAMS, Part, StreamLog
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

_LISTED_ENTRIES = 50_000


def answer(question: link.Order.FileQuestion, sandbox: Sandbox | None) -> link.Report.FileAnswer:
    reply = link.Report.FileAnswer(request=question.request)
    try:
        if sandbox is None:
            raise NotFound(f"task {quoted(question.task_id)} has no sandbox here, or no longer")
        if question.list:
            reply.entries.extend(list_directory(sandbox, question.path))
        else:
            length = question.length if question.HasField("length") else limits.FILE_READ_BYTES
            part = read_part(sandbox, question.path, question.offset, length, question.as_written)
            reply.skipped, reply.data, reply.size = part
    except ProrataError as error:
        reply.refusal.CopyFrom(refusal_to_wire(error))
    return reply


def read_part(
    sandbox: Sandbox, path: str, offset: int, length: int, as_written: bool = False
) -> Part:
    """At most `limits.FILE_READ_BYTES`."""
    length = min(length, limits.FILE_READ_BYTES)
    if path.lstrip("/") in STREAMS:
        log = StreamLog(sandbox.output, path.lstrip("/"))
        return log.read(offset, length) if as_written else log.read_as_file(offset, length)
    with _open(sandbox.files, path) as file:
        size = os.fstat(file.fileno()).st_size
        length = min(length, size - offset)
        return Part(0, os.pread(file.fileno(), length, offset) if length > 0 else b"", size)


def read_result(sandbox: str, path: str) -> bytes | None:
    try:
        with _open(sandbox, path) as file:
            result = file.read(limits.RESULT_BYTES + 1)
    except NotFound:
        return None
    if len(result) > limits.RESULT_BYTES:
        raise OverLimit(
            f"the result in {quoted(path)} is over {limits.RESULT_BYTES >> 20} MiB; "
            "write it to a volume, and return its path"
        )
    return result


def list_directory(sandbox: Sandbox, path: str) -> list[pb.FileInfo]:
    """Each path starts with `path`. A link is described, not followed."""
    if path in STREAMS:
        return [_describe_stream(sandbox, path)]
    if path.strip("/") not in ("", "."):
        return _list(sandbox.files, path)
    files = []
    with suppress(NotFound):  # They may have made way for others, before the output does.
        files = _list(sandbox.files, path)
    files += [_describe_stream(sandbox, "/" * path.startswith("/") + name) for name in STREAMS]
    return [file for _, file in sorted({file.path: file for file in files}.items())]


def _open(sandbox: str, path: str) -> BinaryIO:
    with confined(sandbox, path) as handle:
        if not stat.S_ISREG(os.stat(handle).st_mode):  # A pipe would block for ever.
            raise Invalid(f"{quoted(path)} is not a regular file")
        return open(handle, "rb")


def _list(sandbox: str, path: str) -> list[pb.FileInfo]:
    with confined(sandbox, path) as handle:
        if not os.path.isdir(handle):
            return [_describe(path, os.stat(handle))]
        with os.scandir(handle) as scan:
            entries = sorted(islice(scan, _LISTED_ENTRIES + 1), key=lambda entry: entry.name)
        if len(entries) > _LISTED_ENTRIES:
            raise OverLimit(f"{quoted(path)} has over {_LISTED_ENTRIES:,} entries; read by name")
        prefix = "" if path in ("", ".") else path.rstrip("/") + "/"
        described = []
        for entry in entries:
            with suppress(FileNotFoundError):
                described.append(_describe(prefix + entry.name, entry.stat(follow_symlinks=False)))
        return described


@contextmanager
def confined(sandbox: str, path: str) -> Iterator[str]:
    """A path to the very file that was checked, so that swapping a link in gains nothing."""
    outside = Denied(f"{quoted(path)} leads outside the sandbox")
    if ".." in path.split("/") or "\0" in path:
        raise outside
    try:
        with opened(f"{sandbox}/{path}", os.O_PATH) as descriptor:
            handle = f"/proc/self/fd/{descriptor}"
            if not f"{os.readlink(handle)}/".startswith(f"{sandbox}/"):
                raise outside
            yield handle
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"there is no {quoted(path)} in the sandbox") from None
    except OSError as error:
        raise Invalid(f"cannot read {quoted(path)}: {error.strerror}") from None


def _describe_stream(sandbox: Sandbox, path: str) -> pb.FileInfo:
    directory = (
        sandbox.output if os.path.exists(sandbox.output) else os.path.dirname(sandbox.output)
    )
    described = _describe(path, os.stat(directory))
    described.nlink, described.mode = 1, stat.S_IFREG | 0o444
    described.size = read_part(sandbox, path, 0, 0).size
    return described


def _describe(path: str, status: os.stat_result) -> pb.FileInfo:
    user, group = _owner_names(status.st_uid, status.st_gid)
    return pb.FileInfo(
        path=os.fsencode(path).decode(errors="replace"),
        nlink=status.st_nlink,
        size=status.st_size,
        mtime=pb.TimeInfo(nanoseconds=min(status.st_mtime_ns, 2**63 - 1)),
        mode=status.st_mode,
        uid=user,
        gid=group,
    )


@lru_cache(maxsize=64)
def _owner_names(uid: int, gid: int) -> tuple[str, str]:
    try:
        return pwd.getpwuid(uid).pw_name, grp.getgrgid(gid).gr_name
    except KeyError:
        return str(uid), str(gid)
