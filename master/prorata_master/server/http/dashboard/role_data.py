"""The role tree, folded. A search, a filter or another order makes it a flat list."""

from collections import Counter
from collections.abc import Collection, Sequence
from operator import attrgetter

from aiohttp import web

from prorata_core.listing import Facet, Listing
from prorata_core.presenters import Json, select
from prorata_core.presenters.cluster import role_json
from prorata_core.roles import lineage, parent
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.server.http.dashboard.lists import found_json, query_of
from prorata_master.server.http.site import Site

Role = Response.GetRoleTree.Role

_ALL = "*"
"""This role has no children, so as an unfolded one it can stand for all."""


async def roles(site: Site, request: web.Request) -> Json:
    tree = (await site.ask(request, Call.GET_ROLE_TREE)).get_role_tree
    listing = _listing(request.query.get("resource", "cpus"))
    query = query_of(request, listing.facets)
    found = await listing.find(tree.roles, query)
    if query.search or query.filters or found.sort != listing.default_sort:
        return found_json(found, map(_row, found.items)) | {"resources": dict(tree.total.amounts)}

    below = Counter(above for role in tree.roles for above in lineage(parent(role.config.role)))
    unfolded = _unfolded(request.query.get("open", ""), tree.roles, below, query.limit)
    shown = await listing.find(
        tree.roles,
        query,
        lambda role: unfolded.issuperset(lineage(parent(role.config.role))),
    )
    rows = (_row(role) | {"below": below[role.config.role]} for role in shown.items)
    return found_json(shown._replace(facets=found.facets), rows) | {
        "resources": dict(tree.total.amounts),
        "unfolded": sorted(unfolded),
        "folded": found.total - shown.total,
    }


def _unfolded(asked: str, roles: Sequence[Role], parents: Collection[str], room: int) -> set[str]:
    """A tree that fits on one page starts unfolded."""
    if asked == _ALL or (not asked and len(roles) <= room):
        return set(parents)
    return set(asked.split(",")).intersection(parents)


def _listing(resource: str) -> Listing[Role]:
    return Listing(
        text=attrgetter("config.role"),
        sorts={
            "role": lambda role: role.config.role.split("/"),
            "weight": attrgetter("config.weight"),
            "holds": lambda role: role.allocated.amounts.get(resource, 0),
            "guarantee": lambda role: role.guarantee.amounts.get(resource, -1),
            "limit": lambda role: role.config.limit.amounts.get(resource, -1),
            "share": attrgetter("share"),
            "due": attrgetter("due"),
        },
        default_sort="role",
        facets={"kind": Facet(_kinds, lambda kinds: kinds.split(","))},
    )


def _kinds(role: Role) -> str:
    kinds = {
        "in use": any(role.allocated.amounts.values()),
        "guaranteed": any(role.guarantee.amounts.values()),
        "limited": bool(role.config.limit.amounts),
        "bookable": role.config.bookable,
    }
    return ",".join(kind for kind, holds in kinds.items() if holds)


def _row(role: Role) -> Json:
    keys = ("role", "weight", "bookable", "allocated", "limit", "share", "due")
    return select(role_json(role), *keys, guarantee="effective_guarantee")
