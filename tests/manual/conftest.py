"""Each test names the examples that it runs with the mark `shows`, and gets them as `commands`.

They are typed on the hosts of tests/hosts, by an ordinary user. So the ports, the home and the
host names are those that the pages print, and no packet can leave the machine.
"""

import compileall
import contextlib
import json

import pytest

from tests.hosts.conftest import hosts  # noqa: F401
from tests.hosts.network import Network
from tests.manual.not_run import commands_to_run
from tests.manual.pages import ROOT, settings_in
from tests.manual.terminal import Terminal, programs_of, set_up

# Larger than any example needs. `slot` is for a job that is to run one replica on each node.
_NODES = "--nodes 3 --resources 'cpus:128;gpus:32;mem:256GiB;disk:64GiB;slot:1'"


def pytest_sessionstart():
    """The checkout is read-only on a host, where each command would compile it afresh."""
    for package in ROOT.glob("*/prorata_*"):
        compileall.compile_dir(package, quiet=1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "tests/manual/" in item.nodeid:
            item.add_marker(pytest.mark.timeout(900))
            if "user" in item.fixturenames:
                item.add_marker(pytest.mark.xdist_group("shared"))


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    result = yield
    shown = [command for each in pyfuncitem.funcargs.get("sections", ()) for command in each]
    left = [command.text for command in shown if command not in pyfuncitem.funcargs["typed"]]
    assert not left, "the test did not type these"
    return result


@pytest.fixture
def typed():
    return set()


@pytest.fixture(autouse=True)
def sections(request, typed):
    """The commands of each place that the mark names, or the one that the test is given."""
    if "command" in request.fixturenames:
        return [[request.getfixturevalue("command")]]
    mark = request.node.get_closest_marker("shows")
    return [commands_to_run(place) for place in mark.args] if mark else []


@pytest.fixture
def commands(sections):
    return [command for section in sections for command in section]


@pytest.fixture
def terminal(typed):
    """`terminal(host)` opens one."""
    with contextlib.ExitStack() as stack:
        yield lambda host, *programs: stack.enter_context(
            contextlib.closing(Terminal(host, typed, *programs))
        )


@pytest.fixture
def alone(hosts, terminal):  # noqa: F811
    """A terminal on a machine on which nothing runs yet."""
    return terminal(*set_up(hosts(1).hosts))


@pytest.fixture
def pair(hosts, terminal):  # noqa: F811
    """The same on two machines."""
    return [terminal(host) for host in set_up(hosts(2).hosts)]


@pytest.fixture(scope="session")
def shared_host(tmp_path_factory):
    """It runs a cluster with the settings that the pages show, in a Python with Ray's extras."""
    settings = {
        "bind": "0.0.0.0",
        "roles": {"eng": {}, "eng/ads": {}} | settings_in("bookings.md")["roles"],
        "principals": settings_in("security.md#principals-in-the-settings-file")["principals"],
        "providers": settings_in("providers.md")["providers"],
    }
    with Network(tmp_path_factory.mktemp("shared"), 1) as network:
        [host] = set_up(network.hosts)
        (host.home / "prorata.yaml").write_text(json.dumps(settings))
        programs = programs_of("services"), programs_of("ml"), "~/bin"
        with contextlib.closing(Terminal(host, set(), *programs)) as operator:
            operator.run(f"mkdir ~/bin; prorata up --config ~/prorata.yaml {_NODES}")
        yield host


@pytest.fixture
def user(shared_host, terminal):
    """A terminal on the shared cluster's machine. What it leaves running is ended."""
    yield terminal(shared_host, programs_of("services"))
    shared_host.prorata("kill", "--owner", "admin", check=False)
