"""The plan of bookings, as a viewer in Berlin reads it."""

# ruff: noqa: RUF001 (the pages have dashes)

import contextlib
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.async_api import expect

from prorata_sdk import Operator
from prorata_sdk.bookings import Bookings, define, stage
from tests.master.server.http.dashboard.scenery import add_node
from tests.mesos_client import Client

BERLIN = ZoneInfo("Europe/Berlin")
HOUR = timedelta(hours=1)
MARKUP = "<b>eval<b>"


@pytest.fixture
def master_settings():
    teams = {"ann": "ml", "bob": "ml", "vic": "ml/vision", "sam": "sales"}
    return {"principals": {name: {"roles": [role]} for name, role in teams.items()}}


@pytest.fixture
def browser_options():
    return {"timezone_id": "Europe/Berlin"}


@pytest.fixture
async def operator(master):
    """The role ml can book the 8 GPUs of two nodes."""
    with contextlib.ExitStack() as stack:
        for name in "a", "b":
            await add_node(master, stack, name, "cpus:8;gpus:4")
        async with Operator(master.endpoint) as operator:
            await operator.set_role("ml", guarantee="gpus:8", bookable=True)
            yield operator


@pytest.fixture
def book(master, operator):
    async def book(name, start, hours, gpus, owner="ann", deadline=None, **options):
        work = stage("gpus:1", hours * HOUR, count=gpus)
        async with Operator(master.endpoint_of(owner)) as own:
            asked = define(name, work, role="ml", start=start, deadline=deadline, **options)
            await Bookings(own).create(asked)

    return book


def row_of(page, text):
    return page.get_by_role("row").filter(has_text=text)


async def extents(row):
    """Where each span begins and ends, as parts of its lane."""
    lane = await row.locator(".track").bounding_box()
    boxes = [await span.bounding_box() for span in await row.locator(".span").all()]
    return [(x - lane["x"]) / lane["width"] for b in boxes for x in (b["x"], b["x"] + b["width"])]


async def test_a_series_is_whole_and_keeps_to_the_clock_when_that_changes(book, page, visit):
    nightly = {"repeat": "daily", "time_zone": "Europe/Berlin"}
    await book("nightly", datetime(2041, 3, 1, 20, tzinfo=BERLIN), 12, 4, **nightly)
    await book(MARKUP, datetime(2041, 3, 31, 9, tzinfo=BERLIN), 3, 6, "bob")
    await book("twice", datetime(2041, 10, 27, 2, 30, tzinfo=BERLIN), 1, 1)

    await visit("ann", "#/bookings?view=day&date=2041-03-31")
    await expect(page.get_by_text("go forward on Sun, Mar 31, which has 23 hours")).to_be_visible()
    series, once = row_of(page, "nightly"), row_of(page, MARKUP)
    await expect(series).to_contain_text("Sat, Mar 30 20:00–08:00 GMT+2 (11h), 4 gpus")
    await expect(once).to_contain_text("bob, in ml")
    await expect(once).to_contain_text("09:00 GMT+2–12:00 GMT+2 (3h), 6 gpus")
    assert await extents(series) == pytest.approx([0, 7 / 23, 19 / 23, 1], abs=0.003)
    assert await extents(once) == pytest.approx([8 / 23, 11 / 23], abs=0.003)
    nine = await page.locator("th .ticks span", has_text="09:00").bounding_box()
    assert nine["x"] == pytest.approx((await once.locator(".span").bounding_box())["x"], abs=1)
    await expect(page.locator(".loads")).to_contain_text("up to 6 of 8 gpus booked")

    await page.get_by_role("link", name="Week").click()
    await expect(series.locator(".span")).to_have_count(8)
    await page.get_by_role("link", name="Month").click()
    await expect(page.locator("[data-key='2041-03-31'] .chip strong")).to_have_text(
        [MARKUP, "nightly"]
    )
    later = page.get_by_role("link", name="Later")
    for month in "April", "May":
        await later.press("Enter")
        await expect(page.get_by_role("heading", name=f"{month} 2041")).to_be_visible()
    await expect(later).to_be_focused()
    await expect(page.locator("[data-key='2041-05-29'] .chip")).to_contain_text("20:00–08:00")
    await expect(page.locator("[data-key='2041-05-30'] .chip")).to_contain_text("until 08:00")
    await expect(page.locator("[data-key='2041-05-31'] .chip")).to_have_count(0)

    await page.get_by_role("link", name="List").click()
    await expect(series).to_contain_text("daily, 90 times, until Thu, May 30, 2041")
    await expect(row_of(page, "twice")).to_contain_text("02:30 GMT+2–02:30 GMT+1 (1h)")
    await page.get_by_role("link", name="nightly").click()
    await expect(page.locator("tbody tr")).to_have_count(90)


async def test_what_a_drain_drops_stays_in_view_with_the_reason(book, operator, page, visit):
    start = datetime(2041, 6, 3, 9, tzinfo=BERLIN)
    await book("vital", start, 2, 3, priority=1)
    await book("lost", start, 2, 2, "bob")
    await book("series", start, 2, 3, repeat="daily", times=3)
    await operator.drain("b")

    await visit("bob")
    await expect(row_of(page, "drained")).to_contain_text("Without it, 2 bookings lost room")
    await page.get_by_role("link", name="2 dropped, in whole or in part").click()
    await expect(page.locator("a.booking")).to_have_count(2)
    why = "no room was left for it from Mon, Jun 3, 09:00 to Mon, Jun 3, 11:00"
    await expect(row_of(page, "bob")).to_contain_text(why)
    await page.goto("/#/bookings?view=week&date=2041-06-05")
    await expect(row_of(page, "bob")).to_contain_text("09:00–11:00 (2h), 2 gpus, dropped")
    await expect(row_of(page, "bob")).to_contain_text(why)
    series = row_of(page, "partly dropped")
    await expect(series.locator(".span")).to_have_class(
        ["span dropped", "span ahead", "span ahead"]
    )
    await expect(page.locator(".loads")).to_contain_text("up to 3 of 4 gpus booked")
    await page.get_by_role("link", name="Map").click()
    await expect(page.locator("li[data-key=a]")).to_contain_text("bookings and borrowers: 4 gpus")


async def test_a_series_keeps_the_reason_for_each_drop(master, book, operator, page, visit):
    start = datetime(2041, 6, 3, 9, tzinfo=BERLIN)
    await book("series", start, 2, 3, repeat="weekly", times=3)
    await book("first", start, 2, 3, priority=1)
    await book("second", start + 7 * 24 * HOUR, 2, 1, priority=1)
    await operator.drain("b")
    await visit("ann", "#/booking?id=1")
    causes = page.locator("tbody .notice")
    await expect(causes).to_contain_text(["lost agent b"])
    await operator.set_role("ml", guarantee="gpus:3")
    await expect(causes).to_have_count(2)

    await master.restart()
    await page.goto("/#/bookings?view=week&date=2041-06-03")
    await expect(row_of(page, "partly dropped")).to_contain_text("lost agent b")
    await page.get_by_role("link", name="series").click()
    await expect(causes).to_contain_text(["lost agent b", "from gpus:4 to gpus:3"])
    await expect(page.locator("tbody .badge")).to_have_text(["dropped", "dropped", "pending"])


async def test_an_axis_has_ticks_in_the_hour_that_comes_twice(page):
    await page.goto("/")
    start = datetime(2041, 10, 27, 2, 45, tzinfo=BERLIN).timestamp()
    labels = """async start => {
        const { ticks } = await import("/dashboard/static/calendar.js");
        return ticks(start, start + 2700).map(tick => tick.label);
    }"""
    assert await page.evaluate(labels, start) == ["02:50", "02:00", "02:10", "02:20"]


async def test_only_its_owner_can_cancel_a_booking_and_is_asked_first(book, operator, page, visit):
    for name in "ann", "bob":
        await book(f"of-{name}", datetime.now(UTC) + HOUR, 1, 1, name)
    await visit("ann", "#/bookings?view=list")
    await expect(row_of(page, "of-bob")).to_contain_text("pending")
    cancel = page.get_by_role("button", name="Cancel", exact=True)
    await cancel.press("Enter")
    await expect(page.get_by_role("dialog")).to_contain_text("Cancel the booking of-ann?")
    await page.keyboard.press("Enter")
    await expect(cancel).to_be_focused()
    await cancel.click()
    await page.get_by_role("button", name="Cancel the booking").click()
    await expect(row_of(page, "of-ann")).to_contain_text("cancelled")
    await expect(cancel).to_have_count(0)
    changes = [c for c in await operator.audit(jobs=False) if c.action == "cancel booking"]
    assert [(each.principal, each.detail) for each in changes] == [("ann", "name=of-ann")]


async def test_others_are_told_what_is_bookable_and_see_no_booking(
    master, book, operator, page, visit
):
    await book("secret", datetime.now(UTC), 1, 1)
    await operator.drain("a")
    await operator.drain("b")
    await visit("vic")
    await expect(row_of(page, "drained")).to_have_count(2)
    await expect(page.get_by_text("lost room")).to_have_count(0)
    await expect(page.locator(".where")).to_contain_text("Bookable, but not by you: ml.")
    await expect(page.locator(".where")).to_contain_text("vic has ml/vision")
    now = int(datetime.now(UTC).timestamp())
    edges = f"edges={now - 9000},{now + 9000}"
    async with Client(master) as client:
        for path in "bookings", f"bookings?{edges}", f"booked-days?{edges}", "booking?id=1":
            for name in "bob", "vic", "sam":
                answer = await client.request("GET", f"/dashboard/api/{path}", principal=name)
                assert ("secret" in answer.text) == ("ann" in answer.text) == (name == "bob"), path
        for bad in "", "1", "2,1", "a,b", "-1,5", "0,99999999", ",".join("1" * 50):
            answer = await client.request("GET", f"/dashboard/api/booked-days?edges={bad}")
            assert answer.status == 400, bad


async def test_waves_are_told_apart_and_a_full_day_says_what_it_leaves_out(book, page, visit):
    start = datetime(2041, 6, 3, 0, tzinfo=BERLIN)
    await book("waves", start, 1, 18, deadline=start + 3 * HOUR)
    for number in range(4):
        await book(f"small-{number}", start + 5 * HOUR, 1, 1)
    await visit("ann", "#/bookings?view=day&date=2041-06-03")
    await expect(row_of(page, "waves").locator(".words > span")).to_have_text(
        ["Mon, Jun 3 00:00–02:00 (2h), 8 gpus", "Mon, Jun 3 02:00–03:00 (1h), 2 gpus"]
    )
    await page.get_by_role("link", name="Month").click()
    await page.get_by_role("link", name="and 2 more").click()
    await expect(page.locator("a.booking")).to_have_count(5)


async def test_an_occurrence_of_many_stages_is_one_span_and_still_loads_its_plan_exactly(
    master, operator
):
    start = datetime(2041, 6, 3, tzinfo=UTC)
    stages = [stage("gpus:1", HOUR, count=1 + number % 2) for number in range(10)]
    asked = define("many", *stages, role="ml", start=start, combination="order_no_gap")
    await Bookings(operator).create(asked)
    opens = int(start.timestamp())
    async with Client(master) as client:
        shown = await client.get(f"/dashboard/api/bookings?edges={opens},{opens + 86_400}")
    [span] = shown["rows"][0]["spans"]
    assert (span["end"] - span["start"], span["amounts"], span["varies"]) == (
        36_000,
        {"gpus": 2},
        True,
    )
    assert [level for _, level in shown["loads"][0]["steps"]] == [1, 2] * 5 + [0, 0]
