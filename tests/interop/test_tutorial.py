"""The commands of docs/tutorial.md, read from the page and typed into one shell."""

import csv
import os
import re
import subprocess
from pathlib import Path

from aiohttp.test_utils import unused_port

from prorata_core.ray_glue import loopback
from tests.interop.test_ml import ROOT, Cluster, python_of

NEXT = "--- the next block ---"


def steps_of(page):
    """Each block of commands, with the lines that the page says it prints."""
    steps = []
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```$", page, re.M | re.S):
        assert language in ("sh", "text")
        if language == "sh":
            steps.append((text, []))
        else:
            steps[-1][1].extend(text.splitlines())
    return steps


def test_two_teams_go_from_up_to_a_bill():
    page = (ROOT / "docs" / "tutorial.md").read_text()
    # Other clusters on this machine may have the usual ports.
    page = page.replace("http_port:", "grpc_port: 0\nhttp_port:")
    steps = steps_of(page.replace("8265", str(unused_port())))
    script = f"echo '{NEXT}'\n".join(commands for commands, _ in steps)
    cluster = Cluster("ml")
    path = {"PATH": f"{Path(python_of('ml')).parent}{os.pathsep}{os.environ['PATH']}"}
    try:
        done = subprocess.run(
            ["bash", "-e", "-c", script],
            cwd=cluster.directory,
            env=cluster.environment | loopback.VARIABLES | path,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        bill = list(csv.DictReader((cluster.directory / "bill.csv").read_text().splitlines()))
    finally:
        cluster.close()
    for (_, expected), printed in zip(steps, done.stdout.split(NEXT), strict=True):
        assert [line for line in expected if line not in printed] == [], printed
    assert {row["owner"]: row["attempts"] for row in bill} == {"ann": "1", "bob": "6"}
    assert all(float(row["cpus_hours"]) >= 8 / 3600 for row in bill if row["owner"] == "bob")
