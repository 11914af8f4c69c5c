"""Typed refusals. Each message is one line that names the cause and, where there is one, the fix.

A refusal means that nothing changed. Every transport maps these classes to its own status codes
and back, so a client catches the class that the master raised.
"""

from collections.abc import Iterator
from contextlib import contextmanager


class ProrataError(Exception):
    """Something that the user, not the programmer, has to put right."""


class Invalid(ProrataError, ValueError):
    """The input is malformed, whatever the state of the cluster."""


class NotFound(ProrataError):
    """The input names something that does not exist."""


class Conflict(ProrataError):
    """The input is well formed, but the state of the cluster rules it out."""


class Unauthenticated(ProrataError):
    """The credential is missing or wrong."""


class Denied(ProrataError):
    """The caller is known, and may not do this."""


class OverLimit(ProrataError):
    """The input passes one of the limits in `prorata_core.limits`."""


class Unsupported(ProrataError):
    """Mesos has this feature and prorata does not."""


class Unavailable(ProrataError):
    """The other side cannot be reached now. Trying again may work."""


class TlsMismatch(Unavailable):
    """The other side is there, but TLS fails until a setting or a certificate is changed."""


class StorageError(ProrataError):
    """Stored state cannot be read or written."""


@contextmanager
def storage_errors(verb: str, path: object) -> Iterator[None]:
    """Turn an `OSError` into the refusal "cannot VERB PATH", with its cause."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {verb} {path}: {error.strerror}") from None


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Begin each refusal with what it is about, unless `subject` is empty."""
    try:
        yield
    except ProrataError as error:
        if not subject:
            raise
        raise type(error)(f"{subject}: {error}") from None


def quoted(text: str, longest: int = 60) -> str:
    """Users' text as it appears in a message: on one line, and short."""
    return repr(text if len(text) <= longest else text[:longest] + "...")
