"""An operator's day, on the shared cluster."""

import csv
import json
import re
from datetime import date, timedelta

import pytest


@pytest.mark.shows("operations.md#roles")
def test_roles(user, commands):
    def role(name):
        found = next(role for role in user.json("roles")["roles"] if role["role"] == name)
        return found["weight"], found["guarantee"], found["limit"]

    *changes, reset = commands
    user.type_all(changes)
    assert role("eng/ads") == (2, {"cpus": 50}, {})
    user.type(reset)
    user.run("prorata role reset eng; prorata role set eng/ads --weight 1")
    assert role("eng/ads") == (1, {}, {})


@pytest.mark.shows("operations.md#draining")
def test_draining(user, commands):
    states = []
    for command in commands:
        user.type(command)
        states += [agent["state"] for agent in user.json("agents") if agent["name"] == "node-2"]
    assert (states[0], states[-1]) == ("drained", "active")


@pytest.mark.shows("bad-nodes.md")
def test_a_node_that_fails_its_jobs_is_named(user, commands):
    work = "case $PRORATA_AGENT_ID in node-2*) exit 127; esac; sleep 0.2"
    job = user.submit(f"--resource slot:1 --replicas 5000 -- sh -c '{work}'")
    # Enough of the pause must be left, since after it the line says that the node is on trial.
    user.until("prorata status 2>&1 | grep -E 'and not elsewhere.* again in ([0-9]{2}s|[0-9]+m)'")
    user.type_all(commands)
    user.run(f"prorata kill {job}; prorata agents resume node-2")


@pytest.mark.shows("security.md#principals", "security.md#the-audit-log")
def test_a_principal_comes_and_goes_and_the_audit_log_has_it(user, sections):
    (add, *changes), [audit] = sections
    token = re.search(r"^\S{16,}$", user.type(add), re.M)[0]
    job = user.run(f"PRORATA_TOKEN={token} prorata run --detach -- sleep 600").strip()
    user.run(f"PRORATA_TOKEN=$(<~/.prorata/tokens/lee) prorata kill {job}")
    user.type(audit, {"7": job})
    user.type_all(changes)
    user.run(f"PRORATA_TOKEN={token} prorata whoami", exit_code=1)


@pytest.mark.shows("accounting.md")
def test_the_bill_and_a_replay(user, commands):
    job = user.submit("--role eng -- sleep 1")
    user.run(f"prorata wait {job}")
    user.write("today.yaml", "roles: {eng: {weight: 1}}")
    user.write("proposal.yaml", "roles: {eng: {weight: 2}}")
    month = {"2030-01-01": date.today() - timedelta(2), "2030-02-01": date.today() + timedelta(2)}
    assert "proposal.yaml" in user.type_all(commands, month | {"17": job})
    assert job in {row["job"] for row in csv.DictReader(user.read("january.csv").splitlines())}
    user.run("prorata role reset eng/ads; prorata role set eng/ads --weight 1")


@pytest.mark.shows("dashboard.md", "monitoring.md")
def test_the_dashboards_link_and_a_tasks_lines_in_the_log(user, commands):
    user.run("prorata run -- true")
    task = user.json("tasks --all")[-1]["id"]
    printed = user.type_all(commands, {"TASK_ID": task})
    assert ":5050/" in printed
    assert f"task {task} " in printed


@pytest.mark.shows("mesos.md")
def test_curl_lists_the_agents(user, commands):
    [curl] = commands
    assert len(json.loads(user.type(curl, plus="--silent"))["get_agents"]["agents"]) == 3
