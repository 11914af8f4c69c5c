"""Real clusters that are changed and upgraded while jobs run. `make test-upgrade` runs these."""

import pytest

from tests.integration.conftest import new_cluster  # noqa: F401
from tests.upgrade.releases import build_first_release


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    return build_first_release(tmp_path_factory.mktemp("first-release"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(1200))
