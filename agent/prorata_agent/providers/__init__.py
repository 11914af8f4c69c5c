"""Resource providers and persistent volumes, as one agent sees them."""

from prorata_agent.providers.file_threads import FileThreads
from prorata_agent.providers.hub import ProviderHub
from prorata_agent.providers.roster import Publication

__all__ = ["FileThreads", "ProviderHub", "Publication"]
