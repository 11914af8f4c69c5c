"""The chart of use and the Usage page, which are both read from the ledger."""

# ruff: noqa: RUF001 (the pages have dashes)

import asyncio
import random
import time
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from prorata_core.wire.accounting_pb2 import Page
from prorata_master.protocol.accounting import reading
from prorata_master.server.http.dashboard import readings
from prorata_master.server.http.dashboard.use_history import UseHistory
from prorata_sdk import Operator
from tests.master.server.http.dashboard.scenery import HOSTILE, add_to_ledger, attempt
from tests.mesos_client import Client


@pytest.fixture
def master_settings():
    lead = {"roles": ["eng"], "lead": True}
    return {"principals": {"ann": {"roles": ["eng"]}, "lee": lead, "sam": {"roles": ["sales"]}}}


async def test_fifty_roles_are_told_apart_also_after_a_restart(master, page, visit):
    now = time.time()
    past = [attempt(f"team-{n}", "sam", now - 7200, now - 1800, cpus=n) for n in range(1, 50)]
    past += [attempt(r, "ann", now - 7200, now - 1800, cpus=60) for r in ("eng", "eng/<b>")]
    await add_to_ledger(master, past)
    await master.restart()

    await visit("admin", "#/?seconds=3600")
    named = page.locator(".card > .roles a")
    await expect(named).to_have_text(["eng", *(f"team-{n}" for n in range(43, 50))])
    fills = await page.locator(".use polygon").evaluate_all(
        "all => all.map(p => getComputedStyle(p).fill)"
    )
    assert len(set(fills)) == len(fills) == 9
    await page.get_by_text("42 other roles").click()
    await expect(page.locator(".others a")).to_have_count(42)
    await named.first.click()
    await expect(page.locator(".roles li > :nth-child(2)")).to_have_text(["eng itself", "eng/<b>"])
    await page.get_by_role("link", name="All roles").click()
    await expect(named).to_have_count(8)
    await expect(page.locator(".scope")).to_have_count(0)


async def test_the_chart_is_as_private_as_the_bill_and_says_so(master, page, visit):
    now = time.time()
    held = [("eng/ads", "ann", 1), ("eng/ads", "bob", 2), ("eng/web", "bob", 4), ("ops", "sam", 8)]
    await add_to_ledger(master, [attempt(r, o, now - 7200, now, cpus=n) for r, o, n in held])
    async with Client(master) as client:
        for name, expected in {
            "admin": {"eng": 7, "ops": 8},
            "lee": {"eng/ads": 3, "eng/web": 4},
            "ann": {"eng/ads": 1},
        }.items():
            layers = (await read(client, "use?seconds=3600", name))["layers"]
            assert {layer["role"]: layer["levels"][0] for layer in layers} == expected
        assert not (await read(client, "use?seconds=3600&under=ops", "lee"))["layers"]

    await visit("lee", "#/?seconds=3600")
    await expect(page.locator(".card > .roles a")).to_have_text(["eng/ads", "eng/web"])
    await expect(page.locator(".scope")).to_have_text("Only the work of lee, and all work in eng.")


async def test_the_bill_is_that_of_the_command_and_as_private(master, page, visit):
    now = time.time()
    await add_to_ledger(
        master,
        [
            attempt("eng/ads", "ann", now - 9000, now - 1800, cpus=4, gpus=1, mem=2048),
            attempt("eng/ads", HOSTILE, now - 7200, now - 3600, borrowed=True, cpus=8),
            attempt("sales", "sam", now - 7200, now - 3600, cpus=3),
            attempt("eng", "ann", now - 70 * 86_400, now - 69 * 86_400, cpus=1),
        ],
    )
    await visit("lee", "#/usage")
    cells = page.get_by_role("row").filter(has_text="eng/ads").get_by_role("cell")
    await expect(cells).to_have_text(["eng/ads", "100%", "16", "2", "4", "50%", "–", "–", "2"])
    owners = page.locator("[data-key='By owner'] tbody a")
    await expect(owners).to_have_count(2)
    await page.get_by_role("link", name="GPU-hours 2").click()
    await expect(owners).to_have_text(["ann", HOSTILE])
    await page.get_by_role("link", name=time.strftime("%B %Y")).click()
    await expect(page.locator("[aria-current]", has_text=time.strftime("%B"))).to_be_visible()
    await page.get_by_role("link", name="All time").click()
    await expect(page.locator("[data-key='By role'] tbody a")).to_have_text(["eng/ads", "eng"])
    await owners.first.click()
    await expect(page.locator(".tile", has_text="CPU-hours").locator(".figure")).to_have_text("32")

    async with Client(master) as client:
        month = f"since={int(now) - 80 * 86_400}&until={int(now) - 50 * 86_400}"
        bill = await read(client, f"usage?by=role&{month}")
        assert [(row["name"], row["hours"]) for row in bill["rows"]] == [("eng", {"cpus": 24})]
        for name, expected in {"ann": 1, "sam": 1, "lee": 2, "admin": 3}.items():
            bill = await read(client, "usage?by=owner&sort=name", name)
            async with Operator(master.endpoint_of(name)) as operator:
                totals = {each.name: dict(each.hours) for each in await operator.usage("owner")}
            assert [row["name"] for row in bill["rows"]] == list(totals)
            assert all(row["hours"] == pytest.approx(totals[row["name"]]) for row in bill["rows"])
            assert len(totals) == expected


async def read(client, path, principal="admin"):
    async with asyncio.timeout(60):
        while "reading" in (
            answer := await client.get(f"/dashboard/api/{path}", principal=principal)
        ):
            await asyncio.sleep(0.01)
    return answer


async def test_a_long_ledger_is_read_behind_the_requests_and_never_shown_in_part(
    master, monkeypatch
):
    monkeypatch.setattr(reading, "PAGE_ATTEMPTS", 5)
    monkeypatch.setattr(readings, "_PATIENCE_SECONDS", 0)
    now = time.time()
    await add_to_ledger(master, [attempt("eng", "ann", now - n, now, cpus=1) for n in range(1, 41)])
    async with Client(master) as client:
        assert (await client.get("/dashboard/api/usage?by=role"))["reading"]
        assert (await read(client, "usage?by=role"))["whole"]["attempts"] == 40
        for bad in "usage?by=job", "usage?by=role&since=x", "use?seconds=7":
            assert (await client.request("GET", f"/dashboard/api/{bad}")).status == 400, bad


async def test_a_reading_that_nobody_has_kept_up_is_not_shown(master, monkeypatch):
    monkeypatch.setattr(readings, "_PATIENCE_SECONDS", 0)
    now = time.time()
    async with Client(master) as client:
        assert (await read(client, "usage?by=role"))["whole"]["attempts"] == 0
        await add_to_ledger(master, [attempt("eng", "ann", now - 9, now, cpus=1)])
        an_hour_on = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600)
        monkeypatch.setattr(readings, "time", an_hour_on)
        assert (await read(client, "usage?by=role"))["whole"]["attempts"] == 1


def test_each_step_has_the_average_of_what_was_held_in_it():
    rng, now = random.Random(18), 10_007.5
    times = [sorted(rng.uniform(8_500, now + 50) for _ in "ab") for _ in range(200)]
    attempts = [
        attempt(rng.choice(["x/a", "x/a/b", "x/c"]), "", *t, cpus=rng.random()) for t in times
    ]
    history = UseHistory(now, 900, 10)
    history.add(Page(attempts=attempts))

    def average(start, end):
        ours = (each for each in attempts if each.phases[0].role != "x/c")
        overlaps = ((min(a.ended_at, end) - max(a.launched_at, start), a) for a in ours)
        return sum(max(0, seconds) * a.resources["cpus"] for seconds, a in overlaps) / (end - start)

    under, parts = history.parts_of("", "cpus")
    assert (under, sorted(parts)) == ("x", ["x/a", "x/c"])
    expected = [average(start, min(start + 10, now)) for start in range(9_100, 10_010, 10)]
    assert parts["x/a"] == pytest.approx(expected, abs=1e-5)
    assert history.mean(parts["x/a"]) == pytest.approx(average(9_100, now))
