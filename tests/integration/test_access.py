"""A job's checkpoint and outputs through `down` and `up`, on a real cluster."""

import pytest

from tests.integration.conftest import Cluster

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]

SCRIPT = """cp "$PRORATA_CHECKPOINT_DIR/saved" out && exit
    trap 'cp note "$PRORATA_CHECKPOINT_DIR/saved"; exit' TERM; touch up
    while :; do sleep 0.1; done"""


def test_what_a_job_saves_at_down_it_finds_after_up(tmp_path):
    with Cluster({"principals": {"ann": {"roles": ["a"]}}}) as cluster:

        def ann(*arguments):
            done = cluster.prorata(*arguments, PRORATA_TOKEN=cluster.endpoint("ann").token)
            assert done.returncode == 0, done.stderr
            return done.stdout.strip()

        assert ann("shell", "--", "sh", "-c", "echo $PRORATA_JOB_ID") == "1"
        job = ann("run", "-d", "--service", "--output", "out", "--", "sh", "-c", SCRIPT)
        ann("service", job, "--wait")
        ann("exec", job, "--", "sh", "-c", "until [ -e up ]; do sleep 0.1; done; echo kept >note")
        cluster.ok("down")
        cluster.up()
        ann("logs", job, "--follow")
        ann("cp", f"{job}:out", str(tmp_path))
        assert (tmp_path / "out").read_text() == "kept\n"
