"""The master's orders, in a few words each."""

from itertools import pairwise

from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Executor, Order

FRAMEWORK = "framework-1"


def item(
    name, command=None, resources="cpus:1", *, task_id=None, executor=None, token="", **fields
):
    """`name` is the launch id and, unless told, the task's. `command` is a line or its fields."""
    shared = {
        "name": name,
        "task_id": {"value": task_id or name},
        "agent_id": {"value": "agent"},
        "resources": resources_to_wire(parse_resources(resources), "eng"),
    }
    command = {"value": command} if isinstance(command, str) else command
    task = pb.Task(
        **shared,
        framework_id={"value": FRAMEWORK},
        executor_id=executor and executor.info.executor_id,
        state=pb.TASK_STAGING,
        launch_id=name,
        role="eng",
    )
    return Order.Launch.Item(
        info=pb.TaskInfo(**shared, command=command, **fields), task=task, token=token
    )


def launch(*arguments, **keywords):
    return Order(launch={"items": [item(*arguments, **keywords)]})


def chain(*launches):
    """Each follows the one before it."""
    for leader, follower in pairwise(order.launch.items[0].task for order in launches):
        follower.follows = leader.launch_id
    return launches


def executor(name, command=None, resources="cpus:0.5", **fields):
    """Without a command, the default executor."""
    info = pb.ExecutorInfo(
        executor_id={"value": name},
        framework_id={"value": FRAMEWORK},
        type=pb.ExecutorInfo.CUSTOM if command else pb.ExecutorInfo.DEFAULT,
        command=command and {"value": command},
        resources=resources_to_wire(parse_resources(resources), "eng"),
        **fields,
    )
    return Executor(info=info, launch_id=name, role="eng")


def launch_in(executor, *items, start=True, group=False):
    framework = pb.FrameworkInfo(user="", name="test", id={"value": FRAMEWORK})
    return Order(
        launch=Order.Launch(
            items=items,
            group=group,
            executor=executor,
            start_executor=start,
            framework_info=framework,
        )
    )


def kill(name, **fields):
    return Order(kill={"launch_id": name, **fields})


def acknowledge(name, sequence):
    return Order(acknowledge={"launch_id": name, "sequence": sequence})


def registered(epoch=1, store_id="store"):
    return Order(registered={"epoch": epoch, "store_id": store_id})


def seconds(amount):
    return {"nanoseconds": round(amount * 1e9)}
