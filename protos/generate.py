"""Rebuild prorata_core.wire from the .proto files or, with --check, fail if it is stale."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PROTOS = Path(__file__).resolve().parent
WIRE = PROTOS.parent / "core" / "prorata_core" / "wire"

# protoc names modules after the .proto path. Only Python names move; wire names stay.
_MODULE_NAME = re.compile(r"\bprorata\.v1(?=\.\w+_pb2| import )|\bprorata(?= import v1)")


def generate() -> dict[str, str]:
    sources = sorted(PROTOS.rglob("*.proto"))
    serviceless = {f"{p.stem}_pb2_grpc" for p in sources if "\nservice " not in p.read_text()}
    with tempfile.TemporaryDirectory() as out:
        outputs = [f"--{plugin}_out={out}" for plugin in ("python", "grpc_python")]
        outputs += [f"--{plugin}_out=quiet:{out}" for plugin in ("mypy", "mypy_grpc")]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", *outputs, *sources],
            env={"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}"},
            check=True,
        )
        return {
            path.name: _MODULE_NAME.sub("prorata_core.wire", path.read_text())
            for path in Path(out).rglob("*_pb2*")
            if path.stem not in serviceless
        }


def main() -> None:
    fresh = generate()
    committed = {path.name: path.read_text() for path in WIRE.glob("*_pb2*")}
    stale = sorted(name for name in fresh | committed if fresh.get(name) != committed.get(name))
    if stale and "--check" in sys.argv:
        sys.exit(f"stale generated code: {', '.join(stale)}; run `make protos`")
    for name in stale:
        if name in fresh:
            (WIRE / name).write_text(fresh[name])
        else:
            (WIRE / name).unlink()


if __name__ == "__main__":
    main()
