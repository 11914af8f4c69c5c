"""All that one master is started with. It is kept beside its nanny, for a start without Ray."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from prorata_cluster.request import tls_digest
from prorata_core import __version__
from prorata_core.access import ADMIN, AGENT, Principal
from prorata_core.endpoint import Endpoint, join_address
from prorata_core.home import Home
from prorata_core.settings import Settings, parse_settings


@dataclass(frozen=True, slots=True, repr=False)
class MasterSpec:
    host: str
    home: Home
    settings: Settings
    tokens: Mapping[str, Principal] | None
    ca: bytes | None

    @property
    def endpoint(self) -> Endpoint:
        """The admin's, of this master alone."""
        token = next((t for t, whose in (self.tokens or {}).items() if whose == ADMIN), "")
        return Endpoint(join_address(self.host, self.settings.grpc_port), token, self.ca)

    def revision(self) -> str:
        """Stands for the settings, and for the version and certificate that this machine has.

        Roles and principals are left out, since a master takes those from the store.
        """
        settings = self.settings
        assert settings.store
        parts = [
            __version__,
            tls_digest(settings.tls),
            settings.store.secret,
            settings.model_dump(mode="json", exclude={"roles", "principals"}),
            sorted(
                token for token, whose in (self.tokens or {}).items() if whose in (ADMIN, AGENT)
            ),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def to_json(self) -> str:
        """The settings are written as in prorata.yaml, so that any later release reads them."""
        assert self.settings.store
        settings = self.settings.model_dump(mode="json", exclude={"roles"}, exclude_unset=True)
        stored: dict[str, object] = {
            "host": self.host,
            "home": str(self.home.path),
            "settings": settings | {"store": self.settings.store.secret},
            "tokens": {token: asdict(who) for token, who in (self.tokens or {}).items()} or None,
            "ca": self.ca and self.ca.decode("latin-1"),
        }
        return json.dumps(stored, sort_keys=True)

    @staticmethod
    def from_json(text: str) -> MasterSpec:
        stored = json.loads(text)
        tokens = stored["tokens"] and {
            token: Principal(**who | {"roles": tuple(who["roles"])})
            for token, who in stored["tokens"].items()
        }
        return MasterSpec(
            stored["host"],
            Home(Path(stored["home"])),
            parse_settings(stored["settings"]),
            tokens,
            stored["ca"] and stored["ca"].encode("latin-1"),
        )
