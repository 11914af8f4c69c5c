"""Run by each Python that a Ray job's wrapper starts, since only it knows that it is the driver.

It tells `ray.init` to start workers with this same Python, and in a service it tells Ray Serve its
port. It may import only the standard library.
"""

import contextlib
import importlib
import json
import os
import shlex
import sys

_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def _name_this_python_for_workers() -> None:
    config = json.loads(os.environ.get(_CONFIG, "{}"))
    runtime_env = config.setdefault("runtime_env", {})
    runtime_env.pop("py_executable", None)
    if sys.prefix != os.environ.get("PRORATA_RAY_PREFIX", sys.prefix):
        runtime_env["py_executable"] = shlex.quote(sys.executable)
    os.environ[_CONFIG] = json.dumps(config)


def _give_serve_its_port() -> None:
    if port := os.environ.get("PRORATA_SERVE_PORT"):
        sys.meta_path.insert(0, importlib.import_module("prorata_serve_port").Finder(int(port)))


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, this)


_name_this_python_for_workers()
_give_serve_its_port()
_run_the_one_that_this_hides()
