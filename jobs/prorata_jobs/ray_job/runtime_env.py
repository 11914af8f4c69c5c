"""Setting up, on each replica, the `runtime_env` of a job that came through Ray's Jobs API.

Ray would do it only for workers, and only from packages in its own store.
"""

import importlib.util
import json
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from prorata_core.errors import Invalid
from prorata_core.queue_link import RAY_CONFIG_VARIABLE
from prorata_jobs.core.ray_packages import MODULES_DIRECTORY, is_remote, package_name

# Each node has its own directories, so workers are told of them through this variable.
_MODULE_PATH = "PRORATA_MODULE_PATH"
_UNSET_VARIABLE = re.compile(r"\$\{[A-Z0-9_]+\}")
_LEFT_TO_RAY = ("worker_process_setup_hook", "config")
_FETCHER = "prorata_core.ray_glue.private_packages"
_SETUP_SECONDS = 600
_PIP_OPTIONS = ("--disable-pip-version-check", "--no-cache-dir")
_LINES_SHOWN = 15


class RuntimeEnv:
    def __init__(self, config: Mapping[str, Any], directory: Path) -> None:
        """All that it installs goes into `directory`."""
        self._fields: Mapping[str, Any] = config.get("runtime_env", {})
        self._metadata: Mapping[str, str] = config.get("metadata", {})
        self._variables: Mapping[str, str] = self._fields.get("env_vars", {})
        self._directory = directory
        self.prefix = sys.prefix
        self.python = sys.executable

    @staticmethod
    def of_this_job(directory: Path) -> "RuntimeEnv | None":
        config = os.environ.pop(RAY_CONFIG_VARIABLE, None)
        return RuntimeEnv(json.loads(config), directory) if config else None

    def set_up(self) -> None:
        """Afterwards, `python` and `prefix` are those in which the job runs."""
        self._directory.mkdir(parents=True, exist_ok=True)
        os.environ["RAY_RUNTIME_ENV_CREATE_WORKING_DIR"] = os.getcwd()
        if is_remote(uri := self._fields.get("working_dir", "")):
            for entry in list(self._fetch(uri).iterdir()):
                shutil.move(entry, ".")
        uris = dict.fromkeys(self._fields.get("py_modules", ()))
        modules = [
            self._fetch(uri) if is_remote(uri) else Path(MODULES_DIRECTORY, package_name(uri))
            for uri in uris
        ]
        # The environment's own directory is named for programs whose first line is another Python.
        installed = [self._install(self._fields["pip"])] if "pip" in self._fields else []
        paths = [*map(self._unpack, modules), os.getcwd(), *installed]
        if not all(map(is_remote, uris)):
            shutil.rmtree(MODULES_DIRECTORY)
        os.environ[_MODULE_PATH] = os.pathsep.join(paths)

    def remove(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def for_driver(self) -> dict[str, str]:
        variables = {name: _expanded(value) for name, value in self._with_modules().items()}
        if "PATH" in variables:
            variables["PATH"] = os.path.dirname(self.python) + os.pathsep + variables["PATH"]
        return variables

    def job_config(self, variables: Mapping[str, str]) -> dict[str, Any]:
        """What `ray.init` is given for the workers, who also get `variables`."""
        fields = {name: self._fields[name] for name in _LEFT_TO_RAY if name in self._fields}
        fields["env_vars"] = {**variables, **self._with_modules()}
        return {"runtime_env": fields, "metadata": self._metadata}

    def _with_modules(self) -> dict[str, str]:
        given = self._variables.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        path = os.pathsep.join(filter(None, [f"${{{_MODULE_PATH}}}", given]))
        return {**self._variables, "PYTHONPATH": path}

    def _fetch(self, uri: str) -> Path:
        directory = tempfile.mkdtemp(dir=self._directory)
        self._run(f"fetching {uri}", ["-m", _FETCHER, uri, directory])
        return next(Path(directory).iterdir())

    def _unpack(self, package: Path) -> str:
        if package.is_dir():
            return str(package)
        package, target = package.absolute(), self._directory / f"{package.name}.d"
        if package.suffix == ".whl":
            self._pip("install", *_PIP_OPTIONS, "--target", str(target), str(package))
        else:
            unzip = ["-m", "zipfile", "-e", str(package), str(target)]
            self._run(f"unpacking {package.name}", unzip)
        return str(target)

    def _install(self, pip: Mapping[str, Any]) -> str:
        """Into a new environment that also sees this one's packages. Returns where they went."""
        self.prefix = str(self._directory / "venv")
        self.python = f"{self.prefix}/bin/python"
        venv.create(self.prefix, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
        packages = sysconfig.get_path("purelib", "venv", {"base": self.prefix})
        inherited = [*site.getsitepackages(), site.getusersitepackages()]
        lines = (f"import site; site.addsitedir({d!r})\n" for d in inherited if d in sys.path)
        Path(packages, "inherited.pth").write_text("".join(lines))
        if version := pip.get("pip_version"):
            self._pip("install", *_PIP_OPTIONS, f"pip{version}")
        (requirements := self._directory / "requirements.txt").write_text(
            "\n".join(pip["packages"])
        )
        self._pip("install", "-r", str(requirements), *pip.get("pip_install_options", _PIP_OPTIONS))
        if pip.get("pip_check"):
            self._pip("check")
        if any(Path(packages).glob("ray-*.dist-info")):
            raise Invalid("runtime_env: pip has installed another Ray; drop it, or its version")
        return packages

    def _pip(self, *arguments: str) -> None:
        self._run(f"pip {arguments[0]}", ["-m", "pip", *arguments])

    def _run(self, what: str, arguments: Sequence[str]) -> None:
        seconds = self._fields.get("config", {}).get("setup_timeout_seconds", _SETUP_SECONDS)
        try:
            done = subprocess.run(
                [self.python, "-P", *arguments],
                env=os.environ | {name: _expanded(text) for name, text in self._variables.items()},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=seconds if seconds > 0 else None,
            )
        except subprocess.TimeoutExpired:
            raise Invalid(
                f"runtime_env: {what} took more than {seconds} s; "
                "raise config.setup_timeout_seconds"
            ) from None
        if done.returncode:
            said = "\n".join(done.stdout.splitlines()[-_LINES_SHOWN:])
            raise Invalid(f"runtime_env: {what} failed:\n{said}")


def _expanded(value: str) -> str:
    """As Ray expands it for the workers."""
    return _UNSET_VARIABLE.sub("", os.path.expandvars(value))
