"""A layer with this machine's Python, in the place of an image that would have to be fetched."""

import io
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

_UNNEEDED = re.compile(
    r".*/(tests?|idlelib|\w*mypy\w*|playwright|pip|config-3[^/]*|jars)|.*opt-.\.pyc"
)


def python_layer(*packages):
    """`packages` are directories that go into its site-packages."""
    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    linked = subprocess.run(
        ["ldd", python, "/bin/bash", *library.glob("lib-dynload/*.so"), *_binaries(packages)],
        capture_output=True,
        text=True,
    )
    shared = set(re.findall(r"(/\S+) \(0x", linked.stdout))
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", dereference=True) as archive:
        for path in python, "/bin/bash", *(each for each in shared if "site-packages" not in each):
            archive.add(path)
        for entry in library.iterdir():
            if entry.name != "site-packages":
                archive.add(entry, filter=_needed)
        for entry in (entry for directory in packages for entry in Path(directory).iterdir()):
            if entry.suffix != ".pth":
                archive.add(entry, f"{library}/site-packages/{entry.name}", filter=_needed)
        for name in "python", "python3":
            link = tarfile.TarInfo(f"usr/local/bin/{name}")
            link.type, link.linkname = tarfile.SYMTYPE, str(python)
            archive.addfile(link)
    return packed.getvalue()


def _binaries(packages):
    return [each for directory in packages for each in Path(directory).glob("**/*.so")]


def _needed(entry):
    return None if _UNNEEDED.fullmatch(entry.name) else entry
