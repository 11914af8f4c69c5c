"""A list between the browser and `prorata_core.listing`. Its other half is static/list.js."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from aiohttp import web

from prorata_core.errors import Invalid
from prorata_core.listing import ROWS, Found, Listing, Query
from prorata_core.presenters import Json

T = TypeVar("T")

_CELL_LENGTH = 300
_NUMBER = re.compile("[0-9]+")


async def page_of(
    request: web.Request, listing: Listing[T], items: Sequence[T], describe: Callable[[T], Json]
) -> Json:
    """Only the items that are shown are described."""
    found = await listing.find(items, query_of(request, listing.facets))
    return found_json(found, map(describe, found.items))


def query_of(request: web.Request, facets: Iterable[str]) -> Query:
    given = request.query
    return Query(
        search=given.get("q", ""),
        filters={name: given[name] for name in facets if given.get(name)},
        sort=given.get("sort", ""),
        offset=whole_number(request, "offset", 0),
        limit=whole_number(request, "limit", ROWS),
    )


def found_json(found: Found[T], rows: Iterable[Json]) -> Json:
    return {
        "rows": list(rows),
        "offset": found.offset,
        "matches": found.matches,
        "total": found.total,
        "sort": found.sort,
        "facets": {
            name: {"counts": sorted(choices.counts.items()), "omitted": choices.omitted}
            for name, choices in found.facets.items()
        },
    }


def whole_number(request: web.Request, name: str, default: int, digits: int = 9) -> int:
    text = request.query.get(name) or str(default)
    if not (text.isascii() and text.isdigit() and len(text) <= digits):
        raise Invalid(f"{name} must be a whole number")
    return int(text)


def natural(name: str) -> str:
    """A key by which gpu-2 comes before gpu-10."""
    return _NUMBER.sub(lambda number: number[0].zfill(10), name)


def shortened(text: str) -> str:
    return text if len(text) <= _CELL_LENGTH else f"{text[:_CELL_LENGTH]}…"
