"""The URL of a PostgreSQL database, which shows without its password."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from prorata_core.errors import Invalid

_URL = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^:@/?\s]*)(?::(?P<password>[^@/\s]*))?@)?"
    r"(?P<place>(?:(?:\[[^\]@\s]+\]|[^:,@/?\s]*)(?::\d*)?)"
    r"(?:,(?:\[[^\]@\s]+\]|[^:,@/?\s]+)(?::\d*)?)*(?:/[^@?\s]*)?)"
    r"(?:\?(?P<query>\w+=[^&=@\s]*(?:&\w+=[^&=@\s]*)*))?"
)
_BAD_ESCAPE = re.compile(r"%(?![0-9a-fA-F]{2})|%00")
_LONGEST = 4096


@dataclass(frozen=True, slots=True, repr=False)
class StoreUrl:
    secret: str
    """All of it, for connecting. `str` and `repr` give only the user, hosts and database."""

    @staticmethod
    def parse(typed: object) -> "StoreUrl":
        """It is strict, because libpq would take a piece of a stray password for a host's name."""
        if isinstance(typed, StoreUrl):
            return typed
        text = typed.strip() if isinstance(typed, str) else ""
        if not text.startswith(("postgresql://", "postgres://")):
            raise Invalid("write postgresql://USER:PASSWORD@HOST/DATABASE, or leave it out")
        if len(text) > _LONGEST or not _URL.fullmatch(text) or _BAD_ESCAPE.search(text):
            raise Invalid(
                "it is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE; "
                "in a password, write @ as %40, / as %2F, % as %25 and a space as %20"
            )
        return StoreUrl(text)

    def scrubbed(self, text: str) -> str:
        """Another program's message, without any password that it may have quoted."""
        given = re.findall(r"password=([^&]+)", self._part("query"))
        for password in filter(None, [self._part("password"), *given]):
            for form in (password, unquote(password)):
                text = re.sub(rf"(?<!\w){re.escape(form)}(?!\w)", "***", text)
        return text

    def __repr__(self) -> str:
        user = self._part("user")
        return f"postgresql://{user}{'@' * bool(user)}{self._part('place')}"

    def _part(self, name: str) -> str:
        match = _URL.fullmatch(self.secret)
        return (match and match[name]) or ""


def without_passwords(text: str) -> str:
    """For text in which a URL may have landed by mistake."""
    return re.sub(r"(postgres[\w+]*://).*", r"\1...", text, flags=re.DOTALL)
