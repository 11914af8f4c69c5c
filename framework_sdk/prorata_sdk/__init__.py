"""Write a framework or a provider, or operate a cluster, from Python."""

from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError
from prorata_core.resources import Quantities, Resources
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
