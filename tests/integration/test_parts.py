"""One principal floods a real cluster at its real limits, and another carries on."""

import json
from collections import Counter


def test_a_flood_takes_neither_anothers_room_nor_history_nor_share(new_cluster):
    team = {"ann": {"roles": ["eng"]}, "bob": {"roles": ["eng/ads"]}}
    cluster = new_cluster({"principals": team}, resources="cpus:8;mem:4GiB")
    ann, bob = (
        {"PRORATA_TOKEN": (cluster.home.tokens / name).read_text().strip()} for name in team
    )

    def submit(who, *options, command=("sleep", "600")):
        return cluster.ok("run", "--detach", "--mem", "64", *options, "--", *command, **who).strip()

    def write_jobs(name, jobs):
        (path := cluster.config.parent / name).write_text(json.dumps({"jobs": jobs}))
        return str(path)

    earlier = submit(bob, command=["true"])
    cluster.until(lambda: cluster.json("jobs", earlier)["state"] == "succeeded")

    unrunnable = {"command": "true", "replicas": 10_000, "cpus": 99, "mem": 64}
    flood = write_jobs("flood.yaml", {f"j{number}": unrunnable for number in range(200)})
    cluster.ok("submit", flood, **ann)
    said = cluster.refused("run", "--detach", "--", "true", **ann)
    assert "would have 2,000,001, and its part of the 4,000,000 that all share is 2,000,000" in said
    cluster.ok("run", "--", "true", **bob)
    cluster.ok("kill", "--owner", "ann", **ann)
    assert cluster.json("jobs", earlier)["state"] == "succeeded"

    blocker = submit({}, "--cpus", "8")
    cluster.until(lambda: cluster.json("jobs", blocker)["state"] == "running")
    small = {"command": "sleep 600", "replicas": 8, "cpus": 1, "mem": 64}
    spread = {f"j{number}": small | {"role": f"eng/x{number}"} for number in range(18)}
    cluster.ok("submit", write_jobs("spread.yaml", spread), **ann)
    submit(bob, "--replicas", "8", "--cpus", "1")
    cluster.ok("kill", blocker)

    def held():
        running = Counter()
        for job in cluster.json("jobs"):
            running[job["owner"]] += job["running"]
        return running["ann"], running["bob"]

    cluster.until(lambda: sum(held()) == 8)
    assert held() == (4, 4)
