import asyncio
import gzip
import io
import stat
import tarfile
import zipfile

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from prorata_agent.sandboxes import unpacking
from prorata_core.errors import Invalid, OverLimit
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders

LINK = stat.S_IFLNK | 0o777


def zipped(*members):
    """Each is a name, its content and its mode."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content, mode in members:
            info = zipfile.ZipInfo(name)
            info.external_attr, info.compress_type = mode << 16, zipfile.ZIP_DEFLATED
            archive.writestr(info, content)
    return buffer.getvalue()


def tarred(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content, mode in members:
            info = tarfile.TarInfo(name)
            if mode == LINK:
                info.type, info.linkname = tarfile.SYMTYPE, content
            else:
                info.mode, info.size = mode, len(content)
            archive.addfile(info, io.BytesIO(content.encode()))
    return buffer.getvalue()


async def test_shipped_files_are_there_before_the_command_starts(site):
    archive = zipped(("bin/run", "#!/bin/sh\ncat deep/note", 0o755), ("run", "bin/run", LINK))
    files = [{"path": "deep/note", "data": b"hello"}, {"data": archive, "extract": True}]
    await site.run("task", {"value": "./run", "files": files})
    assert await site.read("task") == "hello"

    for number, file in enumerate([{"path": "../x"}, {"data": b"not a zip", "extract": True}]):
        status = await site.run(f"bad-{number}", {"value": "true", "files": [file]})
        assert (site.states(f"bad-{number}"), "cannot put" in status.message) == (["FAILED"], True)


@pytest.mark.parametrize(("name", "pack"), [("a.zip", zipped), ("a.tar.gz", tarred)])
def test_no_archive_writes_outside_the_sandbox(tmp_path, name, pack):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "kept").write_text("as it was")

    def unpack(*members):
        sandbox = tmp_path / f"sandbox-{len(list(tmp_path.iterdir()))}"
        sandbox.mkdir()
        (sandbox / name).write_bytes(pack(*members))
        unpacking.extract(sandbox, sandbox / name)

    for members in [
        [("../outside/kept", "changed", 0o644)],
        [(f"{outside}/kept", "changed", 0o644)],
        [("link", str(outside), LINK), ("link/kept", "changed", 0o644)],
        [("link", "../outside", LINK), ("link/new/file", "changed", 0o644)],
    ]:
        with pytest.raises(Invalid, match="into the sandbox"):
            unpack(*members)
    unpack(("link", f"{outside}/kept", LINK), ("./link", "replaces the link", 0o644))
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("kept", "as it was")]


def test_an_archive_that_would_explode_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "SHIPPED_UNPACKED_BYTES", 1 << 20)
    monkeypatch.setattr(unpacking, "FETCHED_UNPACKED_BYTES", 1 << 20)
    bomb = pb.SandboxFile(data=zipped(("zeros", bytes(2 << 20), 0)), extract=True)
    with pytest.raises(OverLimit, match="more than 1 MiB"):
        unpacking.write_files(tmp_path, [bomb])
    assert not list(tmp_path.iterdir())

    (tmp_path / "zeros.gz").write_bytes(gzip.compress(bytes(2 << 20)))
    with pytest.raises(OverLimit, match="more than 1 MiB"):
        unpacking.extract(tmp_path, tmp_path / "zeros.gz")


async def test_uris_are_fetched_and_a_stuck_download_can_be_killed(site, tmp_path):
    served = {"/app.tar.gz": tarred(("app/data", "1", 0o644)), "/my tool": b"#!/bin/sh\nprintf 2"}
    stuck = asyncio.Event()
    (tmp_path / "local.gz").write_bytes(gzip.compress(b"3"))

    async def serve(request):
        if request.path == "/stuck":
            stuck.set()
            await asyncio.Event().wait()
        body = served.get(request.path)
        return web.Response(body=body, status=200 if body else 404)

    async with RawTestServer(serve) as server:
        base = f"http://127.0.0.1:{server.port}"
        uris = [
            {"value": f"{base}/app.tar.gz?signature=x"},
            {"value": f"{base}/my%20tool", "executable": True},
            {"value": f"file://{tmp_path}/local.gz", "output_file": "in/three.gz"},
        ]
        await site.run("task", {"value": "cat app/data; './my tool'; cat in/three", "uris": uris})
        assert await site.read("task") == "123"

        for number, (uri, cause) in enumerate(
            [
                (
                    {"value": f"http://name:secret@127.0.0.1:{server.port}/none?secret"},
                    "answered 404",
                ),
                ({"value": f"{tmp_path}/none"}, "no such file"),
                (
                    {"value": f"{tmp_path}/local.gz", "output_file": "../x"},
                    "would leave the sandbox",
                ),
            ]
        ):
            status = await site.run(f"bad-{number}", {"value": "true", "uris": [uri]})
            assert (status.state, cause in status.message) == (pb.TASK_FAILED, True)
            assert "secret" not in status.message

        status = await site.run("hdfs", {"value": "true", "uris": [{"value": "hdfs:///data"}]})
        assert (status.state, "hdfs: URIs" in status.message) == (pb.TASK_ERROR, True)

        site.send(orders.launch("stuck", {"value": "true", "uris": [{"value": f"{base}/stuck"}]}))
        await stuck.wait()
        site.send(orders.kill("stuck"))
        assert (await site.ended("stuck")).reason == pb.TaskStatus.REASON_TASK_KILLED_DURING_LAUNCH
