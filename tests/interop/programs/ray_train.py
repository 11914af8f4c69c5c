"""Ray Train's example with two workers."""

import json
import os

import ray.train
import ray.train.torch
import torch


def train():
    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    total = torch.ones(1)
    torch.distributed.all_reduce(total)
    directory = f"checkpoint-{ray.train.get_context().get_world_rank()}"
    os.makedirs(directory)
    torch.save(model.state_dict(), f"{directory}/model.pt")
    ray.train.report({"workers": total.item()}, ray.train.Checkpoint.from_directory(directory))


trainer = ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=2),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("results")),
)
print(json.dumps(trainer.fit().metrics))
