"""Signing in and out. The browser is given a secret that expires, and never keeps a token."""

import secrets
from functools import partial

from aiohttp import web

from prorata_core.access import token_digest
from prorata_core.errors import Denied, Unauthenticated
from prorata_core.presenters import Json
from prorata_master.protocol.state.events import SignInAsked, SignInGivenUp
from prorata_master.server.http.auth import SIGN_IN_PREFIX, sign_in_digest
from prorata_master.server.http.site import Site


class SignIns:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._engine = site.engine

    async def new_link(self, request: web.Request) -> Json:
        code = _new_secret()
        await self._begin(request, code, is_link=True)
        return {"code": code}

    async def with_token(self, request: web.Request) -> Json:
        secret = SIGN_IN_PREFIX + _new_secret()
        await self._begin(request, secret, is_link=False)
        return {"secret": secret}

    async def with_code(self, request: web.Request) -> Json:
        """The code is a link's, or a sign-in that a page has carried over from the last leader."""
        code, secret = request.headers.get("X-Sign-In-Code", ""), SIGN_IN_PREFIX + _new_secret()
        trade = partial(SignInGivenUp, digest=token_digest(code), successor=token_digest(secret))
        try:
            await self._engine.request(trade)
        except Unauthenticated as refusal:
            raise Denied(str(refusal)) from None
        return {"secret": secret}

    async def sign_out(self, request: web.Request) -> Json:
        if digest := sign_in_digest(self._engine, request):
            await self._engine.request(partial(SignInGivenUp, digest=digest))
        return {}

    def viewer(self, request: web.Request) -> Json:
        principal, digest = self._site.principal(request), sign_in_digest(self._engine, request)
        return {
            "name": principal.name,
            "roles": principal.roles,
            "operator": principal.operator,
            "lead": principal.lead,
            "expires_at": digest and self._engine.core.signed_in(digest)[1].expires_at,
        }

    async def _begin(self, request: web.Request, secret: str, *, is_link: bool) -> None:
        if sign_in_digest(self._engine, request):
            raise Denied("a sign-in cannot make another; run `prorata dashboard`")
        caller, digest = self._site.principal(request), token_digest(secret)
        await self._engine.request(lambda number: SignInAsked(number, caller, digest, is_link))


def _new_secret() -> str:
    return secrets.token_urlsafe(24)
