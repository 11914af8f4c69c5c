"""Puts a service's Ray Serve on the port that its job was granted, where it would take 8000.

Serve has no setting for its default port. This may import only the standard library.
"""

import functools
import importlib.util
import inspect
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULE = "ray.serve._private.api"
_USUAL_PORT = 8000


class Finder:
    """On `sys.meta_path`, it amends Serve's module as soon as that has been imported."""

    def __init__(self, port: int) -> None:
        self._port = port

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def load_and_amend(module: ModuleType) -> None:
            load(module)
            _amend(module, self._port)

        spec.loader.exec_module = load_and_amend
        return spec  # type: ignore[no-any-return]


def _amend(api: Any, port: int) -> None:
    if not (start := getattr(api, "_create_controller_and_proxy_refs", None)):
        print(f"warning: this Ray Serve keeps its port; give it port={port}", file=sys.stderr)
        return

    @functools.wraps(start)
    def start_on_own_port(*arguments: Any, **keywords: Any) -> Any:
        call = inspect.signature(start).bind(*arguments, **keywords)
        options = api.HTTPOptions.model_validate(call.arguments["http_options"] or {})
        if options.host is not None and options.port in (_USUAL_PORT, port):
            # On the job's other nodes, this port may be another job's.
            call.arguments["http_options"] = options.model_copy(
                update={"port": port, "location": None}
            )
            if call.arguments.get("proxy_location") not in ("Disabled", "NoServer"):
                call.arguments["proxy_location"] = "HeadOnly"
        return start(*call.args, **call.kwargs)

    api._create_controller_and_proxy_refs = start_on_own_port
