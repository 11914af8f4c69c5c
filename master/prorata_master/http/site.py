"""What every HTTP handler works with."""

from dataclasses import dataclass

from prorata_core.access import Keyring
from prorata_master.engine import Engine
from prorata_master.jobs_relay import JobsRelay


@dataclass(frozen=True, slots=True)
class Site:
    engine: Engine
    keyring: Keyring
    jobs: JobsRelay
    host: str
    """The name by which others reach the master."""
