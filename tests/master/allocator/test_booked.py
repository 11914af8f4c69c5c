"""Parts of agents kept for bookings."""

from tests.master.allocator.cluster import Cluster, booking, q, quota, r, shown

BOOKING, UNBOOKED = "sales/launch", "sales/.unbooked"


def plan(cluster, booked, unbooked, active):
    """As the follower does, for a plan on a0."""
    promised = booked if active else 0
    cluster.allocator.set_roles(
        {
            BOOKING: quota(f"cpus:{promised}", burst_revocable=True),
            UNBOOKED: quota(f"cpus:{booked + unbooked - promised}"),
        }
    )
    cluster.allocator.set_booked_capacity(
        "a0", [booking(BOOKING, f"cpus:{booked}"), booking(UNBOOKED, f"cpus:{unbooked}", True)]
    )


def test_a_booking_is_usable_at_its_first_second_and_kills_no_more_than_it_needs():
    cluster = Cluster("cpus:10;mem:100", reclaim_grace_seconds=15)
    plan(cluster, 0, 10, active=False)
    cluster.relaunching.add("a")
    cluster.borrow("a", "cpus:1;mem:1", 10)
    cluster.want(BOOKING, "cpus:1;mem:5", 6)
    plan(cluster, 6, 4, active=False)
    cluster.run(15)
    assert cluster.holds(BOOKING) == 0
    plan(cluster, 6, 4, active=True)
    cluster.run()
    assert [task.resources for task in cluster.of(BOOKING)] == 6 * [r("cpus:1;mem:5")]
    cluster.run(50)
    assert len(cluster.killed) == 6


def test_firm_work_stays_out_of_booked_capacity_and_a_booking_stays_inside():
    cluster = Cluster("cpus:4", "cpus:4")
    plan(cluster, 2, 1, active=True)
    cluster.want(BOOKING, "cpus:1", 9, agent_id="a1")
    assert cluster.allocate() == []
    cluster.want("a", "cpus:1", 9)
    cluster.want(BOOKING, "cpus:1", 9)
    assert shown(cluster.allocate()) == [
        ("a", "a0", "cpus:1"),
        ("a", "a1", "cpus:4"),
        (BOOKING, "a0", "cpus:2"),
    ]


def test_only_lendable_capacity_is_lent():
    cluster = Cluster("cpus:4")
    plan(cluster, 3, 1, active=False)
    cluster.borrow("a", "cpus:1", 4)
    assert cluster.holds("a") == 1


def test_work_that_may_borrow_takes_firm_room_elsewhere_first():
    cluster = Cluster("cpus:2", "cpus:2")
    plan(cluster, 0, 2, active=False)
    cluster.want("a", "cpus:2", revocable="allowed")
    assert shown(cluster.allocate()) == [("a", "a1", "cpus:2")]


def test_a_firm_offer_that_a_new_booking_overlaps_is_rescinded():
    cluster = Cluster("cpus:4", "cpus:4")
    cluster.join("a")
    overlapping, _ = cluster.allocate()
    plan(cluster, 0, 1, active=False)
    cluster.run()
    assert [reclaim.grant for reclaim in cluster.reclaims] == [overlapping]
    assert shown(cluster.offers) == [("a", "a0", "cpus:3"), ("a", "a1", "cpus:4")]


def test_an_expired_bookings_tasks_become_borrowers_and_make_way_for_the_next():
    cluster = Cluster("cpus:4")
    plan(cluster, 4, 0, active=True)
    cluster.want(BOOKING, "cpus:1", 4)
    cluster.run()
    for task in cluster.allocator.grants("sales"):
        cluster.allocator.make_revocable(task, "sales")
    cluster.allocator.set_booked_capacity("a0", [booking("sales/next", "cpus:3")])
    cluster.run()
    assert [reclaim.grant.resources for reclaim in cluster.reclaims] == 3 * [r("cpus{REV}:1")]
    assert cluster.role("sales").consumed == q("")


def test_bookable_leaves_out_reservations_and_firm_tasks_outside_the_booked_capacity():
    cluster = Cluster("cpus:8;cpus(db):2;cpus{REV}:1;ports:[1-9]")
    plan(cluster, 2, 1, active=True)
    cluster.want("a", "cpus:3")
    cluster.want(BOOKING, "cpus:2")
    cluster.borrow("b", "cpus:2")
    cluster.join("offered")
    cluster.allocate()
    assert cluster.allocator.bookable("a0") == q("cpus:5")


def test_a_booking_that_fills_its_capacity_may_borrow_the_rest_of_the_agent():
    cluster = Cluster("cpus:4")
    plan(cluster, 2, 2, active=True)
    cluster.allocator.set_booked_capacity("a0", [booking(BOOKING, "cpus:2")])
    cluster.join(BOOKING, takes_revocable=True)
    assert shown(cluster.allocate()) == [(BOOKING, "a0", "cpus:2;cpus{REV}:2")]
