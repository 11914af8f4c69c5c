"""What `prorata up` started, written down so that `prorata down` can end exactly that."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from prorata_core.errors import StorageError
from prorata_core.home import Home, write_private
from prorata_core.ray_glue.processes import ProcessId
from prorata_core.releases import FIRST

_VERSION = 1


@dataclass(slots=True)
class EmbeddedNode:
    root: ProcessId
    """Every process of the node is below it."""
    daemons: list[ProcessId] = field(default_factory=list)
    """The processes that the node cannot live without."""
    ray_id: str = ""
    helpers: list[ProcessId] = field(default_factory=list)
    """Ray's other processes. By these and the daemons it is still found if its root is killed."""

    @property
    def alive(self) -> bool:
        return bool(self.daemons) and all(daemon.alive for daemon in self.daemons)


@dataclass(slots=True)
class ClusterRecord:
    ray_address: str = ""
    ray_directory: str = ""
    """The temporary files of an embedded Ray. Empty if the Ray is someone else's."""
    nodes: dict[str, EmbeddedNode] = field(default_factory=dict)
    """The embedded nodes by name, with the head first."""
    settings: dict[str, str] = field(default_factory=dict)
    """A digest of each setting that the cluster started with."""
    http_url: str = ""
    """The master's HTTP address. It is set once the start is complete."""

    adopted: dict[str, list[ProcessId]] = field(default_factory=dict)
    """By name, the roots of embedded nodes that Ray has left. Tasks may still run below them."""
    release: str = FIRST
    """The version of prorata that started it."""
    request: dict[str, Any] = field(default_factory=dict)
    """The settings and options themselves, for an `up` that does not give them again."""
    behind: dict[str, str] = field(default_factory=dict)
    """By node id, the other versions that were installed there. Those nodes kept their agents."""

    @property
    def embedded(self) -> bool:
        return bool(self.ray_directory)

    @staticmethod
    def load(home: Home) -> ClusterRecord | None:
        try:
            stored = json.loads(home.cluster_file.read_bytes())
            if stored.pop("version") != _VERSION:
                raise StorageError(
                    f"{home.cluster_file} is from another version of prorata; "
                    "run `prorata down` with that version"
                )
            nodes = {
                name: EmbeddedNode(
                    ProcessId(**node["root"]),
                    [ProcessId(**daemon) for daemon in node["daemons"]],
                    node["ray_id"],
                    [ProcessId(**helper) for helper in node.get("helpers", ())],
                )
                for name, node in stored.pop("nodes").items()
            }
            adopted = {
                name: [ProcessId(**root) for root in roots]
                for name, roots in stored.pop("adopted", {}).items()
            }
            return ClusterRecord(nodes=nodes, adopted=adopted, **stored)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise StorageError(
                f"{home.cluster_file} is damaged; end the cluster's processes and delete the file"
            ) from None

    def save(self, home: Home) -> None:
        write_private(home.cluster_file, json.dumps({"version": _VERSION, **asdict(self)}))
