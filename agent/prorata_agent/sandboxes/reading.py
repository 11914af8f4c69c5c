"""Reading what is in a sandbox, and never what a link in it leads to elsewhere."""

import grp
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import islice
from typing import BinaryIO

from prorata_core import limits
from prorata_core.errors import Denied, Invalid, NotFound, OverLimit, ProrataError, quoted
from prorata_core.refusals import refusal_to_wire
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

_LISTED_ENTRIES = 50_000


def answer(question: link.Order.FileQuestion, sandbox: str | None) -> link.Report.FileAnswer:
    reply = link.Report.FileAnswer(request=question.request)
    try:
        if sandbox is None:
            raise NotFound(f"task {quoted(question.task_id)} has no sandbox here, or no longer")
        if question.list:
            reply.entries.extend(list_directory(sandbox, question.path))
        else:
            length = question.length if question.HasField("length") else limits.FILE_READ_BYTES
            reply.size, reply.data = read_part(sandbox, question.path, question.offset, length)
    except ProrataError as error:
        reply.refusal.CopyFrom(refusal_to_wire(error))
    return reply


def read_part(sandbox: str, path: str, offset: int, length: int) -> tuple[int, bytes]:
    """The file's size, and at most `limits.FILE_READ_BYTES` of it."""
    with open_file(sandbox, path) as file:
        size = os.fstat(file.fileno()).st_size
        length = min(length, limits.FILE_READ_BYTES, size - offset)
        return size, os.pread(file.fileno(), length, offset) if length > 0 else b""


def read_result(sandbox: str, path: str) -> bytes | None:
    try:
        with open_file(sandbox, path) as file:
            result = file.read(limits.RESULT_BYTES + 1)
    except NotFound:
        return None
    if len(result) > limits.RESULT_BYTES:
        raise OverLimit(
            f"the result in {quoted(path)} is over {limits.RESULT_BYTES >> 20} MiB; "
            "write it to a volume, and return its path"
        )
    return result


def open_file(sandbox: str, path: str) -> BinaryIO:
    with _confined(sandbox, path) as handle:
        if not stat.S_ISREG(os.stat(handle).st_mode):  # a pipe would block for ever
            raise Invalid(f"{quoted(path)} is not a regular file")
        return open(handle, "rb")


def list_directory(sandbox: str, path: str) -> list[pb.FileInfo]:
    """Each path starts with `path`. A link is described, not followed."""
    with _confined(sandbox, path) as handle:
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
def _confined(sandbox: str, path: str) -> Iterator[str]:
    """A path to the very file that was checked, so that swapping a link in gains nothing."""
    outside = Denied(f"{quoted(path)} leads outside the sandbox")
    if ".." in path.split("/") or "\0" in path:
        raise outside
    descriptor = None
    try:
        descriptor = os.open(f"{sandbox}/{path}", os.O_PATH)
        handle = f"/proc/self/fd/{descriptor}"
        if not f"{os.readlink(handle)}/".startswith(f"{sandbox}/"):
            raise outside
        yield handle
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"there is no {quoted(path)} in the sandbox") from None
    except OSError as error:
        raise Invalid(f"cannot read {quoted(path)}: {error.strerror}") from None
    finally:
        if descriptor is not None:
            os.close(descriptor)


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
