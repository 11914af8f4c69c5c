"""Searching, filtering, sorting and paging a list, for the master and the queue alike.

Each has one thread, so the work is done a slice at a time, and other work runs in between.
"""

import asyncio
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

from prorata_core.errors import Invalid, quoted
from prorata_core.wire import browse_pb2

T = TypeVar("T")

ROWS = 50
MOST_ROWS = 500
_FACET_VALUES = 300
_SEARCH_LENGTH = 500
_SEARCH_WORDS = 10
_SLICE = 500

_Values = tuple[str, ...]
"""An item's value for each facet."""


@dataclass(frozen=True, slots=True)
class Query:
    search: str = ""
    """Each of its words must be somewhere in an item's text, in any case."""
    filters: Mapping[str, str] = field(default_factory=dict)
    sort: str = ""
    """The name of an order, after a minus sign if it is to be reversed."""
    offset: int = 0
    limit: int = ROWS


@dataclass(frozen=True)
class Facet(Generic[T]):
    """Something to filter by."""

    value: Callable[[T], str]
    found_under: Callable[[str], Iterable[str]] = lambda value: (value,)
    """The choices that find a value. A role, for one, is found under each of its ancestors."""


class Choices(NamedTuple):
    counts: dict[str, int]
    """How many items each choice would find, with the search and the other filters as they are."""
    omitted: int
    """How many rarer choices there are."""


class Found(NamedTuple, Generic[T]):
    items: list[T]
    offset: int
    """It is that of the last page, if the one asked for lies past the end."""
    matches: int
    total: int
    sort: str
    facets: dict[str, Choices]


@dataclass(frozen=True, kw_only=True)
class Listing(Generic[T]):
    text: Callable[[T], str]
    sorts: Mapping[str, Callable[[T], Any]]
    """Items that tie keep the order in which they came."""
    default_sort: str
    facets: Mapping[str, Facet[T]] = field(default_factory=dict)

    async def find(
        self, items: Sequence[T], query: Query, visible: Callable[[T], bool] | None = None
    ) -> Found[T]:
        """`items` must not change meanwhile. One that is not `visible` is in no count either."""
        self._check(query)
        sort, words = query.sort or self.default_sort, query.search.casefold().split()
        key, reverse = self.sorts[sort.removeprefix("-")], sort.startswith("-")
        tally, total = _Tally(self.facets, query.filters), 0
        runs: list[list[tuple[Any, T]]] = []
        for start in range(0, len(items), _SLICE):
            some = items[start : start + _SLICE]
            some = list(filter(visible, some)) if visible else some
            total += len(some)
            if words:
                some = [item for item in some if _has_all(self.text(item).casefold(), words)]
            run = [(key(item), item) for item in tally.sift(some)]
            run.sort(key=itemgetter(0), reverse=reverse)
            runs.append(run[: query.offset + query.limit])
            await asyncio.sleep(0)
        last_page = max(0, tally.matches - 1) // query.limit * query.limit
        offset = query.offset if query.offset < tally.matches else last_page
        merged = heapq.merge(*runs, key=itemgetter(0), reverse=reverse)
        for start in range(0, offset, _SLICE):
            list(islice(merged, min(_SLICE, offset - start)))
            await asyncio.sleep(0)
        page = [item for _, item in islice(merged, query.limit)]
        return Found(page, offset, tally.matches, total, sort, tally.choices())

    def _check(self, query: Query) -> None:
        if not 1 <= query.limit <= MOST_ROWS:
            raise Invalid(f"the limit is {query.limit}; ask for 1 to {MOST_ROWS} rows at a time")
        if len(query.search) > _SEARCH_LENGTH or len(query.search.split()) > _SEARCH_WORDS:
            raise Invalid(f"search for at most {_SEARCH_WORDS} words, of {_SEARCH_LENGTH} letters")
        if query.sort and query.sort.removeprefix("-") not in self.sorts:
            raise Invalid(f"cannot sort by {quoted(query.sort)}; use {', '.join(self.sorts)}")
        if unknown := sorted(query.filters.keys() - self.facets.keys()):
            raise Invalid(f"cannot filter by {quoted(unknown[0])}; use {', '.join(self.facets)}")


class _Tally(Generic[T]):
    """Many items have the same values, so filters are applied once to each set of values."""

    def __init__(self, facets: Mapping[str, Facet[T]], filters: Mapping[str, str]) -> None:
        self._facets, self._filters = facets, filters
        self._counts = {name: Counter[str]() for name in facets}
        self.matches = 0

    def sift(self, items: Sequence[T]) -> list[T]:
        """Count the items, and return those that pass the filters."""
        columns = [map(facet.value, items) for facet in self._facets.values()]
        rows: list[_Values] = list(zip(*columns, strict=True)) if columns else [()] * len(items)
        passing = {values for values, n in Counter(rows).items() if self._count(values, n)}
        passed = [item for item, values in zip(items, rows, strict=True) if values in passing]
        self.matches += len(passed)
        return passed

    def choices(self) -> dict[str, Choices]:
        return {
            name: Choices(dict(n.most_common(_FACET_VALUES)), max(0, len(n) - _FACET_VALUES))
            for name, n in self._counts.items()
        }

    def _count(self, values: _Values, items: int) -> bool:
        under = {
            name: set(facet.found_under(value)) - {""}
            for (name, facet), value in zip(self._facets.items(), values, strict=True)
        }
        failed = {name for name, chosen in self._filters.items() if chosen not in under[name]}
        for name, choices in under.items():
            if failed <= {name}:
                for choice in choices:
                    self._counts[name][choice] += items
        return not failed


def _has_all(text: str, words: Iterable[str]) -> bool:
    return all(word in text for word in words)


def query_to_wire(query: Query) -> browse_pb2.Query:
    return browse_pb2.Query(**asdict(query))


def query_from_wire(query: browse_pb2.Query) -> Query:
    return Query(query.search, dict(query.filters), query.sort, query.offset, query.limit)


def extent_to_wire(found: Found[T]) -> browse_pb2.Extent:
    facets = {name: browse_pb2.Extent.Choices(**c._asdict()) for name, c in found.facets.items()}
    return browse_pb2.Extent(
        offset=found.offset,
        matches=found.matches,
        total=found.total,
        sort=found.sort,
        facets=facets,
    )


def found_from_wire(extent: browse_pb2.Extent, items: Iterable[T]) -> Found[T]:
    facets = {name: Choices(dict(c.counts), c.omitted) for name, c in extent.facets.items()}
    return Found(list(items), extent.offset, extent.matches, extent.total, extent.sort, facets)
