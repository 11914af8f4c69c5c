"""Small checks of a caller's input that several calls share."""

from google.protobuf.message import EncodeError, Message

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.roles import check_role
from prorata_core.wire import common_pb2 as pb
from prorata_master.allocator.model import UNBOOKED
from prorata_master.protocol.state.utf8 import check_utf8


def check_well_formed(message: Message) -> None:
    """Parsing lets through both bad text and a missing required field."""
    try:
        check_utf8(message)
    except EncodeError:
        missing = ", ".join(message.FindInitializationErrors()[:5])  # type: ignore[attr-defined]
        raise Invalid(f"required fields are missing: {missing}") from None


def check_present(message: Message, field: str) -> None:
    if not message.HasField(field):
        raise Invalid(f"this type needs the field {field}")


def checked_id(text: str, what: str) -> str:
    """Mesos's rule for the ids that frameworks choose."""
    if len(text) > limits.NAME_LENGTH:
        raise OverLimit(f"the {what} id is too long; use at most {limits.NAME_LENGTH} characters")
    if text in ("", ".", "..") or "/" in text or "\\" in text or not text.isprintable():
        raise Invalid(f"{quoted(text)} is not a {what} id; use printable text with no slashes")
    return text


def checked_role(role: str) -> str:
    if UNBOOKED in check_role(role).split("/"):
        raise Invalid(f"{UNBOOKED} is kept for plans; choose another name for {role}")
    return role


def checked_seconds(duration: pb.DurationInfo, what: str) -> float:
    seconds = duration.nanoseconds / 1e9
    if not 0 <= seconds <= limits.DURATION_SECONDS:
        raise Invalid(f"{what} is {seconds:g} s; use a time from 0 to 100 years")
    return seconds


def check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise OverLimit(f"too many {what}: {count:,}, and the limit is {most:,}")
