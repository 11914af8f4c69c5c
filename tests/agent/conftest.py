import pytest

from tests.agent.scripted import Site


@pytest.fixture
def agent_settings():
    """The `agent` section for `site`. Override it in a module, or parametrize it."""
    return {}


@pytest.fixture
async def idle_site(tmp_path, agent_settings):
    """Its agent is yet to be started."""
    site = Site(tmp_path, agent_settings)
    await site.start()
    yield site
    await site.close()


@pytest.fixture
async def site(idle_site):
    await idle_site.start_agent()
    return idle_site
