"""A real cluster moves to PostgreSQL, gains a standby, and moves back, as the manual says."""

import json

import psutil

from tests.postgres import PASSWORD


def test_a_cluster_moves_to_postgresql_and_back(new_cluster, postgres, store_url, tmp_path):
    cluster, backup = new_cluster({"agent": {"kill_grace": "1s"}}), str(tmp_path / "backup")
    first = json.loads(cluster.config.read_text())

    def restart(*, move, **settings):
        cluster.ok("down")
        cluster.config.write_text(json.dumps(first | settings))
        if move:
            assert "prorata backup" in cluster.refused("up")
            cluster.ok("backup", backup)
            cluster.ok("restore", backup)
        cluster.up()

    (cluster.directory / "project").mkdir()
    (cluster.directory / "project" / "input").write_text("shipped\n")
    script = f"echo >>{tmp_path}/starts; until [ -e {tmp_path}/go ]; do sleep 0.1; done; cat input"
    job = cluster.ok("run", "-d", "--working-dir", "project", "--", "sh", "-c", script).strip()
    starts = tmp_path / "starts"
    cluster.until(starts.exists)

    restart(move=True, store=store_url.secret)
    cluster.until(lambda: starts.read_text() == 2 * "\n")
    postgres.stop()
    cluster.until(lambda: "cannot use" in (cluster.home.logs / "master.log").read_text())
    postgres.start()
    assert PASSWORD not in cluster.ok("run", "--", "env")
    assert starts.read_text() == 2 * "\n"

    restart(move=False, store=store_url.secret, masters=["127.0.0.1", "127.0.0.2"])
    cluster.until(lambda: starts.read_text() == 3 * "\n")
    assert "127.0.0.2 (ready)" in cluster.ok("status")
    leader = psutil.Process(cluster.json("status")["master"]["pid"])
    leader.terminate()
    assert cluster.ok("run", "--", "echo", "again") == "again\n"
    assert cluster.json("status")["master"]["address"].startswith("127.0.0.2:")
    leader = psutil.Process(cluster.json("status")["master"]["pid"])

    restart(move=True)
    assert not leader.is_running()
    (tmp_path / "go").touch()
    cluster.ok("wait", job)
    assert starts.read_text() == 4 * "\n"
    assert cluster.prorata("logs", job).stdout.endswith("shipped\n")
    assert not [log for log in cluster.home.logs.glob("*.log") if PASSWORD in log.read_text()]
