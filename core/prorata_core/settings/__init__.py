"""`prorata.yaml`."""

from prorata_core.settings.cluster import PrincipalSettings, RoleSettings, Settings, TlsSettings
from prorata_core.settings.file import load_settings, parse_settings

__all__ = [
    "PrincipalSettings",
    "RoleSettings",
    "Settings",
    "TlsSettings",
    "load_settings",
    "parse_settings",
]
