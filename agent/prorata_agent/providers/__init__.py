"""Resource providers and persistent volumes, as one agent sees them."""

from prorata_agent.providers.hub import ProviderHub

__all__ = ["ProviderHub"]
