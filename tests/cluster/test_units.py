"""The systemd units, as systemd reads them. tests/hosts runs their commands."""

import shutil
import subprocess
from pathlib import Path

import pytest

UNITS = Path(__file__).parents[2] / "systemd"


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize("role", ["head", "worker"])
def test_systemd_finds_nothing_wrong(role):
    command = ["systemd-analyze", "verify", UNITS / f"prorata-{role}.service"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0
    assert "prorata" not in result.stdout + result.stderr
