import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from prorata_core.errors import NotFound
from prorata_core.settings import parse_settings
from tests.live_master import LiveMaster

hypothesis_settings.register_profile(
    "prorata",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("prorata")

# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So would those of a terminal that hangs up, under nohup.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# Ray runs actors on uvloop where that is installed. It is here for the one cluster that asks.
os.environ.setdefault("RAY_USE_UVLOOP", "0")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The Makefile picks the slow suites by these marks."""
    storms = Path(__file__).parent / "chaos/simulation"
    for item in items:
        if item.path.parent == storms:
            item.add_marker("simulation")
        if "browser_address" in item.fixturenames:
            item.add_marker("browser")


@pytest.fixture(scope="session")
def postgres():
    from prorata_cluster.chaos.postgres import program
    from tests.postgres import Postgres

    try:
        program("initdb")
    except NotFound as missing:
        pytest.skip(str(missing))
    with Postgres() as server:
        yield server


@pytest.fixture
def store_url(postgres):
    """An empty place in PostgreSQL. The test may leave the server stopped."""
    postgres.start()
    return postgres.new_url()


@pytest.fixture
def master_settings():
    """Keys of prorata.yaml for the `master` fixture. Override it in a module, or parametrize it."""
    return {}


@pytest.fixture
async def master(tmp_path, master_settings):
    """A real master in this process, on free ports and without Ray."""
    settings = parse_settings({"http_port": 0, "grpc_port": 0} | master_settings)
    live = LiveMaster(settings, tmp_path / "master")
    await live.start()
    yield live
    try:
        live.engine.validate()
    finally:
        await live.stop()
