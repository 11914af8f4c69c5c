"""The requests of Ray's `JobSubmissionClient`, for tests that run without Ray."""

import contextlib
import io
import json
import zipfile

import aiohttp


class Refused(Exception):
    """Its text is the status and the body."""


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


def wheel_name(name, version):
    return f"{name}-{version}-py3-none-any.whl"


def wheel_files(name, version):
    info = f"{name}-{version}.dist-info"
    return {
        f"{name}.py": f"VERSION = {version!r}",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }


class RayJobs:
    def __init__(self, master, principal):
        self._url = f"http://127.0.0.1:{master.http_port}/api"
        self._headers = {"Authorization": f"Bearer {master.token(principal)}"}

    async def call(self, method, path, **options):
        url = self._url + path
        async with aiohttp.request(method, url, headers=self._headers, **options) as response:
            if response.status != 200:
                raise Refused(f"{response.status} {await response.text()}")
            return json.loads(await response.read())

    async def upload(self, name, files):
        await self.call("PUT", f"/packages/gcs/{name}", data=io.BytesIO(zipped(files)))
        return f"gcs://{name}"

    async def submit(self, entrypoint="true", submission_id=None, **fields):
        body = {"entrypoint": entrypoint, "submission_id": submission_id} | fields
        return (await self.call("POST", "/jobs/", json=body))["submission_id"]

    async def info(self, submission_id):
        return await self.call("GET", f"/jobs/{submission_id}")

    async def ids(self):
        return [job["submission_id"] for job in await self.call("GET", "/jobs/")]

    @contextlib.asynccontextmanager
    async def tail(self, submission_id):
        async with (
            aiohttp.ClientSession(headers=self._headers) as session,
            session.ws_connect(f"{self._url}/jobs/{submission_id}/logs/tail") as socket,
        ):
            yield socket

    async def follow(self, submission_id):
        """The job's own output, once it has ended."""
        async with self.tail(submission_id) as socket:
            texts = [message.data async for message in socket]
        assert socket.close_code == aiohttp.WSCloseCode.OK
        return "".join(text for text in texts if not text.startswith("prorata: job "))
