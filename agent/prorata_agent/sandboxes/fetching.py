"""A command's URIs: files of the agent's machine, and downloads over HTTP."""

import asyncio
import os
import posixpath
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import getproxies, proxy_bypass

import aiohttp

from prorata_agent.core.uris import parse_uri
from prorata_agent.sandboxes.unpacking import extract, place
from prorata_agent.urls import as_given
from prorata_core.disk import opened
from prorata_core.errors import Invalid, OverLimit, ProrataError, Unavailable, quoted
from prorata_core.wire import common_pb2 as pb

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
_CHUNK_BYTES = 1 << 20
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


async def fetch(
    sandbox: Path, uri: pb.CommandInfo.URI, may_read: Callable[[int], bool] = lambda _: False
) -> None:
    """`may_read` judges a local file once it is open, when no link can be changed any more."""
    source = parse_uri(uri.value)
    # Without the password and the query, which may be a signature.
    shown = quoted(f"{source.netloc.rpartition('@')[2]}{source.path}", 200)
    try:
        name = uri.output_file or posixpath.basename(source.path)
        if not name:
            raise Invalid(f"{shown} names no file; set output_file")
        target = place(sandbox, name)
        if source.scheme in ("http", "https"):
            await _download(uri.value.strip(), target, shown)
        elif not await asyncio.to_thread(_copy, source.path, target, may_read):
            raise Invalid(f"cannot fetch {shown}: there is no such file on the agent for this task")
        if uri.executable:
            target.chmod(0o755)
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
        raise Invalid(f"cannot fetch {shown}: it is not a URL") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if isinstance(error, ProrataError):
            raise
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise Unavailable(f"cannot fetch {shown}: {cause}") from None
    if uri.extract and not uri.executable:
        await asyncio.to_thread(extract, sandbox, target)


def _copy(path: str, target: Path, may_read: Callable[[int], bool]) -> bool:
    with suppress(FileNotFoundError, NotADirectoryError), opened(path, os.O_PATH) as file:
        if stat.S_ISREG(os.fstat(file).st_mode) and may_read(file):
            shutil.copy(f"/proc/self/fd/{file}", target)
            return True
    return False


async def _download(url: str, target: Path, shown: str) -> None:
    room_bytes = shutil.disk_usage(target.parent).free // 2
    # An archive that is served with Content-Encoding must still arrive as the archive.
    session = aiohttp.ClientSession(timeout=_TIMEOUT, auto_decompress=False)
    async with session, await _get(session, url) as response:
        if response.status != 200:
            raise Unavailable(f"cannot fetch {shown}: the server answered {response.status}")
        with target.open("wb") as file:
            async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
                room_bytes -= await asyncio.to_thread(file.write, chunk)
                if room_bytes < 0:
                    raise OverLimit(f"cannot fetch {shown}: it would fill the agent's disk")


async def _get(session: aiohttp.ClientSession, url: str) -> aiohttp.ClientResponse:
    """Redirects are followed here, since aiohttp either encodes a Location anew or not at all."""
    headers, location = {"Accept-Encoding": "identity"}, ""
    for _ in range(_MOST_REDIRECTS):
        try:
            url = urljoin(url, location)
            target = as_given(url)
        except ValueError:
            raise aiohttp.InvalidURL(url) from None
        # aiohttp's `trust_env` would also send the passwords in the agent's ~/.netrc.
        proxy = None if proxy_bypass(target.host or "") else getproxies().get(target.scheme)
        response = await session.get(target, headers=headers, proxy=proxy, allow_redirects=False)
        if response.status not in _REDIRECTS or "Location" not in response.headers:
            break
        response.close()
        location = response.headers["Location"]
    return response
