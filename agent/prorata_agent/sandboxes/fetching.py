"""A command's URIs: files of the agent's machine, and downloads over HTTP."""

import asyncio
import posixpath
import shutil
from pathlib import Path

import aiohttp

from prorata_agent.core.uris import parse_uri
from prorata_agent.sandboxes.unpacking import extract, place
from prorata_core.errors import Invalid, OverLimit, Unavailable, quoted
from prorata_core.wire import common_pb2 as pb

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
_CHUNK_BYTES = 1 << 20


async def fetch(sandbox: Path, uri: pb.CommandInfo.URI) -> None:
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
        elif Path(source.path).is_file():
            await asyncio.to_thread(shutil.copy, source.path, target)
        else:
            raise Invalid(f"cannot fetch {shown}: there is no such file on the agent")
        if uri.executable:
            target.chmod(0o755)
    except aiohttp.InvalidURL:
        raise Invalid(f"cannot fetch {shown}: it is not a URL") from None
    except (aiohttp.ClientError, OSError) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise Unavailable(f"cannot fetch {shown}: {cause}") from None
    if uri.extract and not uri.executable:
        await asyncio.to_thread(extract, sandbox, target)


async def _download(url: str, target: Path, shown: str) -> None:
    room_bytes = shutil.disk_usage(target.parent).free // 2
    # An archive that is served with Content-Encoding must still arrive as the archive.
    session = aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True, auto_decompress=False)
    async with session, session.get(url, headers={"Accept-Encoding": "identity"}) as response:
        if response.status != 200:
            raise Unavailable(f"cannot fetch {shown}: the server answered {response.status}")
        with target.open("wb") as file:
            async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
                room_bytes -= await asyncio.to_thread(file.write, chunk)
                if room_bytes < 0:
                    raise OverLimit(f"cannot fetch {shown}: it would fill the agent's disk")
