"""Messages in requests and responses: JSON or protobuf, one alone or a RecordIO stream."""

import asyncio
import io
import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TypeVar

from aiohttp import web
from google.protobuf.message import DecodeError, Message

from prorata_core.errors import Invalid
from prorata_core.mesos_http.mesos_json import from_json, to_json

M = TypeVar("M", bound=Message)

JSON = "application/json"
PROTOBUF = "application/x-protobuf"

_Dump = Callable[[object], str]
_SEPARATORS = ",", ":"
_DUMP_AT_ONCE = partial(json.dumps, separators=_SEPARATORS)


async def read_message(request: web.Request, cls: type[M]) -> M:
    """The body, whole and with its required fields.

    A web page cannot send either type to another origin unless the server agrees, and we never do.
    """
    if "Content-Type" not in request.headers:
        raise Invalid(f"the request has no Content-Type; send {JSON} or {PROTOBUF}")
    if request.content_type not in (JSON, PROTOBUF):
        raise web.HTTPUnsupportedMediaType(text=f"Content-Type must be {JSON} or {PROTOBUF}\n")
    body = await request.read()
    try:
        is_json = request.content_type == JSON
        message = from_json(json.loads(body), cls) if is_json else cls.FromString(body)
    except Invalid:
        raise
    except (ValueError, DecodeError, RecursionError) as error:
        raise Invalid(f"the body is not valid {request.content_type}: {error}") from None
    if not message.IsInitialized():
        missing = message.FindInitializationErrors()[:5]  # type: ignore[attr-defined]
        raise Invalid(f"the call lacks {', '.join(missing)}")
    return message


def accepted_type(request: web.Request) -> str:
    """The encoding to answer in: JSON, unless the client prefers protobuf."""
    qualities = dict(map(_media_range, (request.headers.get("Accept") or "*/*").split(",")))

    def quality(media_type: str) -> float:
        matching = (qualities[r] for r in (media_type, "application/*", "*/*") if r in qualities)
        return next(matching, 0)

    best = max((JSON, PROTOBUF), key=quality)
    if not quality(best) > 0:
        raise web.HTTPNotAcceptable(text=f"Accept must allow {JSON} or {PROTOBUF}\n")
    return best


def respond(request: web.Request, message: Message) -> web.Response:
    content_type = accepted_type(request)
    return web.Response(body=_encode(message, content_type, dump_json), content_type=content_type)


def dump_json(document: object) -> str:
    """`json.dumps` is faster, but lets no other thread run until it has written everything."""
    json.dump(document, text := io.StringIO(), separators=_SEPARATORS)
    return text.getvalue()


def record(message: Message, content_type: str, dump: _Dump = _DUMP_AT_ONCE) -> bytes:
    """One RecordIO record: its length in decimal, a newline, and the message."""
    body = _encode(message, content_type, dump)
    return b"%d\n%b" % (len(body), body)


class RecordStream:
    """A response that goes on. Make it before acting on the call, since it may be refused."""

    def __init__(self, request: web.Request, headers: Mapping[str, str] | None = None) -> None:
        self._request = request
        self._content_type = accepted_type(request)
        self.response = web.StreamResponse(headers=headers)
        self.response.content_type = self._content_type

    async def send_large(self, make_message: Callable[[], Message]) -> None:
        """It is made and encoded on another thread."""
        await self.response.prepare(self._request)
        body = await asyncio.to_thread(
            lambda: record(make_message(), self._content_type, dump_json)
        )
        await self.response.write(body)

    async def send(self, messages: Iterable[Message]) -> None:
        """Raises ConnectionError once the client has gone."""
        await self.response.prepare(self._request)
        for message in messages:
            # Some clients take each HTTP chunk to be one record.
            await self.response.write(record(message, self._content_type))


def _encode(message: Message, content_type: str, dump: _Dump) -> bytes:
    if content_type == PROTOBUF:
        return message.SerializePartialToString()
    return dump(to_json(message)).encode()


def _media_range(text: str) -> tuple[str, float]:
    name, *parameters = (part.strip().lower() for part in text.split(";"))
    quality = next((p.removeprefix("q=") for p in parameters if p.startswith("q=")), "1")
    try:
        return name, float(quality)
    except ValueError:
        return name, 0
