"""`python -m prorata_core.ray_glue.private_packages URI DIRECTORY` fetches a package as Ray does.

It leaves one entry in the directory: the unpacked archive, or the wheel.
"""

import asyncio
import sys
import tempfile
from pathlib import Path

from ray._private.runtime_env.packaging import download_and_unpack_package


def main(uri: str, directory: str) -> None:
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        fetched = Path(asyncio.run(download_and_unpack_package(uri, scratch)))
        fetched.rename(Path(directory, fetched.name))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:  # Each protocol's library has errors of its own.
        sys.exit(f"{type(error).__name__}: {error}")
