import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prorata_core import listing
from prorata_core.errors import Invalid
from prorata_core.listing import Facet, Listing, Query
from prorata_core.roles import is_within, lineage

ROLES, OWNERS = ["a", "a/x", "a/x/y", "ab"], ["Ann", "Straße", "eve"]
PEOPLE = Listing(
    text=lambda item: f"{item[0]} {item[1]}",
    sorts={"size": lambda item: item[2]},
    default_sort="size",
    facets={"role": Facet(lambda item: item[0], lineage), "owner": Facet(lambda item: item[1])},
)
roles, owners = st.sampled_from(ROLES), st.sampled_from(OWNERS)
queries = st.builds(
    Query,
    search=st.sampled_from(["", "  ", "ann", "STRASSE a/X", ".*"]),
    filters=st.fixed_dictionaries({}, optional={"role": roles, "owner": owners}),
    sort=st.sampled_from(["", "-size"]),
    offset=st.integers(0, 25),
    limit=st.integers(1, 7),
)


@given(st.lists(st.tuples(roles, owners, st.integers(0, 3), st.integers()), max_size=40), queries)
def test_it_finds_what_a_plain_scan_does(items, query):
    def passes(item, filters):
        words = query.search.casefold().split()
        return (
            item[1] != "eve"
            and all(word in f"{item[0]} {item[1]}".casefold() for word in words)
            and is_within(item[0], filters.get("role", ""))
            and filters.get("owner", item[1]) == item[1]
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(listing, "_SLICE", 3)
        found = asyncio.run(PEOPLE.find(items, query, lambda item: item[1] != "eve"))
    matching = [item for item in items if passes(item, query.filters)]
    matching.sort(key=lambda item: item[2], reverse=bool(query.sort))
    assert (found.matches, found.total) == (len(matching), sum(i[1] != "eve" for i in items))
    assert found.items == matching[found.offset :][: query.limit]
    assert found.offset == query.offset or query.offset >= len(matching)
    assert bool(found.items) == bool(matching)
    for name, choices in ("role", ROLES), ("owner", OWNERS):
        counts = {c: sum(passes(i, query.filters | {name: c}) for i in items) for c in choices}
        assert found.facets[name].counts == +Counter(counts)


async def test_other_work_runs_meanwhile_and_rare_choices_are_counted():
    items, looked_at = [("a", f"user-{n}", n) for n in range(5000)], []
    finding = asyncio.create_task(PEOPLE.find(items, Query(), lambda i: not looked_at.append(i)))
    await asyncio.sleep(0)
    assert 0 < len(looked_at) <= 500
    counts, omitted = (await finding).facets["owner"]
    assert (len(counts), omitted) == (300, 4700)


@pytest.mark.parametrize(
    "bad",
    [
        {"limit": 0},
        {"limit": 501},
        {"sort": "--size"},
        {"filters": {"x": ""}},
        {"search": "a " * 11},
    ],
)
async def test_a_bad_query_is_refused(bad):
    with pytest.raises(Invalid):
        await PEOPLE.find([], Query(**bad))
