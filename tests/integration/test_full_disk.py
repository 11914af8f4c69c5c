"""A cluster whose home is on a file system with no byte to spare."""

import json
import shutil
import urllib.error
import urllib.request

from tests.integration.conftest import Cluster, wait_until
from tests.small_disk import SmallDisk, filled


class ClusterOnSmallDisk(Cluster):
    def command(self, *arguments):
        return [*self.disk.entering, *super().command(*arguments)]

    def read(self, *arguments):
        return json.loads(self.ok(*arguments, "--json"))

    def start(self, *arguments):
        return self.ok("run", "--detach", *arguments).strip()


def health(url):
    try:
        with urllib.request.urlopen(f"{url}/health") as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def test_it_works_tells_the_truth_and_starts_again(request):
    cluster = ClusterOnSmallDisk({"agent": {"kill_grace": "1s"}})
    request.addfinalizer(cluster.close)
    cluster.home.path.mkdir()
    with SmallDisk(cluster.home.path, "64m") as cluster.disk:
        try:
            cluster.up()
            url = cluster.read("status")["master"]["url"]
            hog = cluster.start("--", "sh", "-c", "echo started; sleep 600")
            wait_until(lambda: cluster.ok("logs", hog))
            assert health(url) == 200

            with filled(cluster.disk.outside):
                wait_until(lambda: len(cluster.read("status")["problems"]) == 2)
                assert health(url) == 503
                assert "jobs.db is full" in cluster.prorata("status").stderr
                cluster.ok("role", "set", "eng", "--weight", "7")
                waiting = cluster.start("--role", "eng", "--cpus", "64", "--", "true")
                cluster.ok("kill", hog)
                assert cluster.prorata("wait", hog).returncode == 143
                cluster.ok("down")

            with filled(cluster.disk.outside, insistently=False):
                for _ in range(2):
                    cluster.ok("down")
                    cluster.up()
                url = cluster.read("status")["master"]["url"]
                assert cluster.prorata("wait", hog).returncode == 143
                assert "eng" in cluster.ok("roles")
                cluster.ok("kill", waiting)
                assert health(url) == 503

            wait_until(lambda: health(url) == 200)
            assert cluster.ok("run", "--", "echo", "well") == "well\n"
        finally:
            cluster.prorata("down")


def test_no_job_takes_a_small_disk_from_the_others(request):
    cluster = ClusterOnSmallDisk(resources="cpus:4")
    request.addfinalizer(cluster.close)
    cluster.home.path.mkdir()
    with SmallDisk(cluster.home.path, "64m") as cluster.disk:
        try:
            cluster.up()
            url = cluster.read("status")["master"]["url"]
            training = cluster.start("--", "sh", "-c", "echo epoch 1; sleep 600")

            loud = cluster.start("--", "sh", "-c", "echo first; yes | head -c 200M; echo last")
            cluster.ok("wait", loud)
            logs = cluster.prorata("logs", loud)
            assert (logs.returncode, logs.stdout[:6], logs.stdout[-5:]) == (1, "first\n", "last\n")
            assert "bytes of output were not kept here]" in logs.stdout
            assert "is incomplete" in logs.stderr

            cut = cluster.prorata("run", "--", "sh", "-c", "yes | head -c 200M")
            assert (cut.returncode, "is incomplete" in cut.stderr) == (1, True)

            greedy = cluster.prorata("run", "--", "sh", "-c", "head -c 200M /dev/zero > file")
            assert "job 4 failed" in greedy.stderr
            assert "disk" in greedy.stderr.splitlines()[-1]
            # Together these are more than the disk holds. The agent keeps an eighth of it free.
            for _ in range(9):
                wait_until(lambda: shutil.disk_usage(cluster.disk.outside).free >= 8 << 20)
                cluster.ok("run", "--", "sh", "-c", "head -c 7M /dev/zero > file")

            wait_until(lambda: health(url) == 200)
            assert cluster.ok("logs", training) == "epoch 1\n"
            assert cluster.read("jobs", training)["restarts"] == 0
            cluster.ok("kill", training)
        finally:
            cluster.prorata("down")
