"""A running cluster is backed up, and put back."""

import shutil


def test_a_backup_runs_in_its_own_home_and_in_an_empty_one(new_cluster, tmp_path):
    cluster, backup = new_cluster({"agent": {"kill_grace": "1s"}}), str(tmp_path / "backup")
    (cluster.directory / "project").mkdir()
    (cluster.directory / "project" / "input").write_text("shipped\n")
    script = (
        f"echo >> {tmp_path}/starts; until [ -e {tmp_path}/go ]; do sleep 0.05; done; cat input"
    )
    job = cluster.ok(
        "run", "--detach", "--working-dir", "project", "--", "sh", "-c", script
    ).strip()
    cluster.until((tmp_path / "starts").exists)
    cluster.ok("backup", backup)
    token = cluster.home.token_file.read_text()
    assert "prorata down" in cluster.refused("restore", backup)

    (tmp_path / "go").touch()
    cluster.ok("wait", job)
    cluster.ok("down")
    cluster.up()
    ids = [int(job), int(cluster.ok("run", "--detach", "--", "true"))]

    for starts, lose_home in enumerate((False, True), 2):
        cluster.ok("down")
        if lose_home:
            shutil.rmtree(cluster.home.path)
        assert "1 job had not ended" in cluster.ok("restore", backup)
        cluster.up()
        cluster.ok("wait", job)
        logs = cluster.prorata("logs", job)
        # The first attempt's output went with the home.
        assert (logs.returncode, logs.stdout.endswith("shipped\n")) == (lose_home, True)
        assert (tmp_path / "starts").read_text() == "\n" * starts
        assert cluster.home.token_file.read_text() == token
        ids.append(int(cluster.ok("run", "--detach", "--", "true")))
    assert ids[:3] == [1, 2, 3]
    assert ids[3] > 3
