"""The `providers` section."""

from typing import Literal

from prorata_core.settings.fields import Name, Section


class ProviderSettings(Section):
    name: Name
    type: str
    scope: Literal["local", "external"] = "local"
