import pytest

from tests.agent.conftest import idle_site, site  # noqa: F401
from tests.images.registry import Registry, busybox, layer


@pytest.fixture(scope="session")
def registry(tmp_path_factory):
    registry = Registry(tmp_path_factory.mktemp("registry"))
    yield registry
    registry.stop()


@pytest.fixture(scope="session")
def image(registry):
    return registry.push(
        "box",
        busybox(),
        layer({"app/greeting": b"hello\n"}, modes={"app/greeting": 0o600}, owner=1234),
        Env=["PATH=/bin", "FLAVOUR=plain", "SIZE=small", "CUDA_VISIBLE_DEVICES=0,1"],
        Entrypoint=["echo", "entered"],
        Cmd=["by default"],
        WorkingDir="/app",
        User="root",
    )
