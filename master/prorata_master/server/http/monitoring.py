"""`/health` for load balancers, and `/metrics` for Prometheus."""

from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from prorata_core.access import ADMIN
from prorata_core.states import TERMINAL_TASK_STATES
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.server.http.auth import public
from prorata_master.server.http.site import Site

_COUNTERS = {
    "offers_made": "Offers sent to frameworks.",
    "offers_declined": "Offers that were declined.",
    "offers_rescinded": "Offers that were rescinded or expired.",
    "tasks_launched": "Tasks sent to agents.",
    "tasks_preempted": "Revocable tasks that were given notice.",
    "calls_refused": "Calls that the master turned down.",
    "unsettled_cycles": "Allocation cycles stopped by their cap of rounds. Each shows a bug.",
}


def routes(site: Site) -> list[web.RouteDef]:
    async def ask(kind: "Call.Type.ValueType") -> Response:
        return await site.engine.execute(ADMIN, Call(type=kind))

    @public
    async def health(_: web.Request) -> web.Response:
        if (await ask(Call.GET_HEALTH)).get_health.healthy:
            return web.Response(text="ok\n")
        return web.Response(status=503, text="unhealthy; `prorata status` says why\n")

    async def metrics(_: web.Request) -> web.Response:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(
            _Snapshot(
                {m.name: m.value for m in (await ask(Call.GET_METRICS)).get_metrics.metrics},
                (await ask(Call.GET_ROLE_TREE)).get_role_tree,
                (await ask(Call.GET_MASTER)).get_master,
            )
        )
        return web.Response(
            body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    return [web.route("*", "/health", health), web.get("/metrics", metrics)]


@dataclass(frozen=True, eq=False)
class _Snapshot(Collector):
    values: dict[str, float]
    tree: Response.GetRoleTree
    master: Response.GetMaster

    def collect(self) -> Iterator[Metric]:
        yield from self._master()
        yield from self._tasks()
        yield from self._resources()
        yield from self._roles()

    def _master(self) -> Iterator[Metric]:
        master, values = self.master, self.values
        for name, meaning, value in (
            ("epoch", "Grows with each start of a master.", master.master_info.epoch),
            ("recovering", "1 while agents are awaited.", master.recovering),
            ("store_writable", "0 while writes fail.", not master.store_failure),
            ("healthy", "1 while /health is 200.", not master.problems),
            ("offers", "Unanswered offers.", values["master/outstanding_offers"]),
        ):
            yield GaugeMetricFamily(f"prorata_{name}", meaning, value)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"prorata_{name}", meaning, values[f"prorata/{name}"])
        for ours, theirs, states in (
            ("agents", "slaves", ("connected", "disconnected", "unreachable")),
            ("frameworks", "frameworks", ("connected", "disconnected")),
        ):
            gauge = GaugeMetricFamily(f"prorata_{ours}", f"Known {ours}.", labels=["state"])
            for state in states:
                gauge.add_metric([state], values[f"master/{theirs}_{state}"])
            yield gauge

    def _tasks(self) -> Iterator[Metric]:
        live = GaugeMetricFamily("prorata_tasks", "Tasks that have not ended.", labels=["state"])
        ended = CounterMetricFamily(
            "prorata_tasks_ended", "Tasks that have ended.", labels=["state"]
        )
        for name, number in pb.TaskState.items():
            state = name.removeprefix("TASK_").lower()
            if (count := self.values.get(f"master/tasks_{state}")) is not None:
                (ended if number in TERMINAL_TASK_STATES else live).add_metric([state], count)
        yield from (live, ended)

    def _resources(self) -> Iterator[Metric]:
        tree = self.tree
        used = {name: self.values[f"master/{name}_used"] for name in tree.total.amounts}
        for name, meaning, amounts in (
            ("resources", "What the cluster has.", tree.total.amounts),
            ("resources_used", "What tasks hold.", used),
            ("headroom_required", "What guarantees still need.", tree.required_headroom.amounts),
            ("headroom_available", "What could meet them.", tree.available_headroom.amounts),
            ("guarantee_shortfall", "Guarantees beyond the cluster.", tree.shortfall.amounts),
        ):
            gauge = GaugeMetricFamily(f"prorata_{name}", meaning, labels=["resource"])
            for resource in sorted({*tree.total.amounts, *amounts}):
                gauge.add_metric([resource], amounts.get(resource, 0))
            yield gauge

    def _roles(self) -> Iterator[Metric]:
        for field, meaning in (
            ("allocated", "The subtree's tasks and offers."),
            ("guarantee", "The role's guarantee."),
            ("need", "What its guarantee still needs."),
            ("limit", "The role's limit."),
        ):
            gauge = GaugeMetricFamily(f"prorata_role_{field}", meaning, labels=["role", "resource"])
            for role in self.tree.roles:
                amounts = (role.config.limit if field == "limit" else getattr(role, field)).amounts
                for resource in sorted(amounts):
                    gauge.add_metric([role.config.role, resource], amounts[resource])
            yield gauge
        for field, meaning in (("share", "Its dominant share."), ("due", "Its share by weight.")):
            gauge = GaugeMetricFamily(f"prorata_role_{field}", meaning, labels=["role"])
            for role in self.tree.roles:
                gauge.add_metric([role.config.role], getattr(role, field))
            yield gauge
