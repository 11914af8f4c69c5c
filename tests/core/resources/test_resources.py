from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prorata_core.errors import Invalid, OverLimit
from prorata_core.resources import (
    DiskSource,
    Kind,
    Quantities,
    Ranges,
    Reservation,
    Resources,
    Volume,
    format_resources,
    parse_resources,
)
from prorata_core.resources.messages import resources_from_wire, resources_to_wire

ENG, ADS = Reservation("eng"), Reservation("eng/ads")
spans = st.lists(
    st.tuples(st.integers(0, 30), st.integers(0, 5)).map(lambda s: (s[0], sum(s))), max_size=4
)


def kinds(names, reservations):
    return st.builds(
        lambda **fields: Kind(**fields),
        name=st.sampled_from(names),
        reservations=st.sampled_from(reservations),
        revocable=st.booleans(),
        provider=st.sampled_from(["", "solver"]),
    )


def resources(reservations=((), (ENG,), (ENG, ADS)), extra=()):
    logs = Kind("disk", (ENG,), volume=Volume("logs", shared=True), size=3000)
    item = st.one_of(
        st.tuples(kinds(["cpus", "mem"], reservations), st.integers(0, 5000)),
        st.tuples(kinds(["ports"], reservations), spans.map(Ranges)),
        st.tuples(kinds(["zones"], reservations), st.frozensets(st.sampled_from("abc"))),
        st.sampled_from([(logs, 3000), *extra]),
    )
    return st.lists(item, max_size=5).map(Resources.of)


def naive(subject):
    """Scalars as counts, and each member of a ranges or set resource as a thing of its own."""
    scalars = Counter({kind: a for kind, a in subject.items() if isinstance(a, int)})
    members = {(kind, m) for kind, a in subject.items() if not isinstance(a, int) for m in a}
    return scalars, members


@given(resources(), resources())
def test_the_algebra_agrees_with_counters_and_sets(a, b):
    (a_scalars, a_members), (b_scalars, b_members) = naive(a), naive(b)
    assert naive(a + b) == (a_scalars + b_scalars, a_members | b_members)
    assert naive(a - b) == (a_scalars - b_scalars, a_members - b_members)
    assert (a <= b) == (a_scalars <= b_scalars and a_members <= b_members)


@given(resources(), resources(), resources())
def test_sums_do_not_depend_on_order(a, b, c):
    assert (a + b) + c == c + (b + a) == Resources.sum([b, c, a])
    assert hash(a + b) == hash(b + a)


@given(resources(), resources())
def test_what_is_taken_and_given_back_restores_the_whole(whole, other):
    part = whole - other
    assert part <= whole
    assert (whole - part) + part == whole
    assert not whole - whole


@given(resources(), st.dictionaries(st.sampled_from(["cpus", "ports", "zones"]), st.integers(1, 3)))
def test_take_gives_exactly_the_shape_or_nothing(whole, amounts):
    shape = Quantities.parse(amounts)
    part = whole.take(shape)
    assert (part is not None) == (shape <= whole.quantities)
    assert part is None or (part <= whole and part.quantities == shape)


@given(resources())
def test_the_notation_reads_what_it_writes(subject):
    assert parse_resources(format_resources(subject)) == subject


DYNAMIC = Reservation("eng", True, "ads-team", (("purpose", "cache"),))
MOUNT = Kind(
    "disk", provider="scratch", source=DiskSource("MOUNT", "d1", "fast", "/mnt"), size=7000
)


@given(resources([(), (ENG,), (DYNAMIC,), (ENG, ADS)], extra=[(MOUNT, 7000)]), st.booleans())
def test_the_wire_carries_every_identity_in_both_formats(subject, refinement):
    assert resources_from_wire(resources_to_wire(subject, "eng", refinement=refinement)) == subject


def test_tenths_add_up_exactly():
    assert Resources.sum([parse_resources("cpus:0.1")] * 10) == parse_resources("cpus:1")


def test_copies_of_a_shared_volume_are_counted_but_charged_once():
    volume = parse_resources("disk(db)[logs]<SHARED>:300")
    assert (volume + volume).scalars == Quantities.parse("disk:300")
    assert volume + volume - volume == volume


def test_part_of_a_volume_is_not_in_the_volume():
    assert not parse_resources("disk(db)[logs]:100") <= parse_resources("disk(db)[logs]:300")


@pytest.mark.parametrize(
    "typed", [" cpus : 0.5 ; mem:4GiB; ", "mem:4 GB;cpus:.5", "cpus(*):0.25;cpus:0.25;mem:4096.0"]
)
def test_resources_as_people_type_them(typed):
    assert format_resources(parse_resources(typed)) == "cpus:0.5;mem:4096"


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("cpus", "write resources like"),
        ("cpus=4", "write resources like"),
        ("cpus:4,mem:512", "write resources like"),
        ("cpus:four", "a number such as"),
        ("cpus:-1", "a number such as"),
        ("cpus:nan", "a number such as"),
        ("cpus:1,5", "a number such as"),
        ("cpus:4GiB", "a number such as"),
        ("cpus:0.0001", "the smallest amount"),
        ("cpus:1e99", "from 0 to"),
        ("mem:4 parsecs", "a size such as"),
        ("ports:[9-1]", "lower end first"),
        ("ports:[1-2", "write ranges like"),
        ("cpus:1;cpus:[1-2]", "two types"),
        ("cpus(eng//ads):1", "empty part"),
        ("cpus(eng,sales):1", "a role below it"),
        ("disk(db)[../up]:1", "not a volume or disk id"),
        ("disk<SHARED>:1", "only a volume"),
    ],
)
def test_bad_notation_is_refused_with_the_cause(typed, complaint):
    with pytest.raises(Invalid, match=complaint):
        parse_resources(typed)


def test_too_many_items_are_refused():
    with pytest.raises(OverLimit):
        parse_resources("cpus:1;" * 1_000_000)


def test_like_lists_are_read_as_one_object_but_volumes_keep_their_own_mounts():
    plain = parse_resources("cpus:1;mem:64")
    eng, ads = (resources_from_wire(resources_to_wire(plain, role)) for role in ("eng", "ads"))
    assert eng is ads
    for path in "in", "out":
        kind = Kind("disk", (ENG,), volume=Volume("logs", container_path=path), size=3000)
        [read] = resources_from_wire(resources_to_wire(Resources({kind: 3000})))
        assert read.volume.container_path == path
