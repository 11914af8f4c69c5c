"""Links that sign in. They carry a short-lived code, so that no token lands in a history."""

import secrets
import time

from prorata_core.errors import Denied

_LIFETIME_SECONDS = 600
_CODES_PER_PRINCIPAL = 20


class SignInCodes:
    def __init__(self) -> None:
        self._issued: dict[str, dict[str, tuple[str, float]]] = {}

    def issue(self, principal: str, token: str) -> str:
        own = self._issued.setdefault(principal, {})
        if len(own) >= _CODES_PER_PRINCIPAL:
            del own[next(iter(own))]
        code = secrets.token_urlsafe(18)
        own[code] = token, time.monotonic() + _LIFETIME_SECONDS
        return code

    def redeem(self, code: str) -> str:
        for own in self._issued.values():
            token, expiry = own.get(code, ("", 0.0))
            if time.monotonic() < expiry:
                return token
        raise Denied("this link has expired; run `prorata dashboard` for a new one")
