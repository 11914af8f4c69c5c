import subprocess
import sys

import pytest

from prorata_cluster import network
from prorata_core.errors import Invalid
from prorata_core.settings import Settings


def test_a_zero_becomes_a_port_that_a_restart_can_keep():
    settings = network.with_ports(Settings(http_port=0, grpc_port=0))
    assert 0 != settings.http_port != settings.grpc_port != 0


def test_a_port_that_is_chosen_and_not_yet_bound_goes_to_no_other_process():
    script = f"""
from prorata_cluster import network
network._SPARE_PORTS = [{network.spare_port()}]
network.spare_port()
"""
    other = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "Conflict: every port" in other.stderr


@pytest.mark.parametrize(
    ("settings", "host"),
    [({}, "127.0.0.1"), ({"bind": "::"}, "head"), ({"bind": "::", "advertise": "dns"}, "dns")],
)
def test_the_name_that_others_use(settings, host):
    assert network.master_host(Settings(**settings), "head") == host


def test_a_master_on_loopback_is_refused_if_a_node_is_elsewhere():
    network.check_reachable(Settings(), "head", ["head", "127.0.0.2"])
    network.check_reachable(Settings(bind="0.0.0.0"), "head", ["head", "worker"])
    with pytest.raises(Invalid, match="out of reach of the Ray node at worker"):
        network.check_reachable(Settings(), "head", ["head", "worker"])
