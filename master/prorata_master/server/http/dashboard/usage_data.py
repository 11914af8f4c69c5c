"""What the pages show of the ledger: use over time, and the bill."""

import asyncio
import time
from functools import partial
from operator import attrgetter

from aiohttp import web

from prorata_core.errors import Invalid
from prorata_core.listing import Listing
from prorata_core.presenters import Json
from prorata_core.presenters.usage import add_total, total_json
from prorata_core.wire.accounting_pb2 import Page, Query, Total
from prorata_master.server.http.dashboard.lists import page_of, whole_number
from prorata_master.server.http.dashboard.readings import Readings
from prorata_master.server.http.dashboard.use_history import UseHistory
from prorata_master.server.http.site import Site

_DAY = 86_400
_STEPS = {900: 10, 3_600: 30, _DAY: 900, 7 * _DAY: 7_200, 30 * _DAY: 21_600}
"""The windows that can be drawn, and the length of a step in each."""
_COLOURED = 8
_NAMED = 200
_BY = {"role": Query.ROLE, "owner": Query.OWNER}


class _Bill:
    def __init__(self, query: Query) -> None:
        self.query = query
        self.totals: dict[str, Total] = {}
        self.whole = Total()

    def add(self, page: Page) -> None:
        for part in page.totals:
            add_total(self.totals.setdefault(part.name, Total()), part)
            add_total(self.whole, part)


class UsageData:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._histories = Readings[UseHistory](site.engine)
        self._bills = Readings[_Bill](site.engine)

    async def chart(self, request: web.Request) -> Json:
        """The ledger is read in the viewer's name, so it holds no more than their bill."""
        seconds = whole_number(request, "seconds", 3_600)
        if seconds not in _STEPS:
            raise Invalid(f"seconds must be one of {', '.join(map(str, _STEPS))}")
        begin = partial(UseHistory, time.time(), seconds, _STEPS[seconds])
        reading = await self._histories.get(self._site.principal(request), seconds, begin)
        if reading.result is None:
            return {"reading": True, "read_to": reading.read_to}
        subtree, resource = request.query.get("under", ""), request.query.get("resource", "cpus")
        return await asyncio.to_thread(_chart, reading.result, subtree, resource)

    async def bill(self, request: web.Request) -> Json:
        """What `prorata usage` would print for the viewer."""
        by, role, owner = (request.query.get(name, "") for name in ("by", "role", "owner"))
        if by not in _BY:
            raise Invalid(f"by must be {' or '.join(_BY)}")
        seconds, now = whole_number(request, "seconds", 0), time.time()
        since, until = (whole_number(request, name, 0, digits=11) for name in ("since", "until"))
        query = Query(by=_BY[by], role=role, owner=owner, until=min(until or now, now))
        query.since = min(max(0.0, now - seconds) if seconds else since, now)
        name = by, role, owner, seconds, since, until
        reading = await self._bills.get(self._site.principal(request), name, partial(_Bill, query))
        if (bill := reading.result) is None:
            return {"reading": True, "read_to": reading.read_to}
        listing = _listing(request.query.get("resource", "cpus"), [*bill.whole.hours])
        page = await page_of(request, listing, [*bill.totals.values()], partial(total_json, "name"))
        return page | {"whole": total_json("name", bill.whole), "until": bill.query.until}


def _chart(history: UseHistory, subtree: str, resource: str) -> Json:
    subtree, parts = history.parts_of(subtree, resource)
    means = {role: history.mean(series) for role, series in parts.items()}
    ranked = sorted(parts, key=lambda role: (-means[role], role))
    rest = ranked[_COLOURED:]
    others = [sum(step) for step in zip(*(parts[role] for role in rest), strict=True)]
    return {
        "since": history.since,
        "until": history.until,
        "step": history.step,
        "under": subtree,
        "layers": [
            {"role": role, "mean": means[role], "levels": parts[role]}
            for role in sorted(ranked[:_COLOURED])
        ],
        "others": {
            "count": len(rest),
            "levels": others,
            "mean": sum(means[role] for role in rest),
            "largest": [{"role": role, "mean": means[role]} for role in rest[:_NAMED]],
        },
    }


def _listing(chosen: str, resources: list[str]) -> Listing[Total]:
    def hours(resource: str, total: Total) -> float:
        return total.hours.get(resource, 0.0)

    sorts = {
        f"hours.{name}": partial(hours, name)
        for name in {chosen, "cpus", "gpus", "mem", *resources}
    }
    return Listing(
        text=attrgetter("name"),
        sorts={name: attrgetter(name) for name in ("name", "attempts", "cpu_hours_used")} | sorts,
        default_sort=f"-hours.{chosen}",
    )
