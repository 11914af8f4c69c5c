import contextlib

import pytest

from tests.hosts.network import Network

# Three workers each take one of these groups, which last about equally long.
GROUPS = {"test_cuts": "cuts", "test_nanny": "cuts", "test_standby": "standby"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "tests/hosts/" in item.nodeid:
            item.add_marker(pytest.mark.timeout(1800))
            item.add_marker(pytest.mark.xdist_group(GROUPS.get(item.path.stem, "rest")))


@pytest.fixture
def hosts(tmp_path):
    """`hosts(3)` boots three, which last as long as the test. A failed test leaves their disks."""
    with contextlib.ExitStack() as stack:
        yield lambda count: stack.enter_context(Network(tmp_path, count))
