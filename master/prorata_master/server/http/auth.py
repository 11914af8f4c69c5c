"""Who is calling. Every route needs a credential unless its handler is marked `public`."""

from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from prorata_core.access import Principal, token_digest
from prorata_core.errors import Unauthenticated, quoted
from prorata_core.mesos_http import credentials, token_refusal
from prorata_master.server.engine import Engine

H = TypeVar("H", bound=Callable[..., object])

SIGN_IN_PREFIX = "sign-in/"
"""How the secret of a sign-in is told from a token."""

_PUBLIC = "needs_no_credential"
_DASHBOARD_API = "/dashboard/api/"


def public(handler: H) -> H:
    """Mark a handler whose answer tells nothing about the cluster."""
    setattr(handler, _PUBLIC, True)
    return handler


def authenticate(engine: Engine, request: web.Request) -> Principal:
    """A sign-in is good for the dashboard's routes alone, so it can never be made into a token."""
    digest = sign_in_digest(engine, request)
    if digest and request.path.startswith(_DASHBOARD_API):
        return engine.core.signed_in(digest)[0]
    if engine.keyring.open:
        return engine.authenticate("")
    name, token = credentials(request)
    try:
        principal = engine.authenticate(token)
    except Unauthenticated:
        raise token_refusal(token) from None
    if name not in ("", principal.name):
        raise Unauthenticated(f"the token is {principal.name}'s, not {quoted(name)}'s; change one")
    return principal


def sign_in_digest(engine: Engine, request: web.Request) -> str | None:
    secret = "" if engine.keyring.open else credentials(request)[1]
    return token_digest(secret) if secret.startswith(SIGN_IN_PREFIX) else None


def credential_check(engine: Engine) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not getattr(request.match_info.handler, _PUBLIC, False):
            authenticate(engine, request)
        return await handler(request)

    return check
