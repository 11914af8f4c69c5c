"""Principals change on a running cluster, and nobody's job notices."""

import json

import yaml


def test_up_adds_and_removes_principals_while_a_job_runs(new_cluster):
    team = {"ann": {"roles": ["a"]}, "bob": {"roles": ["b"]}}
    cluster = new_cluster({"principals": team}, resources="cpus:4;mem:4GiB")
    tokens = cluster.home.tokens

    def token_of(name):
        return {"PRORATA_TOKEN": (tokens / name).read_text().strip()}

    def up_with(principals):
        settings = yaml.safe_load(cluster.config.read_text()) | {"principals": principals}
        cluster.config.write_text(yaml.safe_dump(settings))
        return cluster.json("up", "--config", str(cluster.config))

    ann, bob = token_of("ann"), token_of("bob")
    job = cluster.ok("run", "--detach", "--", "sleep", "600", **bob).strip()
    cluster.until(lambda: cluster.json("jobs", job)["state"] == "running")

    # Ann's job, with no token of its own making, is Ann.
    attempts = f"prorata logs {job}; prorata kill {job}; prorata run --role b -- true; true"
    said = cluster.prorata("run", "--", "sh", "-c", attempts, **ann).stderr
    assert said.count(f"ann has no job '{job}'") == 2, said
    assert "ann may not use the role b" in said

    changed = up_with({"bob": team["bob"], "cy": {"roles": ["c"]}})
    assert (changed["started"], changed["changed_settings"]) == (False, [])
    assert "revoked" in cluster.refused("jobs", **ann)
    assert json.loads(cluster.ok("whoami", "--json", **token_of("cy")))["roles"] == ["c"]

    up_with(team)
    assert "revoked" in cluster.refused("jobs", **ann)
    cluster.ok("jobs", **token_of("ann"))
    after = cluster.json("jobs", job)
    assert (after["state"], after["restarts"]) == ("running", 0)
