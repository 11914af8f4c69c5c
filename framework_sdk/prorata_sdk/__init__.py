"""Write a framework or a provider, or operate a cluster, from Python."""

import importlib
from typing import TYPE_CHECKING

from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError
from prorata_core.resources import Quantities, Resources

if TYPE_CHECKING:
    from prorata_sdk.actor import FrameworkActor, run_as_actor
    from prorata_sdk.callables import TaskFailed
    from prorata_sdk.demand import Demand, WholeAgents
    from prorata_sdk.driver import Driver
    from prorata_sdk.framework import Framework
    from prorata_sdk.offer import Offer
    from prorata_sdk.operator import Operator
    from prorata_sdk.provider import Grant, Provider
    from prorata_sdk.task import Task
    from prorata_sdk.updates import OperationState, OperationUpdate, Preemption, TaskState, Update

__all__ = [
    "Demand",
    "Driver",
    "Endpoint",
    "Framework",
    "FrameworkActor",
    "Grant",
    "Offer",
    "OperationState",
    "OperationUpdate",
    "Operator",
    "Preemption",
    "ProrataError",
    "Provider",
    "Quantities",
    "Resources",
    "Task",
    "TaskFailed",
    "TaskState",
    "Update",
    "WholeAgents",
    "run_as_actor",
]

# A name's module is imported when it is first used, so that a command does not load the driver.
_MODULES = {
    "FrameworkActor": "actor",
    "run_as_actor": "actor",
    "TaskFailed": "callables",
    "Demand": "demand",
    "WholeAgents": "demand",
    "Driver": "driver",
    "Framework": "framework",
    "Offer": "offer",
    "Operator": "operator",
    "Grant": "provider",
    "Provider": "provider",
    "Task": "task",
    "OperationState": "updates",
    "OperationUpdate": "updates",
    "Preemption": "updates",
    "TaskState": "updates",
    "Update": "updates",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
