"""Each reason for waiting, with its numbers."""

import pytest

from prorata_core.access import OPERATORS_ONLY_LABEL
from prorata_core.containers import IMAGES_LABEL
from prorata_core.pieces import finish
from prorata_master.allocator.model import Constraint
from tests.master.allocator.cluster import Cluster, booking, quota


@pytest.mark.parametrize(
    ("roles", "shape", "more", "code", "reason"),
    [
        ({"eng": quota(limit="cpus:2")}, "cpus:1", {}, "limit", "eng is at its limit of 2 cpus"),
        (
            {"eng": quota(limit="cpus:3")},
            "cpus:2",
            {},
            "limit",
            "eng has 1 cpus left under its limit of 3 cpus, and it needs 2 cpus",
        ),
        (
            {"eng": quota(limit="cpus:3")},
            "cpus:4",
            {},
            "limit",
            "it needs 4 cpus, and eng has a limit of 3 cpus",
        ),
        (
            {"sales": quota("gpus:4")},
            "gpus:1",
            {},
            "guarantees",
            "4 gpus are held for sales's guarantee",
        ),
        (
            {"eng": quota("cpus:2", burst_revocable=True)},
            "cpus:1",
            {},
            "burst",
            "eng has a guarantee of 2 cpus, and gets only revocable resources beyond that",
        ),
        ({}, "cpus:8", {}, "no_room", "the largest free agent has 6 of the 8 cpus needed"),
        ({}, "cpus:9", {}, "never_fits", "the largest agent has 8 of the 9 cpus needed"),
        ({}, "tpus:1", {}, "never_fits", "no agent has any tpus that it may use"),
        ({}, "cpus:2", {"gang": 6}, "no_room", "there is room for 5 of the 6 tasks of its gang"),
        (
            {},
            "cpus:2",
            {"gang": 7},
            "never_fits",
            "the agents could hold only 6 of the 7 tasks of its gang",
        ),
        ({}, "cpus:1", {"volumes": ("db",)}, "volume_missing", "there is no volume db"),
        ({}, "cpus:1", {"volumes": ("logs",)}, "volume_in_use", "volume logs is in use"),
        (
            {},
            "cpus:1",
            {"constraints": ((Constraint("zone", "exists"),),)},
            "constraints",
            "no agent meets its constraints",
        ),
        (
            {},
            "cpus:1",
            {"constraints": ((Constraint(IMAGES_LABEL, "exists"),),)},
            "constraints",
            "no agent that it may use can run container images",
        ),
        (
            {},
            "cpus:1",
            {"constraints": ((Constraint(IMAGES_LABEL, "exists"), Constraint("zone", "exists")),)},
            "constraints",
            "no agent meets its constraints",
        ),
    ],
)
def test_a_waiting_demand(roles, shape, more, code, reason):
    cluster = Cluster("cpus:8;gpus:4;disk(eng)[logs]:10", "cpus:4", roles=roles)
    cluster.want("eng/ads", "cpus:2", volumes=("logs",))
    cluster.run()
    cluster.want("eng/ads", shape, more.get("gang", 1), **more)
    assert cluster.allocate() == []
    assert cluster.why("eng/ads") == (code, reason)


def test_room_that_is_set_aside_for_bookings_is_named_as_such():
    cluster = Cluster("cpus:4;gpus:2", "cpus:2", roles={"ml/.unbooked": quota("cpus:3;gpus:2")})
    cluster.allocator.set_booked_capacity(
        "a0", [booking("ml/.unbooked", "cpus:3;gpus:2", lendable=True)]
    )
    cluster.want("a", "gpus:1")
    cluster.want("b", "cpus:3")
    assert cluster.allocate() == []
    assert cluster.why("a") == ("guarantees", "2 gpus are held for ml's guarantee")
    assert cluster.why("b") == ("booked", "the room that it needs is set aside for bookings in ml")


def test_a_booked_task_is_told_that_it_cannot_leave_its_booking():
    cluster = Cluster("cpus:4", "cpus:4;gpus:2", roles={"ml/x": quota("cpus:2")})
    cluster.allocator.set_booked_capacity("a0", [booking("ml/x", "cpus:2")])
    cluster.want("ml/x", "cpus:1;gpus:1")
    assert cluster.allocate() == []
    reason = "it fits none of the agents that have room booked for ml/x"
    assert cluster.why("ml/x") == ("booked", reason)


def test_agents_that_lack_different_resources():
    cluster = Cluster("cpus:4;gpus:2", "cpus:4;gpus:2")
    cluster.want("other", "gpus:1", agent_id="a0")
    cluster.want("other", "cpus:4", agent_id="a1")
    cluster.run()
    cluster.want("a", "cpus:1;gpus:2")
    assert cluster.allocate() == []
    reason = "the nearest agent has 1 of the 2 gpus needed, and others lack cpus"
    assert cluster.why("a") == ("no_room", reason)


def test_a_claimant_is_told_how_long():
    cluster = Cluster("cpus:2", roles={"b": quota("cpus:2")})
    cluster.borrow("a", "cpus:1", 2)
    cluster.want("b", "cpus:2")
    cluster.run(18)
    assert cluster.why("b") == ("reclaiming", "2 borrowed tasks are being reclaimed, 12 s left")


@pytest.mark.parametrize("declares", [True, False])
def test_what_the_framework_itself_has_done(declares):
    cluster = Cluster()
    cluster.want("a", "cpus:1") if declares else cluster.join("a")
    assert cluster.why("a")[0] == "no_agents"
    cluster.add_agent("cpus:1")
    (offer,) = cluster.allocate()
    assert cluster.why("a")[0] == "offered"
    cluster.decline(offer, 9)
    cluster.run(2)
    assert cluster.why("a") == ("filtered", "it declined what is free; 7 s until a filter ends")
    cluster.allocator.suppress("a", ["a"])
    assert cluster.why("a")[0] == "suppressed"


def test_room_that_is_held_names_its_holder():
    cluster = Cluster("cpus:4")
    cluster.want("small", "cpus:1", 2)
    cluster.run()
    cluster.want("large", "cpus:4")
    cluster.want("small", "cpus:1")
    cluster.run()
    assert cluster.why("small") == (
        "fair_order",
        "others are ahead of it in fair order: what is free is kept for large",
    )


def test_a_provider_that_has_run_out_is_named():
    cluster = Cluster("cpus:4")
    cluster.add_external("solver", "seats@solver:1", "a0")
    cluster.want("a", "cpus:1;seats:1", 2)
    cluster.run()
    assert cluster.why("a") == ("no_room", "provider:solver has 0 of the 1 seats needed")


def test_a_role_is_explained_by_its_subtree():
    cluster = Cluster()
    for role in ("eng", "eng/ads", "engine"):
        cluster.want(role, "cpus:1")
    assert [e.role for e in finish(cluster.allocator.explain(0, role="eng"))] == ["eng", "eng/ads"]


@pytest.mark.parametrize("kind", ["its own framework", "whole agents", "the job queue"])
def test_an_agent_that_cannot_isolate_is_offered_only_for_operators(kind):
    cluster = Cluster("cpus:1")
    cluster.add_agent("cpus:1", **{OPERATORS_ONLY_LABEL: "true"})
    cluster.allocator.set_principal("ann", ["eng"], operator=False)
    cluster.allocator.set_principal_of("eng", "admin" if kind == "the job queue" else "ann")
    if kind == "whole agents":
        cluster.join("eng")
    else:
        cluster.want("eng", "cpus:1", 2, owner="ann" * (kind == "the job queue"))
    assert [offer.pool_id for offer in cluster.allocate()] == ["a0"]
    assert cluster.allocate() == []
    cluster.allocator.set_principal("ann", ["eng"], operator=True)
    assert [offer.pool_id for offer in cluster.allocate()] == ["a1"]


def test_a_demand_that_only_such_an_agent_could_run_is_told_so():
    cluster = Cluster()
    cluster.add_agent("cpus:1", **{OPERATORS_ONLY_LABEL: "true"})
    cluster.allocator.set_principal("ann", ["eng"], operator=False)
    cluster.want("eng", "cpus:1", owner="ann")
    assert (cluster.allocate(), cluster.why("eng")[0]) == ([], "no_isolation")
