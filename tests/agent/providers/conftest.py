import pytest

from prorata_sdk import Operator, provider
from tests.agent.providers.rig import Rig
from tests.agent.providers.site import Site


@pytest.fixture(autouse=True)
def _reconnect_quickly(monkeypatch):
    monkeypatch.setattr(provider, "_RECONNECT_SECONDS", 0.01)


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    await rig.close()


@pytest.fixture
def master_settings(tmp_path):
    external = {"scope": "external"}
    share = {"path": str(tmp_path / "share"), "capacity": 1000}
    return {
        "allocation_interval": "10ms",
        "min_allocatable_resources": ["cpus:1;mem:32"],
        "agent": {"resources": "cpus:4;mem:1024;disk:1000"},
        "principals": {"ads-team": {"roles": ["eng/ads"]}},
        "providers": [
            {"name": "solver", "type": "pool", "resources": {"seats": 2}, **external},
            {"name": "scratch", "type": "directory", **share, **external},
            {"name": "fpga", "type": "pool", "resources": {"fpgas": 1}, "nodes": {"fpga": "yes"}},
            # No node runs this command. It sets the timeout of a provider that tests start.
            {"name": "slow", "type": "command", "command": "true", "nodes": {"none": "none"}}
            | {"timeout": "200ms"},
        ],
    }


@pytest.fixture
async def site(master, tmp_path):
    async with Operator(master.endpoint) as operator:
        site = Site(master, operator, tmp_path)
        yield site
        await site.close()
