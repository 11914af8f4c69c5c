import contextlib

import pytest

from tests.hosts.network import Network


def pytest_collection_modifyitems(items):
    for item in items:
        if "tests/hosts/" in item.nodeid:
            item.add_marker(pytest.mark.timeout(1800))


@pytest.fixture
def hosts(tmp_path):
    """`hosts(3)` boots three, which last as long as the test. A failed test leaves their disks."""
    with contextlib.ExitStack() as stack:
        yield lambda count: stack.enter_context(Network(tmp_path, count))
