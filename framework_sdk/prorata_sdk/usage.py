"""The calls that read the ledger, which `Operator` and `JobClient` share."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Literal

from prorata_core.errors import Invalid, quoted
from prorata_core.presenters.usage import add_total
from prorata_core.wire.accounting_pb2 import Attempt, Page, Query, Total
from prorata_core.wire.master_pb2 import Call, Response

By = Literal["role", "owner", "job"]
_BY = {"role": Query.ROLE, "owner": Query.OWNER, "job": Query.JOB}


class UsageCalls(ABC):
    """A principal sees its own attempts, a lead those of its roles too, and an operator all."""

    @abstractmethod
    async def _ask_master(self, call: Call) -> Response: ...

    async def usage(
        self,
        by: By = "role",
        *,
        since: float | None = None,
        until: float | None = None,
        role: str | None = None,
        owner: str | None = None,
        job: str | None = None,
        step_seconds: float | None = None,
    ) -> list[Total]:
        """What was held between two times, by name. `role` takes in the roles below it.

        With `step_seconds`, each name has a total for every such period in which it held something.
        """
        if by not in _BY:
            raise Invalid(f"usage is not kept by {quoted(by)}; use role, owner or job")
        query = Query(by=_BY[by], since=since, until=until, step_seconds=step_seconds)
        totals: dict[tuple[str, float], Total] = {}
        async for page in self._usage_pages(query, Query(role=role, owner=owner, job=job)):
            for part in page.totals:
                add_total(totals.setdefault((part.name, part.start), Total()), part)
        return sorted(totals.values(), key=_order)

    async def attempts(
        self,
        *,
        since: float | None = None,
        until: float | None = None,
        role: str | None = None,
        owner: str | None = None,
        job: str | None = None,
    ) -> AsyncIterator[Attempt]:
        """Each attempt that ran between two times, in the order of their launches."""
        query = Query(by=Query.ATTEMPT, since=since, until=until)
        async for page in self._usage_pages(query, Query(role=role, owner=owner, job=job)):
            for attempt in page.attempts:
                yield attempt

    async def _usage_pages(self, query: Query, only: Query) -> AsyncIterator[Page]:
        for field, text in only.ListFields():
            if not text:  # An unset variable in a script must not put every team on one bill.
                raise Invalid(f"--{field.name} is empty; give one, or drop it")
        query.MergeFrom(only)
        while True:
            page = (await self._ask_master(Call(type=Call.GET_USAGE, get_usage=query))).get_usage
            yield page
            if not page.HasField("cursor"):
                return
            query.cursor, query.until = page.cursor, page.until


def _order(total: Total) -> tuple[float, str, float]:
    """Job 9 comes before job 10."""
    return len(total.name) if total.name.isdecimal() else math.inf, total.name, total.start
