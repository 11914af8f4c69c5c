"""Other versions of prorata, each as a directory for PYTHONPATH."""

import shutil
import subprocess
from pathlib import Path

import prorata_core

FIRST_RELEASE = "c6d788e"
NEXT_VERSION = "99.0.0"


def build_first_release(directory: Path) -> Path:
    """From git's history, so the checkout must not be shallow."""
    source, site = directory / "source", directory / "site"
    source.mkdir()
    site.mkdir()
    root = Path(__file__).parents[2]
    archive = subprocess.check_output(["git", "-C", root, "archive", FIRST_RELEASE])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    for package in source.glob("*/prorata_*"):
        package.rename(site / package.name)
    return site


def build_next_release(directory: Path) -> Path:
    """This code under a later number."""
    core = directory / "prorata_core"
    shutil.copytree(Path(prorata_core.__file__).parent, core)
    (core / "__init__.py").write_text(f'__version__ = "{NEXT_VERSION}"\n')
    return directory
