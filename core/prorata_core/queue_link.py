"""How the master knows the job queue among its frameworks, and what each tells the other."""

import hmac
from collections.abc import Iterable

from prorata_core.access import Principal
from prorata_core.errors import StorageError, Unauthenticated
from prorata_core.wire.principals_pb2 import PrincipalInfo

FRAMEWORK_KEY = "prorata.io/jobs"
ADDRESS_LABEL = "prorata.io/jobs-address"
"""Where the master relays users' calls."""
PROBLEM_LABEL = "prorata.io/jobs-problem"
"""What is wrong with the queue's store, while something is."""
RAY_CONFIG_VARIABLE = "PRORATA_RAY_JOB_CONFIG"
"""A Ray submission's `runtime_env` and `metadata`, as JSON. Teammates see no job's variables."""

_KEY, _CALLER = "prorata-relay-key-bin", "prorata-caller-bin"


def vouch_for(caller: Principal, relay_key: str) -> tuple[tuple[str, bytes], ...]:
    """The metadata of a relayed call. Users' tokens stop at the master."""
    return (_KEY, relay_key.encode()), (_CALLER, caller.to_wire().SerializeToString())


def vouched_caller(metadata: Iterable[tuple[str, str | bytes]], relay_key: str) -> Principal:
    """The queue serves only the master, which can thus end any stream when a token is revoked."""
    said = {name: value for name, value in metadata if isinstance(value, bytes)}
    if not hmac.compare_digest(said.get(_KEY, b""), relay_key.encode()):
        raise Unauthenticated("this is the job queue's own port; call the master's")
    return Principal.from_wire(PrincipalInfo.FromString(said[_CALLER]))


class Unsaved(StorageError):
    """From the queue's `checkpoint`: it holds up nothing, so that tasks can still be killed.

    The driver drops the batch's launches, which end as lost ones do, and acknowledges a task's
    last update after the next `checkpoint` that returns.
    """
