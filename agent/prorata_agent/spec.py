"""All that an agent is started with. It is kept in the work directory, for a start without Ray."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_core.endpoint import Endpoint
from prorata_core.errors import StorageError, storage_errors
from prorata_core.home import write_private
from prorata_core.settings import Settings, parse_settings

SECTIONS = {"agent", "logs", "providers"}
"""The keys of the settings that an agent reads. Others may hold secrets that are not for it."""

_FILE = "spec.json"


@dataclass(frozen=True, slots=True)
class AgentSpec:
    settings: Settings
    endpoint: Endpoint
    node: Node
    task_environment: Mapping[str, str]

    def service(self, work_dir: Path) -> AgentService:
        return AgentService(
            self.settings, self.endpoint, work_dir, self.node, self.task_environment
        )

    def save(self, work_dir: Path) -> None:
        """The settings are written as in prorata.yaml, so that any later release reads them."""
        endpoint = self.endpoint
        # A provider that names no directory works in that of the settings file.
        unnamed = (
            p.workdir for p in self.settings.providers if "workdir" not in p.model_fields_set
        )
        stored = {
            "directory": str(next(unnamed, work_dir)),
            "settings": self.settings.model_dump(mode="json", include=SECTIONS, exclude_unset=True),
            "master": endpoint.address,
            "token": endpoint.token,
            "ca": endpoint.ca and endpoint.ca.decode("latin-1"),
            "node": asdict(self.node),
            "task_environment": dict(self.task_environment),
        }
        with storage_errors("write", work_dir / _FILE):
            write_private(work_dir / _FILE, json.dumps(stored, indent=2))

    @staticmethod
    def is_saved(work_dir: Path) -> bool:
        return (work_dir / _FILE).exists()

    @staticmethod
    def load(work_dir: Path) -> AgentSpec:
        with storage_errors("read", work_dir / _FILE):
            content = (work_dir / _FILE).read_bytes()
        try:
            stored = json.loads(content)
            ca = stored["ca"] and stored["ca"].encode("latin-1")
            return AgentSpec(
                parse_settings(stored["settings"], Path(stored["directory"])),
                Endpoint(stored["master"], stored["token"], ca),
                Node(**stored["node"]),
                stored["task_environment"],
            )
        except (ValueError, LookupError, TypeError):
            raise StorageError(
                f"{work_dir / _FILE} is damaged; it is written again when Ray starts the agent"
            ) from None
