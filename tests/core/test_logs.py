import subprocess
import sys
from pathlib import Path

from tests.small_disk import SmallDisk

SCRIPT = """
import logging, pathlib, sys
from prorata_core.logs import log_to
from tests.small_disk import filled

disk, log = pathlib.Path(sys.argv[1]), logging.getLogger("prorata")
log_to(disk / "logs" / "master.log")
with filled(disk):
    for _ in range(100):
        log.info("lost" * 250)
for _ in range(5000):
    log.info("kept" * 250)
log.info("last")
"""


def test_a_log_keeps_to_its_share_of_a_small_disk_and_is_quiet_on_a_full_one(tmp_path):
    with SmallDisk(tmp_path, "16m") as disk:
        command = [*disk.entering, sys.executable, "-c", SCRIPT, tmp_path]
        result = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])
        assert (result.returncode, result.stderr) == (0, b"")
        assert sum(path.stat().st_size for path in (disk.outside / "logs").iterdir()) < 300_000
        assert (disk.outside / "logs" / "master.log").read_text().endswith("last\n")
