import pytest

from prorata_core.errors import OverLimit
from prorata_core.parts import Parts, SharedItems, part_of

LIMIT = 200_000


def take_all(parts, owner):
    part = part_of(LIMIT, owner, parts.total)
    parts.check(owner, part, LIMIT)
    parts.add(owner, part)
    with pytest.raises(OverLimit):
        parts.check(owner, 1, LIMIT)
    return part


def test_a_principal_leaves_as_much_as_it_takes_and_is_told_its_part():
    parts = Parts("replicas", "kill some")
    assert [take_all(parts, name) for name in ("ann", "bob")] == [100_000, 50_000]
    with pytest.raises(OverLimit) as refusal:
        parts.check("bob", 7, LIMIT)
    assert str(refusal.value) == (
        "too many replicas: bob would have 50,007, and its part of the 200,000 that all share "
        "is 50,000; kill some"
    )


def test_the_admin_may_have_the_whole_limit_and_even_then_shuts_nobody_out():
    parts = Parts("replicas", "")
    assert [take_all(parts, name) for name in ("admin", "ann")] == [LIMIT, 200]


def test_a_thousand_who_take_all_they_can_each_get_something_and_the_total_is_bounded():
    parts = Parts("replicas", "")
    assert min(take_all(parts, f"p{n}") for n in range(1_000)) == 200
    for n in range(1_000, 3_000):
        take_all(parts, f"p{n}")
    assert parts.total == 2 * LIMIT


def test_a_shared_item_counts_once_against_one_who_still_uses_it():
    items = SharedItems(Parts("bytes", ""))
    for owner in ("ann", "bob", "ann"):
        items.use("zip", owner, 5)
    held = []
    for owner in ("ann", "ann", "bob"):
        items.release("zip", owner)
        held.append(dict(items.parts.held))
    assert held == [{"ann": 5}, {"bob": 5}, {}]
    assert "zip" not in items
