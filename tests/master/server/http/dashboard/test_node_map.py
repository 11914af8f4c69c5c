"""The map of the nodes, and draining and resuming one from it."""

import contextlib

import pytest
from playwright.async_api import expect

from prorata_sdk import Operator
from tests.master.server.http.dashboard.scenery import add_node

NODE = "cpus:32;mem:65536;gpus:4"


@pytest.fixture
async def nodes(master):
    with contextlib.ExitStack() as stack:
        await add_node(master, stack, "idle", NODE)
        await add_node(master, stack, "no-cpus", NODE, "cpus:32;gpus:1")
        await add_node(master, stack, "low-memory", NODE, "mem:49152")
        await add_node(
            master, stack, "shared", NODE, "cpus:4;gpus:0.5", borrowers=["cpus:8;gpus:1"]
        )
        await add_node(master, stack, "a-cpu-node", "cpus:64;mem:65536", "cpus:64")
        yield


def tile(page, name):
    return page.locator(".map li").filter(has=page.get_by_role("link", name=name, exact=True))


async def test_each_gpu_is_in_use_free_or_stranded(master, nodes, page, visit):
    await visit("ads-team", "#/map")
    await expect(page.locator(".gpus + div")).to_have_text(
        ["4 free", "1 free, 3 stranded", "1 in use, 3 stranded", "0.5 in use, 1 borrowed, 2.5 free"]
    )
    await expect(page.locator(".tile .figure")).to_have_text(
        ["1.5", "1", "7.5 at most 4 on one node", "6", "0"]
    )
    await expect(tile(page, "a-cpu-node")).to_contain_text(
        "Idle: 0 of 64 cpus, 64 GiB of 64 GiB mem"
    )
    await expect(page.locator(".map button")).to_have_count(0)
    await page.get_by_role("link", name="GPUs stranded").click()
    await expect(page.locator(".map .name a")).to_have_text(["low-memory", "no-cpus"])

    await master.restart()
    await page.get_by_role("link", name="GPUs out of service").click()
    await expect(page.locator(".map li .muted")).to_have_text(["What it runs is not known."] * 4)


async def test_an_operator_drains_and_resumes_a_node(master, nodes, page, visit):
    await visit("admin", "#/map")
    node = tile(page, "no-cpus")
    for choice, state in ("Let its tasks finish", "deactivated"), ("Kill its tasks", "draining"):
        await node.get_by_role("button", name="Drain").click()
        await expect(page.get_by_role("dialog")).to_contain_text("It runs 1 task")
        await page.get_by_label(choice).check()
        await page.get_by_role("button", name="Drain the node").click()
        await expect(node.locator(".badge")).to_have_text(state)
    await expect(node).to_contain_text("1 in use, 3 out of service")
    await node.get_by_role("link", name="no-cpus").click()
    await expect(page.get_by_role("button", name="Drain")).to_have_count(0)
    await page.get_by_role("row").get_by_role("button", name="Resume").click()
    await expect(page.locator(".toast")).to_have_text("no-cpus is resumed.")
    await page.go_back()
    await expect(node).to_contain_text("3 stranded")

    async with Operator(master.endpoint) as operator:
        changes = [(each.principal, each.action) for each in await operator.audit(jobs=False)]
    assert changes[:3] == [
        ("admin", f"{verb} agent") for verb in ("reactivate", "drain", "deactivate")
    ]


async def test_nodes_are_in_the_order_of_their_numbers_and_lead_to_their_tasks(master, page, visit):
    with contextlib.ExitStack() as stack:
        for name in "gpu-10", "gpu-2", "gpu-1":
            await add_node(master, stack, name, NODE, "cpus:1")
        await visit("admin", "#/map")
        await expect(page.locator(".map .name a")).to_have_text(["gpu-1", "gpu-2", "gpu-10"])
        await tile(page, "gpu-1").get_by_role("link", name="1 task").click()
        await expect(page.locator('td[data-title="Node"]')).to_have_text(["gpu-1"])
