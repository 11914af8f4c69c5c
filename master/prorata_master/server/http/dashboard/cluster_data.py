"""What the pages show of the cluster, cut to a size that a browser can draw every two seconds."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from aiohttp import web

from prorata_core.access import ADMIN
from prorata_core.errors import Invalid
from prorata_core.presenters import Json, select
from prorata_core.presenters.cluster import (
    role_json,
)
from prorata_core.resources import Quantities
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.wire import bookings_pb2
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.server.http.dashboard.usage import SAMPLE_SECONDS, UsageHistory
from prorata_master.server.http.site import Site

_ROWS = 200
_BOOKINGS = 40
_BARS_PER_BOOKING = 60

_SYSTEM_LABELS = ("ray.io/", "prorata.io/")

T = TypeVar("T")


class ClusterData:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._usage = UsageHistory()
        site.engine.every(SAMPLE_SECONDS, self._sample)

    async def overview(self, request: web.Request) -> Json:
        now = time.time()
        tree = (await self._ask(request, Call.GET_ROLE_TREE)).get_role_tree
        master = (await self._ask(request, Call.GET_MASTER)).get_master
        metrics = (await self._ask(request, Call.GET_METRICS)).get_metrics.metrics
        listing = Call(type=Call.BOOKINGS, bookings=bookings_pb2.Call(type=bookings_pb2.Call.LIST))
        plan = (await self._site.engine.execute(self._site.principal(request), listing)).bookings
        values = {metric.name.removeprefix("master/"): metric.value for metric in metrics}
        resource = request.query.get("resource", "cpus")
        return {
            "now": now,
            "principal": self._site.principal(request).name,
            "version": master.master_info.version,
            "recovering": master.recovering,
            "problems": list(master.problems),
            "agents": values["slaves_connected"],
            "agents_away": values["slaves_disconnected"] + values["slaves_unreachable"],
            "frameworks": values["frameworks_connected"],
            "tasks": sum(
                values[f"tasks_{s}"] for s in ("staging", "starting", "running", "killing")
            ),
            "total": dict(tree.total.amounts),
            "used": {name: values[f"{name}_used"] for name in tree.total.amounts},
            "required_headroom": dict(tree.required_headroom.amounts),
            "shortfall": dict(tree.shortfall.amounts),
            "roles": _page([r for r in tree.roles if _matches(request, r.config.role)], _role),
            "usage": self._usage.series(resource, now - _whole(request, "seconds", 900)),
            "plans": [_plan(each) for each in plan.plans],
            "bookings": [_booking(booking) for booking in plan.bookings[:_BOOKINGS]],
            "more_bookings": len(plan.bookings[_BOOKINGS:]) + plan.omitted,
        }

    async def _ask(self, request: web.Request, kind: "Call.Type.ValueType") -> Response:
        return await self._site.engine.execute(self._site.principal(request), Call(type=kind))

    async def _sample(self) -> None:
        response = await self._site.engine.execute(ADMIN, Call(type=Call.GET_ROLE_TREE))
        self._usage.record(time.time(), response.get_role_tree)


def _whole(request: web.Request, name: str, default: int) -> int:
    text = request.query.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise Invalid(f"{name} must be a whole number")
    return int(text)


def _matches(request: web.Request, *texts: str) -> bool:
    wanted = request.query.get("filter", "").casefold()
    return not wanted or any(wanted in text.casefold() for text in texts)


def _page(items: Sequence[T], describe: Callable[[T], Json]) -> Json:
    return {"count": len(items), "rows": [describe(item) for item in items[:_ROWS]]}


def _plan(plan: bookings_pb2.Plan) -> Json:
    return {"role": plan.role, "capacity": dict(plan.capacity.amounts)}


def _booking(booking: bookings_pb2.Booking) -> Json:
    stages = booking.definition.stages
    bars: dict[tuple[int, int], Quantities] = {}
    for slot in booking.slots:
        span, shape = (slot.start, slot.end), quantities_from_wire(stages[slot.stage].shape)
        bars[span] = bars.get(span, Quantities()) + shape * slot.count
    return {
        "name": booking.definition.name,
        "role": booking.definition.role,
        "owner": booking.owner,
        "state": booking.State.Name(booking.state).lower(),
        "notice": booking.notice.message,
        "bars": [
            {"start": start, "end": end, "amounts": amounts.to_floats()}
            for (start, end), amounts in list(bars.items())[:_BARS_PER_BOOKING]
        ],
    }


def _role(entry: Response.GetRoleTree.Role) -> Json:
    keys = ("role", "weight", "bookable", "allocated", "limit", "share", "due")
    row = select(role_json(entry), *keys, guarantee="effective_guarantee")
    return row | {"borrows": entry.bursts}
