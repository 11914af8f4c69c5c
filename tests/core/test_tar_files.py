"""An archive is not trusted to stay inside the copy."""

import io
import os
import tarfile
from pathlib import PurePosixPath

import pytest

from prorata_core.errors import Invalid
from prorata_core.tar_files import unpack


@pytest.mark.parametrize(
    "entries",
    [
        [("out/../escaped", tarfile.REGTYPE)],
        [("out/link", tarfile.SYMTYPE), ("out/link/escaped", tarfile.REGTYPE)],
        [("out/link", tarfile.SYMTYPE), ("out/link", tarfile.DIRTYPE)],
        [("out/link", tarfile.LNKTYPE)],
        [("out/device", tarfile.CHRTYPE)],
    ],
)
def test_nothing_is_written_outside(tmp_path, entries):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, kind in [("out", tarfile.DIRTYPE), *entries]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, str(tmp_path)
            archive.addfile(entry)
    with pytest.raises((Invalid, FileExistsError)):
        unpack(file, PurePosixPath("out"), tmp_path / "copy")
    assert os.listdir(tmp_path) == ["copy"]
