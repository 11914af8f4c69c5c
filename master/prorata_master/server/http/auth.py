"""Who is calling. Every route needs a credential unless its handler is marked `public`."""

from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from prorata_core.access import Keyring, Principal
from prorata_core.errors import Unauthenticated, quoted
from prorata_core.mesos_http import credentials, token_refusal

H = TypeVar("H", bound=Callable[..., object])

_PUBLIC = "needs_no_credential"


def public(handler: H) -> H:
    """Mark a handler whose answer tells nothing about the cluster."""
    setattr(handler, _PUBLIC, True)
    return handler


def authenticate(keyring: Keyring, request: web.Request) -> Principal:
    if keyring.open:
        return keyring.authenticate("")
    name, token = credentials(request)
    try:
        principal = keyring.authenticate(token)
    except Unauthenticated:
        raise token_refusal(token) from None
    if name not in ("", principal.name):
        raise Unauthenticated(f"the token is {principal.name}'s, not {quoted(name)}'s; change one")
    return principal


def credential_check(keyring: Keyring) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not getattr(request.match_info.handler, _PUBLIC, False):
            authenticate(keyring, request)
        return await handler(request)

    return check
