"""Python callables as tasks: there as files in the sandbox, and back as the task's result."""

import functools
import pickle
import sys
import sysconfig
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from types import ModuleType

from prorata_core import limits
from prorata_core.errors import Invalid, ProrataError
from prorata_core.wire import common_pb2 as pb

MAIN_FILE = ".prorata-main.py"
CALL_FILE = ".prorata-call"
RESULT_FILE = ".prorata-result"


class TaskFailed(ProrataError):
    """A task has no result. If its callable raised, `traceback` is the text that it printed."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback
        if traceback:
            self.add_note(traceback.rstrip())


def command_for(function: Callable[[], object]) -> pb.CommandInfo:
    return pb.CommandInfo(
        value=f'exec "$PRORATA_PYTHON" {MAIN_FILE} {CALL_FILE} {RESULT_FILE} {limits.RESULT_BYTES}',
        files=[
            pb.SandboxFile(path=MAIN_FILE, data=_main_source()),
            pb.SandboxFile(path=CALL_FILE, data=pickled(function)),
        ],
        result_file=RESULT_FILE,
    )


def pickled(thing: object) -> bytes:
    """`thing`, with the code of its module unless that is installed, since agents lack it."""
    import cloudpickle  # slow to import, and most users of the SDK never need it

    module = _uninstalled_module(thing)
    ours = module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
    if ours:
        cloudpickle.register_pickle_by_value(module)
    try:
        data: bytes = cloudpickle.dumps(thing)
    except (pickle.PicklingError, TypeError) as error:
        raise Invalid(
            f"cannot send it to another process: {error}; "
            "have it refer only to plain data, and open files and connections once it runs"
        ) from error
    finally:
        if ours:
            cloudpickle.unregister_pickle_by_value(module)
    return data


def _uninstalled_module(thing: object) -> ModuleType | None:
    while isinstance(thing, functools.partial):
        thing = thing.func
    module = sys.modules.get(getattr(thing, "__module__", None) or "")
    if module is None or module.__name__.startswith("prorata_"):
        return None
    file = getattr(module, "__file__", None)
    return module if file and not _is_installed(file) else None


@functools.lru_cache(maxsize=256)
def _is_installed(file: str) -> bool:
    path = Path(file)
    in_library = path.is_relative_to(sysconfig.get_path("stdlib"))
    return in_library or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@functools.cache
def _main_source() -> bytes:
    return resources.files("prorata_sdk").joinpath("callable_main.py").read_bytes()
