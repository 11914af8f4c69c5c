import pytest

from tests.mesos_client import Client, LiveAgent


@pytest.fixture
def master_settings():
    return {
        "allocation_interval": "0.02s",
        "principals": {"ads-team": {"roles": ["eng"]}, "sales-team": {"roles": ["sales"]}},
        "agent": {"resources": "cpus:4;mem:1024;disk:1000;ports:[31000-31009]"},
    }


@pytest.fixture
async def client(master):
    async with Client(master) as client:
        yield client


@pytest.fixture
async def agent(client, tmp_path):
    async with LiveAgent(client, tmp_path / "agent") as agent:
        yield agent
