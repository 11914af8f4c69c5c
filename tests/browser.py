"""Headless Chromium that can reach only this machine, which it also knows by any name in .test."""

import contextlib
import shutil
import subprocess

import pytest
from playwright.async_api import async_playwright

FLAGS = [
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def _executable():
    path = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    return path or pytest.skip("needs Chromium on PATH")


@contextlib.asynccontextmanager
async def chromium():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=_executable(), args=FLAGS)
        try:
            yield browser
        finally:
            await browser.close()


@contextlib.contextmanager
def shared_chromium(profile):
    """The address of one that outlives any test's event loop, for `connect_over_cdp`."""
    own = ["--headless", "--no-sandbox", "--disable-dev-shm-usage", "--remote-debugging-port=0"]
    command = [_executable(), *FLAGS, *own, f"--user-data-dir={profile}", "about:blank"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (line for line in process.stderr if line.startswith("DevTools listening on"))
            address = next(lines).split()[-1]
            process.stderr.close()
            yield address
        finally:
            process.terminate()
