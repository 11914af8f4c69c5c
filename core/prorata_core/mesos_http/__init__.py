"""What the master's and the agent's HTTP APIs share, so that Mesos's clients can use both."""

from prorata_core.mesos_http.codec import (
    JSON,
    PROTOBUF,
    RecordStream,
    accepted_type,
    dump_json,
    read_message,
    respond,
)
from prorata_core.mesos_http.dialect import Dialect, is_ours
from prorata_core.mesos_http.guard import browser_guard, credentials, refusals, token_refusal
from prorata_core.mesos_http.mesos_json import from_json, mended, to_json
from prorata_core.mesos_http.routing import with_aliases

MESOS_VERSION = "1.11.0"
"""What we tell clients that we are, since they choose their calls by it."""

__all__ = [
    "JSON",
    "MESOS_VERSION",
    "PROTOBUF",
    "Dialect",
    "RecordStream",
    "accepted_type",
    "browser_guard",
    "credentials",
    "dump_json",
    "from_json",
    "is_ours",
    "mended",
    "read_message",
    "refusals",
    "respond",
    "to_json",
    "token_refusal",
    "with_aliases",
]
