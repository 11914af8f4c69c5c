"""The `agent` section: what every agent offers, and how it runs tasks."""

from prorata_core.resources import Resources
from prorata_core.settings.fields import Duration, ResourcesField, Section


class AgentSettings(Section):
    resources: ResourcesField = Resources()
    """Each name given here replaces what the agent would detect for it."""
    kill_grace: Duration = 5.0
