"""One browser for all of these tests, and a fresh profile in it for each."""

import pytest
from playwright.async_api import async_playwright, expect

from tests.browser import shared_chromium
from tests.jobs.conftest import cluster, master_settings, queue_store  # noqa: F401

# On a busy machine a page may pause for 30 s between two refreshes.
PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="session")
def browser_address(tmp_path_factory):
    with shared_chromium(tmp_path_factory.mktemp("chromium")) as address:
        yield address


@pytest.fixture
def browser_options():
    """Arguments of Playwright's `new_context`. Override it in a module, or parametrize it."""
    return {}


@pytest.fixture
async def page(master, browser_address, browser_options):
    """It fails the test on any script error, and on any request to another site."""
    scheme = "https" if master.settings.tls else "http"
    site, complaints = f"{scheme}://127.0.0.1:{master.http_port}/", []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.connect_over_cdp(browser_address)
        context = await browser.new_context(base_url=site, **browser_options)
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", lambda failure: complaints.append(failure.error))
        context.on("request", lambda sent: sent.url.startswith(site) or complaints.append(sent))
        yield await context.new_page()
        await context.close()
    assert not complaints


@pytest.fixture
def visit(master, page):
    """`await visit("ads-team", "#/jobs")` signs in there with that principal's token."""

    async def visit(principal, address="#/"):
        await page.goto(f"/{address}")
        await page.get_by_label("Token").fill(master.token(principal))
        await page.get_by_role("button", name="Sign in").click()
        await expect(page.locator("#account")).to_contain_text(principal)

    return visit
