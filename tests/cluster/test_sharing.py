from prorata_cluster.sharing import notice
from prorata_core.settings import parse_settings


def said(resources, **agent):
    names = dict.fromkeys(["NodeID", "NodeManagerHostname", "NodeManagerAddress"], "n")
    nodes = [{**names, "Labels": {}, "Resources": resources}] * 2
    return notice(nodes, parse_settings({"agent": agent}).agent)


def test_up_says_what_it_takes_from_plain_ray():
    everything = said({"CPU": 4, "GPU": 1})
    assert "takes 8 of 8 CPUs and 2 of 2 GPUs" in everything
    assert "that need a CPU will wait" in everything
    some = said({"CPU": 4}, leave_for_ray={"cpus": 1})
    assert "takes 6 of 8 CPUs of" in some
    assert "will wait" not in some
    assert "takes each new node" in said({})
