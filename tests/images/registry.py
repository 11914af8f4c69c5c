"""Debian's docker-registry on loopback, and images that are built here and pushed to it."""

import base64
import gzip
import hashlib
import io
import json
import platform
import socket
import subprocess
import tarfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

# The password is "secret". The registry reads only bcrypt.
_ANN = "ann:$2b$04$wePK.rBWiNMDf2H6ZDG3Qu7Ru.fIJ7FRCBftRGffOa5nyPwNyfb6y"
_LOGIN = base64.b64encode(b"ann:secret").decode()
_TYPE = "application/vnd.oci.image"
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


class Registry:
    def __init__(self, directory, *, private=False):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.log = directory / "log"
        self.auth_file = directory / "auth.json"
        self.auth_file.write_text(json.dumps({"auths": {self.address: {"auth": _LOGIN}}}))
        (directory / "users").write_text(_ANN)
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(directory / "data")}},
            "http": {"addr": self.address},
        }
        if private:
            settings["auth"] = {"htpasswd": {"realm": "test", "path": str(directory / "users")}}
        (directory / "settings.yml").write_text(json.dumps(settings))
        with self.log.open("w") as log:
            command = ["docker-registry", "serve", directory / "settings.yml"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)
        while self._process.poll() is None:
            with suppress(OSError), self._request("GET", "/v2/"):
                return
            time.sleep(0.05)
        raise RuntimeError(self.log.read_text())

    def stop(self):
        self._process.kill()
        self._process.wait()

    def push(self, name, *layers, tag="latest", **config):
        """Each layer is a tar archive. Returns the image's reference."""
        digests = {"type": "layers", "diff_ids": [_digest(each) for each in layers]}
        described = {"architecture": _ARCHITECTURE, "os": "linux", "config": config}
        manifest = {
            "schemaVersion": 2,
            "config": self._blob(
                name, "config.v1+json", json.dumps(described | {"rootfs": digests}).encode()
            ),
            "layers": [
                self._blob(name, "layer.v1.tar+gzip", gzip.compress(each, 0, mtime=0))
                for each in layers
            ],
        }
        body, kind = json.dumps(manifest).encode(), f"{_TYPE}.manifest.v1+json"
        self._request("PUT", f"/v2/{name}/manifests/{tag}", body, kind).close()
        return f"{self.address}/{name}"

    def _blob(self, name, kind, data):
        with self._request("POST", f"/v2/{name}/blobs/uploads/") as begun:
            place = begun.headers["Location"].partition(self.address)[2]
        self._request("PUT", f"{place}&digest={_digest(data)}", data).close()
        return {"mediaType": f"{_TYPE}.{kind}", "digest": _digest(data), "size": len(data)}

    def _request(self, method, path, body=None, kind="application/octet-stream"):
        headers = {"Authorization": f"Basic {_LOGIN}", "Content-Type": kind}
        request = urllib.request.Request(f"http://{self.address}{path}", body, headers, None)
        request.method = method
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)


def layer(files=None, links=None, modes=None, owner=0):
    """`files` are contents by path, and `links` are targets."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path, content in (files or {}).items():
            entry = tarfile.TarInfo(path)
            entry.size, entry.mode = len(content), (modes or {}).get(path, 0o755)
            entry.uid = entry.gid = owner
            archive.addfile(entry, io.BytesIO(content))
        for path, target in (links or {}).items():
            entry = tarfile.TarInfo(path)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            archive.addfile(entry)
    return packed.getvalue()


def busybox():
    names = subprocess.check_output(["/bin/busybox", "--list"], text=True).split()
    files = {"bin/busybox": Path("/bin/busybox").read_bytes(), "etc/passwd": b"root:x:0:0::/:\n"}
    return layer(files, {f"bin/{name}": "busybox" for name in names if name != "busybox"})


def _digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
