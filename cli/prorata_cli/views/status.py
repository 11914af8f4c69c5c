"""The cluster at a glance."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from prorata_cli import output
from prorata_cli.views import agents, principals, roles
from prorata_core.endpoint import join_address
from prorata_core.errors import ProrataError
from prorata_core.presenters.cluster import Agent, agent_json, agent_name, scalars
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.resources import Quantities
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.wire.common_pb2 import MasterInfo
from prorata_core.wire.master_pb2 import Response
from prorata_sdk import Operator


@dataclass(frozen=True, slots=True)
class Status:
    address: str
    master: Response.GetMaster
    agents: list[Agent]
    tree: Response.GetRoleTree
    providers: list[Response.GetProviders.Provider]
    record: ClusterRecord | None
    """If the cluster is this home's."""
    with_unix_user: list[str]
    """The principals that have one, if the caller is an operator."""

    @staticmethod
    async def read(operator: Operator, record: ClusterRecord | None) -> "Status":
        master = await operator.master()
        listing, tree, providers = await asyncio.gather(
            operator.agents(), operator.roles(), operator.providers()
        )
        address = operator.endpoint.address_of(master.master_info.hostname)
        mapped = []
        with contextlib.suppress(ProrataError):
            accounts = await operator.principals()
            mapped = [a.principal.name for a in accounts if a.principal.user and not a.removed_at]
        return Status(address, master, agents.every(listing), tree, providers, record, mapped)

    @property
    def url(self) -> str | None:
        """The leader's."""
        if self.record is None:
            return None
        scheme, info = self.record.http_url.partition(":")[0], self.master.master_info
        return f"{scheme}://{join_address(info.hostname, info.port)}"

    @property
    def total(self) -> Quantities:
        return Quantities.sum(scalars(pool.total_resources) for pool in self._pools)

    @property
    def allocated(self) -> Quantities:
        return Quantities.sum(scalars(pool.allocated_resources) for pool in self._pools)

    @property
    def _pools(self) -> list[Agent | Response.GetProviders.Provider]:
        """A local provider is counted in its agent."""
        return [
            *(agent for agent in self.agents if agent.state != "unreachable"),
            *(provider for provider in self.providers if provider.info.external),
        ]

    def show(self) -> None:
        info = self.master.master_info
        uptime = output.duration(time.time() - self.master.start_time)
        states = Counter(agent.state for agent in self.agents)
        isolations = {agent.agent_info.isolation for agent in self.agents}
        confinements = {agent.agent_info.confinement for agent in self.agents}
        total, used = self.total, self.allocated
        facts: dict[str, object] = {
            "Master": f"{self.address}, version {info.version}, pid {info.process_id}, up {uptime}",
            **({"Standbys": ", ".join(map(_describe, info.standbys))} if info.standbys else {}),
            **({"Versions": versions} if (versions := self._other_versions()) else {}),
            "Health": "unhealthy" if self.master.problems else "ok",
            "Agents": ", ".join(f"{count} {state}" for state, count in states.most_common()),
            "Tasks": sum(agent.task_count for agent in self.agents),
            "In use": ", ".join(f"{r} {agents.usage(used, total, r)}" for r in sorted(total)),
            "Task limits": ", ".join(sorted(filter(None, isolations))),
            "Isolation": "; ".join(sorted(filter(None, confinements))),
        }
        if self.record:
            kind = "embedded" if self.record.embedded else "external"
            facts |= {"HTTP": self.url, "Ray": f"{self.record.ray_address} ({kind})"}
        output.fields(facts)
        if self.master.recovering:
            output.warn("the master has restarted, and is waiting for its agents to come back")
        for problem in self.master.problems:
            output.warn(problem)
        if versions:
            output.warn(
                "some parts are of another version than the master, and an older agent is not "
                f"given work that it cannot do as asked; install {info.version} there, and run "
                "`prorata up`"
            )
        for standby in info.standbys:
            if not standby.ready:
                output.warn(
                    f"the master on {standby.hostname} is not standing by; "
                    "see logs/master.log in its home, or run `prorata up`"
                )
        agents.warn_of_unreachable(self.agents)
        agents.warn_of_quarantines(self.agents)
        roles.warn_of_problems(self.tree)
        principals.warn_of_ignored_users(self.with_unix_user, self.agents)

    def _other_versions(self) -> str:
        """Such as `0.1.0 on node-2, node-3`."""
        info, places = self.master.master_info, defaultdict(list)
        for agent in self.agents:
            places[agent.version].append(agent_name(agent))
        for standby in info.standbys:
            places[standby.version].append(f"the standby {standby.hostname}")
        others = sorted(places.keys() - {"", info.version})
        return "; ".join(f"{version} on {', '.join(places[version])}" for version in others)

    def to_json(self) -> dict[str, object]:
        info, record = self.master.master_info, self.record
        return {
            "master": {
                "pid": info.process_id,
                "address": self.address,
                "url": self.url,
                "version": info.version,
                "epoch": info.epoch,
                "started_at": self.master.start_time,
                "recovering": self.master.recovering,
                "store_failure": self.master.store_failure or None,
            },
            "standbys": [
                {"host": each.hostname, "ready": each.ready, "version": each.version or None}
                for each in info.standbys
            ],
            "problems": list(self.master.problems),
            "ray": record and {"address": record.ray_address, "embedded": record.embedded},
            "agents": [agent_json(agent) for agent in self.agents],
            "total": self.total.to_floats(),
            "allocated": self.allocated.to_floats(),
            "shortfall": quantities_from_wire(self.tree.shortfall).to_floats(),
        }


def _describe(standby: MasterInfo.Standby) -> str:
    return f"{standby.hostname} ({'ready' if standby.ready else 'absent'})"
