"""Who may call over HTTP, and how a refusal is told."""

import base64
import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from prorata_core import errors
from prorata_core.errors import Denied, ProrataError, Unauthenticated, quoted

_STATUS_CODES: dict[type[ProrataError], int] = {
    errors.Invalid: 400,
    errors.OverLimit: 400,
    errors.Unauthenticated: 401,
    errors.Denied: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.Unsupported: 501,
    errors.Unavailable: 503,
    errors.StorageError: 503,
    ProrataError: 500,
}


@web.middleware
async def refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Turns a `ProrataError` into its status code and one line of text. List it first."""
    try:
        return await handler(request)
    except web.HTTPRequestEntityTooLarge:
        limit = f"{request.client_max_size / 2**20:g} MiB"
        return _refusal(errors.OverLimit(f"the body is over the limit of {limit}; send less"))
    except ProrataError as error:
        return _refusal(error)


def _refusal(error: ProrataError) -> web.Response:
    status = next(code for cls, code in _STATUS_CODES.items() if isinstance(error, cls))
    headers = {"X-Content-Type-Options": "nosniff"}
    if isinstance(error, Unauthenticated):
        headers["WWW-Authenticate"] = 'Basic realm="prorata"'
    body = f"{error}\n".encode(errors="replace")
    return web.Response(
        status=status, body=body, content_type="text/plain", charset="utf-8", headers=headers
    )


def browser_guard(names: Collection[str] | None = ()) -> Middleware:
    """Refuses what a page of another site makes a browser send.

    Such a page gives itself away by its Origin or, if it has pointed its own name at this machine,
    by the Host. So the Host must be an IP address, localhost or one of `names`. None allows any,
    which is safe where every route needs a credential.
    """
    allowed = None if names is None else {"localhost", *(name.lower() for name in names)}

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "").lower()
        if host and allowed is not None and not _is_ours(host, allowed):
            raise Denied(f"{quoted(host)} is not a name of this server; use its IP address")
        origin = request.headers.get("Origin")
        foreign = origin is not None and origin.lower().partition("://")[2] != host
        # A script or an image is fetched with no Origin. Following a link is harmless.
        embedded = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        followed = request.method == "GET" and request.headers.get("Sec-Fetch-Dest") == "document"
        if foreign or (embedded and not followed):
            raise Denied("pages of other sites may not call this server")
        return await handler(request)

    return guard


def credentials(request: web.Request) -> tuple[str, str]:
    """The name and token of Basic authentication, or no name and a Bearer token, or neither."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return "", value.strip() if scheme.lower() == "bearer" else ""
    try:
        name, _, token = base64.b64decode(value).decode().partition(":")
    except ValueError:
        raise Unauthenticated("the Basic credentials are not base64 of name:token") from None
    return name, token.strip()


def token_refusal(token: str) -> Unauthenticated:
    """A refusal in the terms of HTTP, since the keyring's own advice is for the command line."""
    if token:
        return Unauthenticated("the token is not this cluster's; ask the operator for one")
    return Unauthenticated("no token was given; send one as the Basic password, or as Bearer")


def _is_ours(host: str, allowed: Collection[str]) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in allowed or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
