import pytest
from ray._private.accelerators import get_all_accelerator_managers

from prorata_agent import checkpoint
from prorata_agent.node import Node
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders

# Apple's one GPU has no variable.
RAYS = sorted(
    {
        (manager.get_resource_name(), manager.get_visible_accelerator_ids_env_var())
        for manager in get_all_accelerator_managers()
        if manager.get_visible_accelerator_ids_env_var()
    }
)


async def start(site, name, resources, variables, **command):
    """Leaves the task running, and returns what it sees."""
    show = f"echo {' '.join(f'${{{variable}-unset}}' for variable in variables)}/ >seen; sleep 600"
    site.send(orders.launch(name, {"value": show, **command}, resources))
    return (await site.line(name, "seen")).removesuffix("/")


@pytest.mark.parametrize(("rays_name", "variable"), RAYS)
async def test_each_accelerator_has_its_own_ids_in_its_own_variable(idle_site, rays_name, variable):
    site, name = idle_site, {"GPU": "gpus"}.get(rays_name, rays_name)
    site.node = Node(resources={"CPU": 4, rays_name: 4})
    await site.start_agent()
    assert name in site.agent.info.whole_units
    greedy = {"variables": [{"name": variable, "value": "0,1,2,3"}]}
    seen = [
        await start(site, f"task{count}", f"cpus:1;{name}:{count}", [variable], environment=greedy)
        for count in (0, 1, 2)
    ]
    assert seen == (["", "npu:0", "npu:2,npu:3"] if name == "FURIOSA" else ["", "0", "2,3"])


async def test_a_part_of_a_tpu_host_is_told_its_shape(idle_site):
    idle_site.node = Node(resources={"CPU": 4, "TPU": 4})
    await idle_site.start_agent()
    variables = ["TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS", "NEURON_RT_VISIBLE_CORES"]
    assert await start(idle_site, "a", "TPU:2", variables) == "1,2,1 1,1,1 unset"


async def test_the_gpus_in_a_checkpoint_of_version_1_stay_taken(idle_site, monkeypatch):
    site = idle_site
    site.node = Node(resources={"CPU": 4, "GPU": 2})
    await site.start_agent()
    assert await start(site, "old", "gpus:1", ["CUDA_VISIBLE_DEVICES"]) == "0"
    await site.agent.stop(keep_tasks=True)

    log = checkpoint.Checkpoint(site.work_dir / "checkpoint")
    records = log.load()
    log.close()
    del records["task", "old"]["devices"]
    records["task", "old"]["gpus"] = ["0"]
    (site.work_dir / "checkpoint").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", 1)
        log = checkpoint.Checkpoint(site.work_dir / "checkpoint")
        log.commit(records)
        log.close()

    await site.start_agent()
    await site.restart_agent()
    assert await start(site, "new", "gpus:1", ["CUDA_VISIBLE_DEVICES"]) == "1"
    site.send(orders.kill("old"))
    assert (await site.ended("old")).state == pb.TASK_KILLED
