"""The life of an embedded cluster."""

import asyncio
import contextlib
import json
import os
from pathlib import Path

import psutil
import trustme

from prorata_core.home import Home
from prorata_core.ray_glue.processes import ProcessId, kill_trees
from prorata_core.wire.master_pb2 import Call
from prorata_sdk import Operator


def everything_in(cluster) -> set[ProcessId]:
    nodes = cluster.record.nodes
    return {node.root for node in nodes.values()}.union(*map(cluster.processes, nodes))


async def retire(cluster, agent_id: str) -> None:
    async with Operator(cluster.endpoint()) as operator:
        call = Call(type=Call.RETIRE_AGENT, retire_agent={"agent_id": {"value": agent_id}})
        await operator.execute(call)


def test_status_names_each_actors_process(cluster):
    status = cluster.json("status")
    assert [agent["name"] for agent in status["agents"]] == ["node-1", "node-2", "node-3"]
    assert ProcessId.of(status["master"]["pid"]) in cluster.processes("node-1")
    for agent in status["agents"]:
        assert (agent["state"], agent["total"]["cpus"]) == ("active", 4)
        assert ProcessId.of(agent["pid"]) in cluster.processes(agent["name"])


def test_nothing_listens_or_talks_beyond_loopback(cluster):
    addresses = set()
    for process in everything_in(cluster):
        with contextlib.suppress(psutil.NoSuchProcess):  # Ray ends its idle workers.
            for connection in psutil.Process(process.pid).net_connections("inet"):
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_tasks_have_the_users_home_and_no_token_of_rays(cluster):
    environment = dict(line.partition("=")[::2] for line in cluster.ok("run", "env").splitlines())
    assert environment["HOME"] == os.path.expanduser("~")
    assert not [name for name in environment if name.startswith("RAY_AUTH")]


def test_a_second_home_cannot_deploy_onto_the_same_ray(cluster, new_cluster):
    other = new_cluster(up=False)
    variables = cluster.ray_environment
    line = other.refused("up", "--ray-address", variables["RAY_ADDRESS"], **variables)
    assert "runs prorata already" in line
    assert cluster.json("status")["master"]["epoch"] == 1


def test_an_agent_that_was_retired_and_never_stopped_is_replaced(new_cluster):
    cluster = new_cluster(nodes=1)
    retired = cluster.agents()["node-1"]
    asyncio.run(retire(cluster, retired["id"]))
    assert cluster.until_agent("node-1", "active")["pid"] != retired["pid"]


def test_a_cluster_from_its_first_up_to_its_last_down(new_cluster):
    """One story, because each start takes seconds. It runs over TLS, in a very long home."""
    tls = {"cert": "master.pem", "key": "master.pem", "ca": "ca.pem"}
    roles = {"eng": {"weight": 3}, "ops": {"weight": 2}}
    roles["lab"] = {"guarantee": {"cpus": 1}, "bookable": True}
    cluster = new_cluster({"tls": tls, "roles": roles}, nodes=2, up=False)
    cluster.home = Home(cluster.directory / ("long name " * 20))
    authority = trustme.CA()
    authority.cert_pem.write_to_path(cluster.directory / "ca.pem")
    master = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    master.write_to_path(cluster.directory / "master.pem")

    assert "Set eng: weight 3" in cluster.up()
    assert cluster.home.token_file.stat().st_mode & 0o777 == 0o600
    ids = {name: agent["id"] for name, agent in cluster.agents().items()}
    assert list(ids) == ["node-1", "node-2"]

    # A second `up` applies what changed in the file, and only that, even if a helper has died.
    [log_monitor] = cluster.record.nodes["node-1"].helpers
    kill_trees([log_monitor])
    cluster.ok("role", "set", "ops", "--weight", "7")
    changed = json.loads(cluster.config.read_text()) | {"offer_timeout": "1m"}
    changed["roles"]["eng"]["weight"] = 4
    cluster.config.write_text(json.dumps(changed))
    again = cluster.json("up")
    assert (again["started"], again["changed_settings"]) == (False, ["offer_timeout"])
    assert [role["role"] for role in again["changed_roles"]] == ["eng"]

    # A killed node's agent is gone if it was idle, and comes back with the node.
    cluster.kill_node("node-2")
    cluster.until_agent("node-2", "gone")
    cluster.add_node("node-2")
    assert cluster.until_agent("node-2", "active")["id"] == ids["node-2"]

    # When Ray drains the node, its agent leaves.
    cluster.drain_node("node-2", notice_seconds=60)
    cluster.until_agent("node-2", "gone")

    # After a power cut the home is stale, and `up` starts afresh with the stored state.
    # A job that was running starts again.
    work = ("--shape", "cpus:1", "--count", "1", "--duration", "1h", "--start", "+1h")
    cluster.json("book", "create", "later", "--role", "lab", *work)
    notice, starts = cluster.directory / "notice", cluster.directory / "starts"
    script = (
        f"trap 'touch {notice}; exit' TERM; setsid -f sleep 300; echo >>{starts}; sleep 300 & wait"
    )
    cluster.ok("run", "--detach", "--", "sh", "-c", script)
    cluster.until(starts.exists)
    old_directory = Path(cluster.record.ray_directory)
    for name in ids:  # Otherwise the supervisor could live to see the job end.
        cluster.freeze_node(name)
    kill_trees(everything_in(cluster))
    cluster.up()
    assert not old_directory.exists()
    assert {name: agent["id"] for name, agent in cluster.agents().items()} == ids
    assert {agent["state"] for agent in cluster.agents().values()} == {"active"}
    weights = {role["role"]: role["weight"] for role in cluster.json("roles")["roles"]}
    assert (weights["eng"], weights["ops"]) == (4, 7)
    assert cluster.json("book", "show", "later")["state"] == "pending"
    cluster.until(lambda: starts.read_text() == "\n\n")

    # `down` gives tasks notice, and ends even what has left its task.
    assert not notice.exists()
    processes, directory = everything_in(cluster), Path(cluster.record.ray_directory)
    cluster.ok("down")
    assert notice.exists()
    assert not any(process.alive for process in processes)
    assert not directory.exists()
    assert not list(cluster.home.state.glob("*.db-wal"))
    assert "no cluster is up" in cluster.refused("status")
