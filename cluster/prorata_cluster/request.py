"""What `up` is asked for, and how that differs from what the running cluster was started with."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from prorata_core.errors import Invalid
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.resources import Resources, format_resources
from prorata_core.settings import Settings, TlsSettings, parse_settings
from prorata_core.store_url import StoreUrl

# Release 0.1.0 recorded only digests. This is the digest of those of its defaults.
_DEFAULTS_OF_FIRST_RELEASE = "ff34086f7a95cb833ba4bb1a4e91bb97d5d9991b09d8ca359ae51eca48544f38"


@dataclass(frozen=True, slots=True)
class Request:
    """None stands for what was not said."""

    config: Path | None
    settings: Settings
    nodes: int | None = None
    resources: str | None = None
    ray_address: str | None = None
    bind: str | None = None
    earlier_config: Path | None = None
    """Where `settings` once came from, if no file is given now."""

    @property
    def source(self) -> Path | None:
        return self.config or self.earlier_config

    def continuing(self, record: ClusterRecord) -> Request:
        """With all that it leaves unsaid as the running cluster has it."""
        earlier = Request.of(record) or self._of_first_release(record)
        settings = self.settings if self.config else earlier.settings
        names_bind = self.config and ("bind" in settings.model_fields_set or settings.masters)
        bind = self.bind or (None if names_bind else earlier.bind)
        return Request(
            self.config,
            settings.bound_to(parse_settings({"bind": bind}).bind) if bind else settings,
            self.nodes or earlier.nodes,
            earlier.resources if self.resources is None else self.resources,
            self.ray_address or earlier.ray_address,
            bind,
            earlier.source,
        )

    def changes(self, record: ClusterRecord) -> list[str]:
        """The settings and options that differ. Those that another version lacks are not named."""
        now, before = self._digests(), record.settings
        return [key for key in now if now[key] != before.get(key, now[key])]

    def write_to(self, record: ClusterRecord) -> None:
        """The settings are written as in prorata.yaml, so that any later release reads them."""
        settings = self.settings
        plain = settings.model_dump(mode="json", exclude={"roles"}, exclude_unset=True)
        record.settings = self._digests()
        record.request = {
            "config": self.source and str(self.source.absolute()),
            "settings": plain | ({"store": settings.store.secret} if settings.store else {}),
            "nodes": self.nodes,
            "resources": self.resources,
            "bind": self.bind,
        }

    @staticmethod
    def of(record: ClusterRecord) -> Request | None:
        """What the cluster was started with, but for roles. Release 0.1.0 did not record it."""
        if not (stored := record.request):
            return None
        config = Path(stored["config"]) if stored["config"] else None
        return Request(
            None,
            parse_settings(stored["settings"], config.parent if config else None),
            stored["nodes"],
            stored["resources"],
            None if record.embedded else record.ray_address,
            stored["bind"],
            config,
        )

    def _of_first_release(self, record: ClusterRecord) -> Request:
        """Refuse to guess at a setting of which only the digest is known."""
        digests = record.settings
        filed = {key: value for key, value in digests.items() if key != "bind" and key[0] != "-"}
        if not self.config and _digest(filed) != _DEFAULTS_OF_FIRST_RELEASE:
            raise Invalid("the cluster was started with a settings file; name it with --config")
        if self.resources is None and digests.get("--resources") != _digest(None):
            raise Invalid("the cluster was started with --resources; give that again")
        address = None if record.embedded else record.ray_address
        return replace(self, nodes=len(record.nodes) or None, ray_address=address)

    def _digests(self) -> dict[str, str]:
        """Roles and principals are left out, since a running master takes those."""
        values = dict(_flattened(self.settings))
        values["tls"] = tls_digest(self.settings.tls)
        files = (rights.token_file for rights in self.settings.principals.values())
        # Agents hide these from tasks.
        values["principals' token files"] = sorted(filter(None, files))
        values["--nodes"], values["--resources"] = self.nodes or 1, self.resources
        return {key: _digest(value) for key, value in values.items()}


def tls_digest(tls: TlsSettings | None) -> str | None:
    """It changes with the files' contents too, as when a certificate is renewed."""
    if tls is None:
        return None
    digest = hashlib.sha256()
    for path in filter(None, (tls.cert, tls.key, tls.ca)):
        digest.update(bytes(path))
        with contextlib.suppress(OSError):
            digest.update(path.read_bytes() if path.is_file() else b"")
    return digest.hexdigest()


def _flattened(settings: Settings) -> Iterator[tuple[str, Any]]:
    for key, value in settings:
        if isinstance(value, BaseModel) and key != "tls":
            yield from ((f"{key}.{inner}", each) for inner, each in value)
        elif key not in ("roles", "principals"):
            yield key, value


def _digest(setting: object) -> str:
    def plain(value: object) -> object:
        if isinstance(value, Resources):
            return format_resources(value)
        if isinstance(value, StoreUrl):
            return value.secret
        return dict(value) if isinstance(value, BaseModel) else str(value)

    return hashlib.sha256(json.dumps(setting, default=plain, sort_keys=True).encode()).hexdigest()
